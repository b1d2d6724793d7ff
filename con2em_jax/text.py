"""Plain text for a terminal, in which a user's names stay text."""

import unicodedata
from collections.abc import Sequence


def printable(name: str) -> str:
    """`name`, with escapes for control characters and for the bytes of a file name that are not UTF-8."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in name)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("   ".join([row[0] + pads[0], *map(str.__add__, pads[1:], row[1:])]).rstrip())
    return "\n".join(lines)


def _width(cell: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in cell)
