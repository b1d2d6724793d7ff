"""A folder's report: made, printed and written."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from con2em_jax.base import files, text
from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.rendering import pages
from con2em_jax.reports import domainbed, grids, latex, outputs
from con2em_jax.reports.discovery import find_runs
from con2em_jax.reports.grids import Grid
from con2em_jax.reports.selection import TRAINING_DOMAIN, Targets
from con2em_jax.reports.tables import Row, Table, find_curves, find_row, grouped, make_tables
from con2em_jax.runtime import console, processes
from con2em_jax.storage.damage import set_aside

if TYPE_CHECKING:
    from con2em_jax.reports.figures import Saved

_REASONS = {
    "missing": "Planned, but missing",
    "unfinished": "Unfinished",
    "diverged": "Diverged",
    "unreadable": "Unreadable",
    "no_target": "Trained on all domains",
}


@dataclass(frozen=True)
class Report:
    name: str
    tables: list[Table]
    grids: list[Grid]
    left_out: dict[str, list[str]]

    @classmethod
    def of(cls, folder: Path, baseline: str | None = None, paper: bool = False) -> "Report":
        runs, left_out = find_runs(folder)
        left_out["no_target"] = [run.name for run in runs if not run.targets]
        left_out = {reason: left_out[reason] for reason in _REASONS if left_out.get(reason)}
        tables = list(make_tables(runs, baseline or "ERM"))
        if not tables:
            found = "".join(f"\n{line}" for line in _omissions(left_out))
            raise UserError(f"Found no finished run with a target beneath {folder}. Give a sweep's folder.{found}")
        rows = sorted({run.row for table in tables for run in table.runs})
        if baseline and baseline not in {*rows, *(run.given_name for run in runs)}:
            raise unknown_name("method", baseline, rows)
        return cls(folder.resolve().name, tables, list(_grids(tables, paper)), left_out)

    def as_text(self) -> str:
        blocks = [*map(_as_text, self.grids), grids.LEGEND]
        if self.left_out:
            blocks.append("\n".join(_omissions(self.left_out)))
        return "\n\n".join(blocks)

    def as_json(self) -> str:
        return json.dumps(outputs.as_json(self.tables, self.left_out), indent=1)

    def write(
        self, out: Path, methods: Sequence[str] = (), target: str | None = None, for_domainbed: bool = False
    ) -> None:
        """Writes all files. `methods` and `target` choose what the larger figures show."""
        content = outputs.as_json(self.tables, self.left_out)
        written: dict[str, str | bytes] = {
            "tables.tex": latex.render(self.grids),
            "tables.csv": outputs.as_csv(self.tables),
            "diagnostics.csv": outputs.diagnostics(self.tables),
        }
        written |= outputs.winners(self.tables)
        if for_domainbed:
            runs = dict.fromkeys(run for table in self.tables for run in table.runs)
            written[domainbed.PATH] = domainbed.records(runs)
        drawn = self._drawings(methods, target)
        written |= {f"figures/{name}.pdf": figure.pdf for name, figure in drawn.items()}
        written["report.html"] = self._page([figure.chart for figure in drawn.values()])

        contents = {name: made.encode() if isinstance(made, str) else made for name, made in written.items()}
        with files.writing_to(out):
            _clear_earlier_report(out)
            for name, made in contents.items():
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (out / name).write_bytes(made)
        listed = {"files": list(contents), "checksums": {name: zlib.crc32(made) for name, made in contents.items()}}
        files.write_atomically(out / outputs.INDEX, json.dumps(content | listed, indent=1) + "\n")

    def _drawings(self, methods: Sequence[str], target: str | None) -> dict[str, "Saved"]:
        """By the name of their files."""
        from con2em_jax.reports import figures  # Matplotlib is slow to import, and printing doesn't need it

        validated = [table for table in self.tables if table.selection is TRAINING_DOMAIN]
        tables = [first for first, *_ in grouped(validated, lambda table: (table.dataset, table.domains)).values()]
        _check_choice(tables, methods, target)
        sketches = [
            sketch for table in tables for sketch in figures.plan(table, _shown(table, methods), _column(table, target))
        ]
        drawing = processes.each(figures.draw, sketches, most=len(tables))
        drawn: dict[str, Saved] = {}
        for figure in console.progress(drawing, "Drawing", total=len(sketches), unit="figure"):
            if figure:
                drawn[f"{figure.name}-{len(drawn)}" if figure.name in drawn else figure.name] = figure
        return drawn

    def _page(self, charts: Sequence[pages.Chart]) -> str:
        left_out = {_REASONS[reason]: names for reason, names in self.left_out.items()}
        return pages.render(
            "sweep_report.html", name=self.name, left_out=left_out, legend=grids.LEGEND, grids=self.grids, charts=charts
        )


def _check_choice(tables: Sequence[Table], methods: Sequence[str], target: str | None) -> None:
    rows = list(dict.fromkeys(row.name for table in tables for row in table.rows))
    headings = list(dict.fromkeys(table.heading(targets) for table in tables for targets in table.columns))
    if unknown := [name for name in methods if not any(find_row(table.rows, name) for table in tables)]:
        raise unknown_name("method", unknown[0], rows)
    if target and target not in headings:
        raise unknown_name("target", target, headings)


def _shown(table: Table, methods: Sequence[str]) -> list[Row]:
    """The rows asked for, or else two: the baseline and Con2EM, where the table has them."""
    asked, con2em = [find_row(table.rows, name) for name in methods], find_row(table.rows, "Con2EM")
    by_interest = sorted(table.rows, key=lambda row: (row is not table.baseline, row is not con2em))
    return [row for row in table.rows if any(row is wanted for wanted in asked)] or by_interest[:2]


def _column(table: Table, heading: str | None) -> Targets:
    return next((targets for targets in table.columns if table.heading(targets) == heading), table.columns[-1])


def _as_text(grid: Grid) -> str:
    lines = [text.printable(grid.title), text.table([grid.header, *grid.rows]), *map(text.printable, grid.notes)]
    return "\n".join(lines)


def _grids(tables: Sequence[Table], paper: bool) -> Iterator[Grid]:
    yield from grids.overviews(tables)
    for table in tables:
        yield grids.of_table(table)
        if paper and (quoted := grids.quoted(table)):
            yield quoted
        if table.selection is TRAINING_DOMAIN:
            yield from (grids.of_curve(table, curve) for curve in find_curves(table))
            if worst := grids.of_worst(table):
                yield worst


def _omissions(left_out: dict[str, list[str]]) -> list[str]:
    return [
        text.printable(f"{_REASONS[reason]}, and so in no table ({len(names):,}): {text.some(names)}")
        for reason, names in left_out.items()
    ]


def _clear_earlier_report(out: Path) -> None:
    """Deletes its files, but sets aside those that someone has edited, as one does a table for a paper."""
    for name, checksum in _written_before(out).items():
        if not (path := out / name).is_file():
            continue
        if checksum in (None, zlib.crc32(path.read_bytes())):
            path.unlink()
        else:
            console.note(f"{path} was edited, and is kept as {set_aside(path).name}.")


def _written_before(out: Path) -> dict[str, int | None]:
    """The files of an earlier report, with any checksums. Other files under our names are someone's work."""
    with contextlib.suppress(OSError, ValueError):
        if index := outputs.FORMAT.read(out / outputs.INDEX):
            inside = (name for name in index.get("files", []) if (out / name).resolve().is_relative_to(out.resolve()))
            return {name: index.get("checksums", {}).get(name) for name in inside}
    for name in (outputs.INDEX, "report.html", "tables.tex", "tables.csv", "diagnostics.csv"):
        if (out / name).exists():
            raise UserError(f"{out / name} is not from an earlier report, and was left alone. Choose another --out.")
    return {}
