"""The plain table of `path`, `label`, `site`, `group` and `split`: the way out for data in any other form."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.text import path_cell, spreadsheet_safe
from con2em_jax.data.sources import folders
from con2em_jax.data.sources.examples import Example
from con2em_jax.data.sources.label_table import SEVERAL, as_text
from con2em_jax.data.sources.options import ROLES

WAY_OUT = "For any other form, `con2em data check IMAGES --table=FILE.csv` writes a table to correct and give back."


def write_understood(path: Path, examples: Sequence[Example]) -> None:
    """Writes the examples, which must be files. A column that none of them fills is empty."""
    if not all(isinstance(example.source, str) for example in examples):
        raise UserError("--table lists image files, and these pictures have no files of their own. Leave it out.")
    _write(
        path, ROLES, ([example.file, example.label, example.site, example.group, example.split] for example in examples)
    )


def write_unlabelled(path: Path, root: Path) -> int:
    """Writes the images beneath `root` without labels, with a column for each level of folders. Returns how many."""
    images = folders.list_tree(root, folders.IMAGE_SUFFIXES, finds_dicom=True).images
    depth = max(map(len, images), default=1) - 1
    header = ["path", "label", *(f"folder {level + 1}" for level in range(depth))]
    if images:
        _write(
            path, header, ([file, "", *parts[:-1], *[""] * (depth + 1 - len(parts))] for parts, file in images.items())
        )
    return len(images)


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Paths beneath the table's folder are relative, so that the two can move together."""
    writer, folder = csv.writer(text := io.StringIO(), lineterminator="\n"), f"{path.absolute().parent}{os.sep}"
    writer.writerow(header)
    for file, *names in rows:
        writer.writerow([path_cell(str(Path(file).absolute()).removeprefix(folder)), *map(spreadsheet_safe, names)])
    if path.exists() and (path.is_dir() or path.read_bytes() != text.getvalue().encode()):
        raise UserError(f"{path} exists, and may hold your corrections. Give --table another name.")
    with files.writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, text.getvalue())


def as_path(data: Any, folder: Path) -> Path:
    """Returns the path of a user's data. A table of pandas or Arrow is first saved as a hidden file in `folder`."""
    if isinstance(data, str | os.PathLike):
        return files.local(data)
    if not (hasattr(data, "to_pylist") or hasattr(data, "to_dict")):
        raise UserError(
            f"The images are a folder, a label file, or a table of pandas or Arrow, not {type(data).__name__}."
        )
    records = data.to_pylist() if hasattr(data, "to_pylist") else data.to_dict("records")
    if not records or "path" not in records[0]:
        raise UserError("The table needs rows, and a column `path`. Rename the column of the images' files.")
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), lineterminator="\n")
    writer.writeheader()
    for record in records:
        cells = {title: as_text(value).replace(SEVERAL, "|") for title, value in record.items()}
        writer.writerow(cells | {"path": cells["path"] and str(Path(cells["path"]).expanduser().absolute())})
    with files.writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(folder / ".table.csv", text.getvalue())
    return folder / ".table.csv"
