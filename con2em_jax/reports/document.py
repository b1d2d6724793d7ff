"""A folder's report: made, printed and written."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from con2em_jax.base import files, text
from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.grouping import grouped
from con2em_jax.rendering import pages
from con2em_jax.reports import latex, outputs
from con2em_jax.reports.discovery import find_runs
from con2em_jax.reports.grids import LEGEND, Grid, make_grids
from con2em_jax.reports.selection import TRAINING_DOMAIN
from con2em_jax.reports.tables import ResultsRow, ResultsTable, find_row, make_tables
from con2em_jax.runtime import console, processes
from con2em_jax.storage import checksums
from con2em_jax.storage.damage import set_aside

_REASONS = {
    "missing": "Planned, but missing",
    "unfinished": "Unfinished",
    "diverged": "Diverged",
    "unreadable": "Unreadable",
    "no_target": "Trained on all domains",
}


@dataclass(frozen=True)
class Report:
    """Holds the tables of the runs beneath a folder, and the names of the runs that no table counts, by the reason."""

    name: str
    tables: list[ResultsTable]
    grids: list[Grid]
    left_out: dict[str, list[str]]

    @classmethod
    def of(cls, folder: Path, baseline: str | None = None, paper: bool = False) -> "Report":
        """Reads the runs. Differences are taken from the `baseline`'s row, and `paper` quotes the paper's figures."""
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
        return cls(folder.resolve().name, tables, list(make_grids(tables, paper)), left_out)

    def as_text(self) -> str:
        """Sets the tables for a terminal."""
        blocks = [
            [text.printable(grid.title), text.table([grid.header, *grid.rows]), *map(text.printable, grid.notes)]
            for grid in self.grids
        ]
        return "\n\n".join("\n".join(lines) for lines in [*blocks, [LEGEND], _omissions(self.left_out)] if lines)

    def as_json(self) -> str:
        """Returns the tables as `report.json` has them."""
        return json.dumps(outputs.as_json(self.tables, self.left_out), indent=1)

    def write(
        self, out: Path, methods: Sequence[str] = (), target: str | None = None, for_domainbed: bool = False
    ) -> None:
        """Writes all files, in place of an earlier report. `methods` and `target` choose what larger figures show."""
        texts = {
            "tables.tex": latex.render(self.grids),
            "tables.csv": outputs.as_csv(self.tables),
            "diagnostics.csv": outputs.diagnostics(self.tables),
            **dict(outputs.winners(self.tables)),
        }
        if for_domainbed:
            runs = dict.fromkeys(run for table in self.tables for run in table.runs)
            if lacked := sorted({run.dataset for run in runs if not outputs.fit_for_domainbed(run)}):
                console.warn(f"DomainBed has no {text.printable(text.some(lacked))}, so its records leave that out.")
            texts[outputs.DOMAINBED_RECORDS] = outputs.for_domainbed(runs)
        charts, pdfs = self._figures(methods, target)
        page = pages.render(
            "sweep_report.html",
            name=self.name,
            left_out={_REASONS[reason]: names for reason, names in self.left_out.items()},
            legend=LEGEND,
            grids=self.grids,
            charts=charts,
        )
        contents = {name: content.encode() for name, content in texts.items()} | pdfs
        contents["report.html"] = page.encode()

        with files.writing_to(out):
            _clear_earlier_report(out)
            for name, content in contents.items():
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (out / name).write_bytes(content)
        index = outputs.as_json(self.tables, self.left_out) | {"files": list(contents)}
        index["checksums"] = {name: checksums.of_bytes(content) for name, content in contents.items()}
        files.write_atomically(out / outputs.INDEX, json.dumps(index, indent=1) + "\n")

    def _figures(self, methods: Sequence[str], target: str | None) -> tuple[list[pages.Chart], dict[str, bytes]]:
        """Draws each data set's first table, and returns the charts for the page and the PDFs by their paths."""
        from con2em_jax.reports import figures  # Matplotlib is slow to import, and printing doesn't need it

        validated = [table for table in self.tables if table.selection is TRAINING_DOMAIN]
        tables = [first for first, *_ in grouped(validated, lambda table: (table.dataset, table.domains)).values()]
        _check_names(tables, methods, target)
        painters = []
        for table in tables:
            column = next((targets for targets in table.columns if table.heading(targets) == target), table.columns[-1])
            painters += figures.TableFigures(table, _rows_to_show(table, methods), column).painters()
        saved = processes.each(figures.save, painters, most=len(tables))
        charts, pdfs = [], dict[str, bytes]()
        for name, chart, pdf in filter(None, console.progress(saved, "Drawing", total=len(painters), unit="figure")):
            suffix = f"-{len(pdfs)}" if f"figures/{name}.pdf" in pdfs else ""
            pdfs[f"figures/{name}{suffix}.pdf"] = pdf
            charts.append(chart)
        return charts, pdfs


def _check_names(tables: Sequence[ResultsTable], methods: Sequence[str], target: str | None) -> None:
    rows = [row for table in tables for row in table.rows]
    headings = dict.fromkeys(table.heading(targets) for table in tables for targets in table.columns)
    if unknown := [name for name in methods if not find_row(rows, name)]:
        raise unknown_name("method", unknown[0], dict.fromkeys(row.name for row in rows))
    if target and target not in headings:
        raise unknown_name("target", target, headings)


def _rows_to_show(table: ResultsTable, methods: Sequence[str]) -> list[ResultsRow]:
    """Returns the rows asked for, or else two: the baseline and Con2EM, where the table has them."""
    asked, con2em = [find_row(table.rows, name) for name in methods], find_row(table.rows, "Con2EM")
    by_interest = sorted(table.rows, key=lambda row: (row is not table.baseline, row is not con2em))
    return [row for row in table.rows if row in asked] or by_interest[:2]


def _omissions(left_out: dict[str, list[str]]) -> list[str]:
    return [
        text.printable(f"{_REASONS[reason]}, and so in no table ({len(names):,}): {text.some(names)}")
        for reason, names in left_out.items()
    ]


def _clear_earlier_report(out: Path) -> None:
    """Deletes its files, but sets aside those that someone has edited, as one does a table for a paper."""
    index = None
    with contextlib.suppress(OSError, ValueError):
        index = outputs.FORMAT.read(out / outputs.INDEX)
    if not index:
        for name in (outputs.INDEX, "report.html", "tables.tex", "tables.csv", "diagnostics.csv"):
            if (out / name).exists():
                raise UserError(
                    f"{out / name} is not from an earlier report, and was left alone. Choose another --out."
                )
        return
    edited = checksums.damaged(out, index.get("checksums", {}))
    for name in index.get("files", []):
        if (path := out / name).is_file() and path.resolve().is_relative_to(out.resolve()):
            if name in edited:
                console.note(f"{path} was edited, and is kept as {set_aside(path).name}.")
            else:
                path.unlink()
