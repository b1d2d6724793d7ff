"""The folder that `con2em export` writes, and reading it back. docs/deploy.md describes its files."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from con2em_jax import files
from con2em_jax.errors import UserError

INDEX, FUNCTION = "export.json", "model.jax"
FORMAT, VERSION = "con2em-export", 1


def is_export(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def earlier_files(folder: Path) -> list[str]:
    """What a new export may replace. Raises if the folder holds anything else."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a folder for --out.")
    if is_export(folder):
        return [Path(name).name for name in _index(folder)["files"]]
    if found := sorted(path.name for path in folder.glob("[!.]*") if path.suffix != files.PARTIAL):
        raise UserError(f"{folder} holds files that are not an export's, such as {found[0]!r}. Choose another --out.")
    return []


def write(folder: Path, about: Mapping[str, Any], contents: Mapping[str, str | bytes]) -> None:
    """The index comes first, with the function's checksum, so a folder cut short is known for ours and for damaged."""
    stale = set(earlier_files(folder)) - set(contents)
    with files.writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in stale:
            (folder / name).unlink(missing_ok=True)
    index = {"format": FORMAT, "format_version": VERSION, **about, "files": list(contents)}
    index["crc32"] = zlib.crc32(contents[FUNCTION])  # type: ignore[arg-type]
    files.write_atomically(folder / INDEX, json.dumps(index, indent=2) + "\n")
    for name in sorted(contents, key=lambda name: name == FUNCTION):
        files.write_atomically(folder / name, contents[name])


def read(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The index, and the serialized function."""
    index = _index(folder)
    function = (folder / FUNCTION).read_bytes() if (folder / FUNCTION).is_file() else b""
    if zlib.crc32(function) != index["crc32"]:
        raise UserError(f"{folder / FUNCTION} is missing or damaged. Copy it again, or export the model again.")
    return index, function


def _index(folder: Path) -> dict[str, Any]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["format"] != FORMAT:
            raise ValueError("it is not from con2em-jax")
        if index["format_version"] != VERSION:
            raise UserError(
                f"{folder} has format version {index['format_version']!r}, and this release reads only version"
                f" {VERSION}. Upgrade con2em-jax."
            )
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"Cannot read {folder / INDEX}: {error!r}. Export the model again, to a new folder.") from error
    return index
