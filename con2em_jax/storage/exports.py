"""The folder that `con2em export` writes, and reading it back. docs/deploy.md describes its files."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from con2em_jax.base import files, replacing
from con2em_jax.base.errors import UserError
from con2em_jax.runtime import locks
from con2em_jax.storage.formats import Content, Format
from con2em_jax.storage.layout import LOCK

INDEX, FUNCTION, ONNX = "export.json", "model.jax", "model.onnx"
TORCH_WEIGHTS = "model.safetensors"  # as timm or transformers name them
FLAX_WEIGHTS = "variables.safetensors"  # where they have no such model
CELLS = "cells.safetensors"


def _from_version_1(content: Content, folder: Path) -> Content:
    """Version 1 described no encoder, but the config that it wrote for timm or transformers tells which it was."""
    added = {"checksums": {FUNCTION: content["crc32"]}, "reading": "0.1", "pixel_range": None, "network": None}
    with contextlib.suppress(OSError, ValueError, LookupError):
        theirs = json.loads((folder / "config.json").read_bytes())
        if theirs.get("model_type") == "dinov2":
            name, family, architecture = "dinov2", "dinov2", {"width": theirs["hidden_size"]}
        else:
            name, family = theirs["architecture"], "resnet"
            depths = {"resnet18": [2, 2, 2, 2], "resnet50": [3, 4, 6, 3]}[name]
            architecture = {"depths": depths, "bottleneck": name == "resnet50"}
        preprocessing = {"size": content["image_size"], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
        encoder = {"name": name, "family": family, "architecture": architecture, "preprocessing": preprocessing}
        added["network"] = {"encoder": encoder, "weights": TORCH_WEIGHTS, "head": None, "frozen": False}
    return content | added


def _as_it_is(content: Content, folder: Path) -> Content:
    """Version 3 only added layered encoders and cells, and 4 ensembles, which an earlier release would misread."""
    return content


def _from_version_4(content: Content, folder: Path) -> Content:
    """Version 4 named no source, and kept no rehearsal and no scales for deep pictures."""
    return content | {"source": None, "rehearsal": None, "scales": []}


FORMAT = Format("con2em-export", (_from_version_1, _as_it_is, _as_it_is, _from_version_4), sealed_since=5)


def is_export(folder: Path) -> bool:
    replacing.complete(folder)
    return (folder / INDEX).is_file()


def earlier_index(folder: Path) -> Content | None:
    """That of the export which a new one would replace. Raises if the folder holds other files and no export."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose a folder for --out.")
    if is_export(folder):
        return read_index(folder)
    if found := sorted(path.name for path in folder.glob("[!.]*") if path.suffix != files.PARTIAL):
        raise UserError(f"{folder} holds files that are not an export's, such as {found[0]!r}. Choose another --out.")
    return None


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Content | None]:
    """Creates and locks a folder that is new, or an export's. Gives that export's index."""
    earlier_index(folder)  # so that a folder of other files gets no lock file
    with locks.alone(folder / LOCK, f"Another process is writing {folder}. Wait for it, or choose another --out."):
        yield earlier_index(folder)


def write(folder: Path, about: Mapping[str, Any], contents: Mapping[str, bytes]) -> None:
    """Replaces the files of any earlier export, all at once."""
    earlier = earlier_index(folder)
    replaced = {Path(name).name for name in earlier["files"]} if earlier else set()
    if taken := sorted(name for name in contents.keys() - replaced if (folder / name).exists()):
        raise UserError(
            f"{folder / taken[0]} is not the export's, and was left alone. Move it, or choose another --out."
        )
    checksums = {name: zlib.crc32(content) for name, content in contents.items()}
    index = FORMAT.text({**about, "files": list(contents), "checksums": checksums})
    replacing.replace_files(folder, {**dict.fromkeys(replaced), **contents, INDEX: index})


def read_index(folder: Path) -> Content:
    try:
        if (index := FORMAT.read(folder / INDEX)) is None:
            raise ValueError("it is not from con2em-jax")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"Cannot read {folder / INDEX}: {error!r}. Export the model again, to a new folder.") from error
    return index


def read_file(folder: Path, index: Content, name: str) -> bytes:
    """Raises unless the file is as it was written, as far as the index can tell."""
    with contextlib.suppress(OSError):
        content = (folder / name).read_bytes()
        if index["checksums"].get(name) in (None, zlib.crc32(content)):
            return content
    raise UserError(f"{folder / name} is missing or damaged. Copy it again, or export the model again.")
