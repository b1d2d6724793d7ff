"""A label file of any format, as a header and rows of text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from con2em_jax.base.errors import UserError
from con2em_jax.data.sources.names import composed

SEVERAL = "\x1f"  # joins the values of a cell that holds a list
_DEEPEST = 20


class Row(NamedTuple):
    """A row of a label file that is not empty."""

    number: int  # as a spreadsheet shows it
    cells: list[str]  # as many as the header has


@dataclass(frozen=True)
class LabelTable:
    """A label file's table, whose cells are text without the spaces around them."""

    path: Path
    header: Sequence[str]
    rows: Callable[[], Iterator[Row]]  # goes through those that are not empty, afresh at each call
    roles: Mapping[str, str] = field(default_factory=dict)  # those that the format itself gives, as in `--columns`
    sheet: str = ""  # its name, in a workbook of several
    has_header: bool = True  # false if the columns are just numbered
    is_unicode: bool = True  # false if the bytes had to be taken as Windows-1252

    @property
    def name(self) -> str:
        """Names the file, and its sheet, for messages."""
        return f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)


def of_records(path: Path, records: Sequence[Mapping[str, Any]], roles: Mapping[str, str] | None = None) -> LabelTable:
    """Makes a table with a column for each key that any record has."""
    keys = list(dict.fromkeys(key for record in records for key in record))

    def rows() -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            if any(cells := [as_text(record.get(key)) for key in keys]):
                yield Row(number, cells)

    return LabelTable(path, [as_text(key) for key in keys], rows, roles or {})


def as_text(value: Any, depth: int = 0) -> str:
    """Returns a cell as its author saw it, without the spaces around it."""
    if isinstance(value, str):
        cell = value.replace("\ufeff", "").replace("\u200b", "").strip()
        if cell.startswith('="') and cell.endswith('"'):  # how exporters keep a spreadsheet from making 007 a number
            cell = cell[2:-1]
        return composed(cell)
    if depth > _DEEPEST:
        raise UserError(f"A cell of the label file is nested over {_DEEPEST} deep. Give each image a plain label.")
    if isinstance(value, dict):  # Hugging Face's image column, or the choices of Label Studio
        return as_text(value.get("path", value.get("choices")), depth + 1)
    if isinstance(value, list):
        return SEVERAL.join(filter(None, (as_text(item, depth + 1) for item in value)))
    if value is None or isinstance(value, bytes) or str(value) in ("nan", "<NA>", "NaT"):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
