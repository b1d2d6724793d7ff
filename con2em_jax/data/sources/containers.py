"""Looks at a file from outside, to refuse by its true name what is no table, and what would take gigabytes to open."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from con2em_jax.base.errors import UserError

_UNPACK = "an archive. Unpack it, and give the folder"
_ARRAYS = "a file of {}. Save its pictures as image files, in a folder for each class"
_SIGNATURES = {
    **dict.fromkeys([b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd"], _UNPACK),
    b"\x93NUMPY": _ARRAYS.format("NumPy arrays"),
    b"\x89HDF": _ARRAYS.format("HDF5 arrays"),
    b"MATLAB": _ARRAYS.format("MATLAB arrays"),
    **dict.fromkeys([b"\x89PNG", b"\xff\xd8\xff"], "one picture. Give the folder of all, or a label file"),
    b"%PDF": "a PDF. Save its table as CSV",
}
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_MERGED_ROWS = re.compile(rb'number-rows-spanned="(?!1")')
_MOST_EMPTY = 10**7  # cells between a sheet's corner and its last filled one
_CHUNK = 2**24


def refuse_what_is_no_table(path: Path) -> None:
    """Raises for an archive, arrays or a picture, and for a workbook that can't be read rightly."""
    with path.open("rb") as file:
        start = file.read(262)
    what = next((words for signature, words in _SIGNATURES.items() if start.startswith(signature)), "")
    if start[257:] == b"ustar":
        what = _UNPACK
    elif start.startswith(b"PK\x03\x04"):
        try:
            what = _what_a_zip_is(path)
        except UserError:
            raise
        except Exception:  # damage shows in many ways
            what = "a damaged workbook or archive. Fetch it again. Save the sheet as CSV if it still opens"
    if what:
        raise UserError(f"{path} is {what}.")


def _what_a_zip_is(path: Path) -> str:
    """Returns nothing for a sound workbook."""
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        if "content.xml" in members:
            if any(map(_MERGED_ROWS.search, _chunks(archive, "content.xml"))):
                return "an OpenDocument file with merged rows, which we can't read. Unmerge them, or save it as Excel"
        elif not any(name.startswith("xl/") for name in members):
            return _ARRAYS.format("NumPy arrays") if all(name.endswith(".npy") for name in members) else _UNPACK
        for name in members:
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                _refuse_stray_cell(path, _chunks(archive, name))
    return ""


def _chunks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    with archive.open(name) as member:
        yield from iter(lambda: member.read(_CHUNK), b"")


def _refuse_stray_cell(path: Path, chunks: Iterable[bytes]) -> None:
    """The library makes room for every cell up to the last."""
    filled, column, row = 0, b"A", 1
    for chunk in chunks:
        cells = _FILLED_CELL.findall(chunk)
        filled += len(cells)
        column = max([column, *{letters for letters, _ in cells}], key=lambda letters: (len(letters), letters))
        row = max([row, *(int(digits) for _, digits in cells[-1:])])
    width = sum(26**place * (letter - ord("A") + 1) for place, letter in enumerate(reversed(column)))
    if width * row - filled > _MOST_EMPTY:
        raise UserError(
            f"A sheet of {path} reaches to column {column.decode()} and row {row:,}, and is mostly empty. Delete the"
            " stray cells, or save the table as CSV."
        )
