"""Tables as grids of text, which the terminal, LaTeX and the page then set in their own ways."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from con2em_jax.base.grouping import grouped
from con2em_jax.config import user_code
from con2em_jax.data.sources.catalog import BENCHMARKS
from con2em_jax.reports.caveats import Caveats, search_budgets, unnamed_changes
from con2em_jax.reports.selection import TRAINING_DOMAIN
from con2em_jax.reports.tables import Curve, ResultsRow, ResultsTable, find_curves
from con2em_jax.storage.metrics import FIGURES, WORST

LEGEND = (
    "Accuracy on the target in percent: the mean ± error over n repeats, where the error is the population deviation"
    " over √n, as in DomainBed. A difference pairs the runs of each target and repeat, and has a 95% interval. One"
    " that holds 0 cannot be told from noise."
)
EMPTY = "-"
_QUOTED = Path(__file__).with_name("paper.csv")  # Tables III and V to X of Cao and Chen
_ABLATIONS = {"w/o L_dis": ("beta=0",), "w/o P_aug": ("no mixup",)}  # the changes that the paper's labels stand for


class Grid(NamedTuple):
    """Holds a table as it is printed."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    ranked: Sequence[int] = ()  # the columns whose accuracies all compare, so that the best may stand out


def make_grids(tables: Sequence[ResultsTable], with_paper: bool) -> Iterator[Grid]:
    """Yields the overviews of several data sets, and then each table with those that go with it."""
    with_one_target = [table for table in tables if table.num_targets == 1]
    for selection, alike in grouped(with_one_target, lambda table: table.selection).items():
        if len(alike) > 1:
            yield _overview(f"All data sets: {selection.title}", alike)
    for table in tables:
        caveats = Caveats.of(table)
        yield _accuracies(table, caveats)
        if table.selection is TRAINING_DOMAIN:
            yield from _quoted_from_paper(table) if with_paper else ()
            yield from (_by_setting(table, caveats, curve) for curve in find_curves(table))
            yield from _worst_cases(table, caveats)
            yield from _calibration(table, caveats)
            yield from [_source_by_target(table, caveats)] if table.has_one_source else ()


def _overview(title: str, tables: Sequence[ResultsTable]) -> Grid:
    """As in the paper's Table I, each data set is a column."""
    averages = [{row.name: row.average(table.columns) for row in table.rows} for table in tables]
    caveats = list(map(Caveats.of, tables))
    rows = []
    for name in dict.fromkeys(chain(*averages)):
        means, flags = [column.get(name) for column in averages], [column.on_rows(name) for column in caveats]
        entries = [flagged.marked(str(mean)) if mean else EMPTY for mean, flagged in zip(means, flags, strict=True)]
        known = [mean.mean for mean in means if mean]
        overall = Caveats(chain(*flags)).marked(f"{100 * np.mean(known):.1f}") if all(means) else EMPTY
        rows.append([name, *entries, overall])

    header, notes = ["method"], ["Each data set's own table has n.", *_official_metrics(*tables)]
    for table, column in zip(tables, caveats, strict=True):
        header.append(column.of_kind("data", "targets").marked(table.dataset))
        notes += [f"[{table.dataset}] {sentence}" for sentence in unnamed_changes(table)]
        notes += column.notes(prefix=f"[{table.dataset}] ")
    header.append(Caveats(chain(*caveats)).of_kind("data", "targets").marked("Avg"))
    can_be_ranked = [table.can_be_ranked for table in tables]
    ranked = [column for column, holds in enumerate([*can_be_ranked, all(can_be_ranked)], 1) if holds]
    return Grid(title, header, rows, notes, ranked)


def _accuracies(table: ResultsTable, caveats: Caveats) -> Grid:
    header = ["method", *_headings(table, caveats)]
    rows = [[caveats.on_rows(row.name).marked(row.name), *_entries(table, row)] for row in table.rows]
    if table.baseline and len(table.rows) > 1:
        header.append(f"minus {table.baseline.name}")
        for line, row in zip(rows, table.rows, strict=True):
            line.append(_difference(row, table.baseline, table))
    notes = [*unnamed_changes(table), *_official_metrics(table), *caveats.notes()]
    if len(budgets := set(search_budgets(table).values())) == 1:
        notes.insert(0, f"Search: {budgets.pop()}.")
    rule = "official split" if table.official_metric else table.selection.title
    return Grid(f"{table.title}: {rule}", header, rows, notes, _ranked(table, len(table.columns) + 1))


def _quoted_from_paper(table: ResultsTable) -> Iterator[Grid]:
    """Yields the paper's figures for those of a table's rows that are its methods, if there are any."""
    if table.num_targets > 1 or table.domains not in (tuple(known.domains) for known in BENCHMARKS.values()):
        return
    with _QUOTED.open(encoding="utf-8") as file:
        printed = {name: entries for dataset, name, *entries in csv.reader(file) if dataset == table.benchmark}
    rows = {}
    for run in (row.example for row in table.rows):
        is_as_published = not user_code.is_file(run.method) and run.changes.method == _ABLATIONS.get(run.label, ())
        if is_as_published and run.given_name in printed:
            rows[run.given_name] = [f"{run.given_name} (quoted)", *printed[run.given_name]]
    if rows:
        note = "Not measured here. The paper trains for 5,000 steps after a search, and on photos uses ResNet-50."
        title = f"{table.dataset}: quoted from Cao and Chen, arXiv 2412.10089"
        yield Grid(title, ["method", *table.domains, "Avg"], list(rows.values()), [note])


def _by_setting(table: ResultsTable, caveats: Caveats, curve: Curve) -> Grid:
    flags = caveats.on_curve(curve)
    rows = [
        [flags.on_rows(point.example.row).marked(point.name), *_entries(table, point)]
        for point in curve.points.values()
    ]
    notes = ["To choose a value by the targets' columns is to use the oracle.", *unnamed_changes(table, curve.rows)]
    notes += [*_official_metrics(table), *flags.notes(), *caveats.of_kind("targets").notes()]
    header = [curve.setting, *_headings(table, caveats)]
    return Grid(f"{table.title}: {curve.name}, by {curve.setting}", header, rows, notes)


def _worst_cases(table: ResultsTable, caveats: Caveats) -> Iterator[Grid]:
    """Yields nothing if the runs recorded only the worst domain, which their table already shows."""
    by_row = {row.name: row.worst(table.columns) for row in table.rows}
    figures = [figure for figure in WORST if any(figure in worst for worst in by_row.values())]
    if len(figures) > 1:
        header = ["method", *(caveats.of_kind("targets").marked(FIGURES[figure].title) for figure in figures)]
        rows = [
            [caveats.on_rows(name).marked(name), *(str(worst.get(figure, EMPTY)) for figure in figures)]
            for name, worst in by_row.items()
        ]
        notes = ["A repeat's least over the table's targets. A cell is one class of a domain."]
        notes += [*unnamed_changes(table), *caveats.notes()]
        yield Grid(f"{table.title}: worst cases", header, rows, notes, _ranked(table, len(figures)))


def _calibration(table: ResultsTable, caveats: Caveats) -> Iterator[Grid]:
    """Yields nothing if no run recorded these figures."""
    rows = []
    for row in table.rows:
        if means := row.calibration(table.columns):
            loss, name = means["log_loss"], caveats.on_rows(row.name).marked(row.name)
            spread = "" if loss.error is None else f" ± {loss.error:.3f}"
            accuracy = row.average(table.columns)
            rows.append([name, str(accuracy), str(means["calibration_error"]), f"{loss.mean:.3f}{spread}", str(loss.n)])
    if rows:
        measure = FIGURES[table.official_metric or "accuracy"].title
        header = ["method", caveats.of_kind("targets").marked(measure), "calibration error", "log loss", "n"]
        notes = ["Means over the table's targets. The calibration error is in points, and the log loss in nats."]
        yield Grid(f"{table.title}: calibration", header, rows, [*notes, *unnamed_changes(table), *caveats.notes()])


def _source_by_target(table: ResultsTable, caveats: Caveats) -> Grid:
    rows = []
    for targets, row in product(reversed(table.columns), table.rows):
        if targets in row.picks:
            domains = range(len(table.domains))
            entries = [str(row.on_domain(targets, at)) if at in targets else EMPTY for at in domains]
            name = caveats.on_rows(row.name).marked(row.name)
            average, count = row.average([targets]), len(row.runs(targets))
            rows.append([f"{name} {table.heading(targets)}", *entries, str(average), str(count)])
    notes = [*unnamed_changes(table), *caveats.notes()]
    return Grid(f"{table.title}: source by target", ["method", *table.domains, "Avg", "n"], rows, notes)


def _headings(table: ResultsTable, caveats: Caveats) -> list[str]:
    headings = [*map(table.heading, table.columns), caveats.of_kind("targets").marked("Avg"), "n"]
    return [*headings, "validation"] if table.selection is TRAINING_DOMAIN else headings


def _entries(table: ResultsTable, row: ResultsRow) -> list[str]:
    """Returns a row's text under each of the `_headings`."""
    entries = [str(row.average([targets]) or EMPTY) for targets in table.columns]
    counts = [str(len(row.runs(targets))) for targets in table.columns]
    entries += [str(row.average(table.columns) or EMPTY), counts[0] if len(set(counts)) == 1 else "/".join(counts)]
    return [*entries, f"{100 * row.score():.1f}"] if table.selection is TRAINING_DOMAIN else entries


def _difference(row: ResultsRow, baseline: ResultsRow, table: ResultsTable) -> str:
    if row is baseline:
        return ""
    if not row.compares_with(baseline):
        return "doesn't compare"
    difference = row.difference(baseline, table.columns)
    return f"{difference} n={difference.n}" if difference else EMPTY


def _official_metrics(*tables: ResultsTable) -> list[str]:
    return [
        f"On {table.dataset} the figures are its official metric, {FIGURES[table.official_metric].title}."
        for table in tables
        if table.official_metric
    ]


def _ranked(table: ResultsTable, count: int) -> Sequence[int]:
    """Returns the `count` columns after the rows' names, if the rows compare."""
    return list(range(1, 1 + count)) if table.can_be_ranked else ()
