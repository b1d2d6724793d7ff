"""Finds the table in a CSV or TSV file, a list of paths and labels, or a workbook, however it was saved."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from con2em_jax.base.errors import UserError, first_line
from con2em_jax.data.sources import columns, folders
from con2em_jax.data.sources.label_table import LabelTable, Row, as_text

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 100  # the most that may stand above the header
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_IMAGE = rf"(?i:{'|'.join(map(re.escape, folders.IMAGE_SUFFIXES))})"
_LISTED = re.compile(rf'"?([^,;\t|"]+?{_IMAGE})"?(\s*[,;|]|\s|$)(.*)')  # a path, a separator, and the rest
_NUMBERED = re.compile(r"([^\s,;|]+)(\s)(\s*-?\d[-\d\s]*)$")  # the same for a name without its suffix


class _Candidate(NamedTuple):
    """A row that may be the header."""

    number: int
    cells: list[str]
    separator: str = ""


def from_text(path: Path, text: str, named: Mapping[str, str]) -> LabelTable:
    """Reads a text file's table. `named` is the value of `--columns`, which helps to tell the header from a title."""

    def lines() -> Iterator[str]:
        return (match[0] for match in _LINE.finditer(text))

    top = [line[:100_000] for line in itertools.islice(lines(), _TITLE_ROWS)]
    candidates = [
        _Candidate(number, _cells(line, separator), separator)
        for number, line in enumerate(top, 1)
        for separator in _SEPARATORS + " "
    ]
    # A title has spaces too, so they separate only "path label" and the like.
    candidates = [row for row in candidates if row.separator != " " or all(map(columns.is_usual, row.cells))]
    header = _likeliest(candidates, named)
    listed = next((number for number, line in enumerate(top, 1) if _LISTED.match(line.strip()[:5000])), 0)
    if listed and not _stands_above(header, listed, top, named):
        return _list(path, lines, listed, _LISTED)
    numbered = next((number for number, line in enumerate(top, 1) if line.strip() and not line.startswith("#")), 0)
    names_roles = header and columns.count_roles(header.cells, named)
    if numbered and not names_roles and _NUMBERED.match(top[numbered - 1].strip()[:5000]):
        return _list(path, lines, numbered, _NUMBERED)
    if not header:
        raise UserError(f"{path} has no header. Its first row should name the columns, such as path, label and site.")

    def grid() -> Iterator[tuple[int, list[str]]]:
        number = header.number
        below: Iterator[str] = itertools.islice(lines(), number, None)
        if header.separator == " ":
            below = (line.strip() for line in below)
        try:
            for cells in csv.reader(below, delimiter=header.separator, skipinitialspace=True, strict=True):
                number += 1
                if any(map(as_text, cells[len(header.cells) :])):
                    raise UserError(
                        f"{path}, row {number}: {len(cells)} cells under {len(header.cells)} columns."
                        f" Put quotes around a cell that holds {header.separator!r}."
                    )
                yield number, cells
        except csv.Error as error:
            raise UserError(f"{path}, row {number + 1}: its quotes don't pair up ({error}). Mend the row.") from error

    return LabelTable(path, header.cells, lambda: _rows(header.cells, grid()))


def from_workbook(path: Path, content: bytes, named: Mapping[str, str]) -> list[LabelTable]:
    """Returns a table for each visible sheet that has one. With several, each gains the column `sheet`."""
    tells_merged_cells = b"opendocument" not in content[:100]  # calamine refuses to look for them in an ODS file
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        grids = {
            sheet.name: _grid(book, sheet.name, tells_merged_cells)
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        }
    except Exception as error:
        raise UserError(
            f"{path} is no workbook that can be read ({first_line(error)}). Save the sheet as CSV."
        ) from error

    def table(name: str, grid: list[list[Any]], header: _Candidate) -> LabelTable:
        titles, body = header.cells, grid[header.number :]
        if len(grids) > 1 and "sheet" not in map(str.casefold, titles):
            titles, body = [*titles, "sheet"], [[*cells, name] for cells in body]
        width = len(header.cells)
        numbered = enumerate(body, header.number + 1)
        filled = [(number, cells) for number, cells in numbered if any(map(as_text, cells[:width]))]
        return LabelTable(path, titles, lambda: _rows(titles, filled), sheet=name if len(grids) > 1 else "")

    tables = []
    for name, grid in grids.items():
        top = [_Candidate(number, list(map(as_text, cells))) for number, cells in enumerate(grid[:_TITLE_ROWS], 1)]
        if header := _likeliest(top, named):
            tables.append(table(name, grid, header))
    if not tables:
        raise UserError(f"{path} has no header. Its first row should name the columns, such as path, label and site.")
    return tables


def _grid(book: CalamineWorkbook, name: str, tells_merged_cells: bool) -> list[list[Any]]:
    """Returns a sheet's cells, with a merged cell's value in each of its rows."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=tells_merged_cells)
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if tells_merged_cells else []:
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    return grid


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [as_text(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _likeliest(candidates: Iterable[_Candidate], named: Mapping[str, str]) -> _Candidate | None:
    """Picks the first row with a manifest's names, or else the one that names the most roles, or else the widest."""

    def rank(candidate: _Candidate) -> tuple[int, ...]:
        titles = {cell.casefold() for cell in candidate.cells}
        if titles >= {"path", "label"}:
            return 1, "domain" in titles, -candidate.number
        roles, width = columns.count_roles(candidate.cells, named), sum(map(bool, candidate.cells))
        return 0, width > 1, roles, width, -candidate.number

    titled = [row for row in candidates if any(row.cells) and not any(map(folders.is_image_name, row.cells))]
    return max(titled, key=rank, default=None)


def _stands_above(header: _Candidate | None, listed: int, top: Sequence[str], named: Mapping[str, str]) -> bool:
    """Tells whether `header` belongs to the rows that begin at line `listed`, and is no title or comment."""
    if not header:
        return False
    if columns.count_roles(header.cells, named) > 1:
        return True
    return header.number < listed and 1 < len(header.cells) == len(_cells(top[listed - 1], header.separator))


def _list(path: Path, lines: Callable[[], Iterator[str]], first: int, pattern: re.Pattern[str]) -> LabelTable:
    """Reads lines of "path label", with no header. The columns are numbered from 1."""

    def grid() -> Iterator[tuple[int, list[str]]]:
        for number, line in itertools.islice(enumerate(map(as_text, lines()), 1), first - 1, None):
            if match := pattern.match(line[:5000]):
                file, separator, rest = match.groups()
                separator = separator.strip() or ("\t" if "\t" in separator + rest else " ")
                is_one_name = separator == " " and not re.fullmatch(r"[-\d.\s]*", rest)  # such as "red fox"
                yield number, [file, rest] if is_one_name else [file, *_cells(rest.strip(), separator)]
            elif line.strip(_SEPARATORS) and not line.startswith("#"):
                raise UserError(f"{path}, row {number}: this is not an image's path and its label. Mend the row.")

    width = max((len(cells) for _, cells in grid()), default=0)
    header = [str(number) for number in range(1, width + 1)]
    roles = {"path": "1", "label": "2"} if width == 2 else {"path": "1"}
    return LabelTable(path, header, lambda: _rows(header, grid()), roles, has_header=False)


def _rows(header: Sequence[str], grid: Iterable[tuple[int, list[Any]]]) -> Iterator[Row]:
    """Yields the rows without empty ones, and without the header again where two files were joined."""
    titles = [title.casefold() for title in header]
    telling = [index for index, title in enumerate(titles) if title in ("path", "label")]
    telling = telling if len(telling) > 1 else list(range(len(titles)))
    for number, values in grid:
        cells = [as_text(value) for value in values[: len(header)]] + [""] * (len(header) - len(values))
        if any(cells) and not all(cells[index].casefold() == titles[index] for index in telling):
            yield Row(number, cells)
