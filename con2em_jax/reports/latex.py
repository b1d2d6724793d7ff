"""Tables for a paper. They need the booktabs package."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from con2em_jax.base.text import printable
from con2em_jax.reports.grids import EMPTY, LEGEND, Grid

_LABEL_WORDS = 8
_SPECIAL = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after a row's end, they would be its arguments
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "§": r"\S{}",
    "¶": r"\P{}",
    "√": r"$\surd$",
}


def render(grids: Iterable[Grid]) -> str:
    blocks, labels = [f"% Needs \\usepackage{{booktabs}}.\n% {LEGEND}"], Counter[str]()
    for grid in grids:
        label = "-".join(["tab", *re.findall(r"[a-z0-9]+", grid.title.lower())[:_LABEL_WORDS]]).replace("-", ":", 1)
        labels[label] += 1
        blocks.append(_table(grid, label if labels[label] == 1 else f"{label}:{labels[label]}"))
    return "\n\n".join(blocks) + "\n"


def escape(text: str) -> str:
    def one(character: str) -> str:
        greek = re.fullmatch(r"GREEK SMALL LETTER (?!OMICRON)(\w+)", unicodedata.name(character, ""))
        return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$" if greek else _SPECIAL.get(character, character)

    return "".join(map(one, printable(text)))


def _cells(grid: Grid) -> list[list[str]]:
    """With the best of each ranked column in bold, and all that are printed alike."""
    cells = [list(map(escape, row)) for row in grid.rows]
    for column in grid.ranked:
        means = {index: float(row[column].split()[0]) for index, row in enumerate(grid.rows) if row[column] != EMPTY}
        for index, mean in means.items():
            if len(means) > 1 and mean == max(means.values()):
                cells[index][column] = rf"\textbf{{{cells[index][column]}}}"
    return cells


def _table(grid: Grid, label: str) -> str:
    header, *rows = (" & ".join(cells) + r" \\" for cells in [list(map(escape, grid.header)), *_cells(grid)])
    lines = [
        r"\begin{table}[ht]",
        r"\centering\small",
        rf"\caption{{{escape(' '.join([f'{grid.title}.', *grid.notes]))}}}",
        rf"\label{{{label}}}",
        rf"\begin{{tabular}}{{l{'c' * (len(grid.header) - 1)}}}",
        *[r"\toprule", header, r"\midrule", *rows, r"\bottomrule"],
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)
