"""Tables as cells of text, which the terminal, LaTeX and the page then set in their own ways."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from con2em_jax.config import user_code
from con2em_jax.data.sources.catalog import BENCHMARKS
from con2em_jax.reports.caveats import (
    Caveat,
    budgets,
    find_caveats,
    flagging,
    flagging_curve,
    marked,
    missing_targets,
    of_the_benchmark,
    unnamed_changes,
)
from con2em_jax.reports.selection import TRAINING_DOMAIN, Targets
from con2em_jax.reports.tables import Curve, Row, Table, grouped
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
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    ranked: Sequence[int] = ()  # the columns whose accuracies all compare, so that the best may stand out


def of_table(table: Table) -> Grid:
    caveats, columns = find_caveats(table), table.columns
    validates = table.selection is TRAINING_DOMAIN
    baseline = table.baseline if len(table.rows) > 1 else None

    def line(row: Row) -> list[str]:
        cells = [marked(row.name, flagging(caveats, row.name)), *_accuracies(row, columns, validates)]
        return [*cells, _difference(row, table)] if baseline else cells

    header = ["method", *map(table.heading, columns), marked("Avg", missing_targets(table)), "n"]
    if validates:
        header.append("validation")
    if baseline:
        header.append(f"minus {baseline.name}")
    notes = [*unnamed_changes(table), *_official([table]), *_explained(caveats)]
    if len(tried := set(budgets(table).values())) == 1:
        notes.insert(0, f"Search: {tried.pop()}.")
    rule = "official split" if table.official_metric else table.selection.title
    return Grid(f"{scope(table)}: {rule}", header, list(map(line, table.rows)), notes, _ranked(table, len(columns) + 1))


def of_worst(table: Table) -> Grid | None:
    """None if the runs recorded only the worst domain, which their table shows."""
    by_row = {row.name: row.worst(table.columns) for row in table.rows}
    names = [name for name in WORST if any(name in own for own in by_row.values())]
    if len(names) < 2:
        return None
    caveats = find_caveats(table)
    rows = [
        [marked(row, flagging(caveats, row)), *(str(worst.get(name, EMPTY)) for name in names)]
        for row, worst in by_row.items()
    ]
    notes = ["A repeat's least over the table's targets. A cell is one class of a domain.", *unnamed_changes(table)]
    header = ["method", *(marked(FIGURES[name].title, missing_targets(table)) for name in names)]
    return Grid(f"{scope(table)}: worst cases", header, rows, notes + _explained(caveats), _ranked(table, len(names)))


def of_curve(table: Table, curve: Curve) -> Grid:
    caveats, missing = flagging_curve(table, curve), list(missing_targets(table))
    rows = [
        [marked(point.name, flagging(caveats, point.example.row)), *_accuracies(point, table.columns, validates=True)]
        for point in curve.points.values()
    ]
    header = [curve.key, *map(table.heading, table.columns), marked("Avg", missing), "n", "validation"]
    notes = [
        "To choose a value by the targets' columns is to use the oracle.",
        *unnamed_changes(table, curve.rows),
        *_official([table]),
        *_explained(caveats + missing),
    ]
    return Grid(f"{scope(table)}: {curve.row}, by {curve.key}", header, rows, notes)


def overviews(tables: Sequence[Table]) -> Iterator[Grid]:
    """As the paper's Table I: a column for each data set."""
    single = [table for table in tables if table.num_targets == 1]
    for selection, alike in grouped(single, lambda table: table.selection).items():
        if len(alike) > 1:
            yield _overview(f"All data sets: {selection.title}", alike)


def _overview(title: str, tables: Sequence[Table]) -> Grid:
    averages = [{row.name: row.average(table.columns) for row in table.rows} for table in tables]
    caveats = list(map(find_caveats, tables))
    rows = []
    for name in dict.fromkeys(name for column in averages for name in column):
        means, flags = [column.get(name) for column in averages], [flagging(column, name) for column in caveats]
        cells = [marked(str(mean), flagged) if mean else EMPTY for mean, flagged in zip(means, flags, strict=True)]
        known = [mean.mean for mean in means if mean]
        overall = marked(f"{100 * np.mean(known):.1f}", chain(*flags)) if all(means) else EMPTY
        rows.append([name, *cells, overall])

    incomplete = list(map(of_the_benchmark, tables))
    headings = map(marked, (table.dataset for table in tables), incomplete)
    header = ["method", *headings, marked("Avg", chain(*incomplete))]
    notes = ["Each data set's own table has n.", *_official(tables)]
    for table, column in zip(tables, caveats, strict=True):
        notes += [f"[{table.dataset}] {sentence}" for sentence in unnamed_changes(table)]
        notes += [f"{caveat.mark} [{table.dataset}] {caveat.text}" for caveat in column]
    can_be_ranked = [table.can_be_ranked for table in tables]
    ranked = [column for column, holds in enumerate([*can_be_ranked, all(can_be_ranked)], 1) if holds]
    return Grid(title, header, rows, notes, ranked)


def quoted(table: Table) -> Grid | None:
    """The paper's figures for those of a table's rows that are its methods."""
    domains = next((tuple(known.domains) for known in BENCHMARKS.values() if known.title == table.benchmark), None)
    if table.selection is not TRAINING_DOMAIN or table.num_targets > 1 or domains != table.domains:
        return None
    with _QUOTED.open(encoding="utf-8") as file:
        printed = {name: cells for dataset, name, *cells in csv.reader(file) if dataset == table.benchmark}
    names = dict.fromkeys(row.example.given_name for row in table.rows if _is_as_published(row))
    rows = [[f"{name} (quoted)", *printed[name]] for name in names if name in printed]
    note = "Not measured here. The paper trains for 5,000 steps after a search, and on photos uses ResNet-50."
    title = f"{table.dataset}: quoted from Cao and Chen, arXiv 2412.10089"
    return Grid(title, ["method", *table.domains, "Avg"], rows, [note]) if rows else None


def _is_as_published(row: Row) -> bool:
    run = row.example
    is_users = user_code.is_file(run.sources.get("method", ""))
    return not is_users and run.changes.method == _ABLATIONS.get(run.label, ())


def scope(table: Table) -> str:
    if table.num_targets == 1:
        return table.dataset
    single_source = table.num_targets == len(table.domains) - 1
    return f"{table.dataset}, {'one source' if single_source else f'{table.num_targets} targets at once'}"


def _official(tables: Iterable[Table]) -> list[str]:
    return [
        f"On {table.dataset} the figures are its official metric, {FIGURES[table.official_metric].title}."
        for table in tables
        if table.official_metric
    ]


def _explained(caveats: Iterable[Caveat]) -> list[str]:
    return [f"{caveat.mark} {caveat.text}" for caveat in caveats]


def _ranked(table: Table, count: int) -> Sequence[int]:
    """The `count` columns after the rows' names, if the rows compare."""
    return list(range(1, 1 + count)) if table.can_be_ranked else ()


def _accuracies(row: Row, columns: Sequence[Targets], validates: bool) -> list[str]:
    cells = [str(row.cell(targets)) if targets in row.picks else EMPTY for targets in columns]
    counts = [len(row.picks.get(targets, ())) for targets in columns]
    n = str(counts[0]) if len(set(counts)) == 1 else "/".join(map(str, counts))
    cells += [str(row.average(columns) or EMPTY), n]
    return [*cells, f"{100 * row.score():.1f}"] if validates else cells


def _difference(row: Row, table: Table) -> str:
    if row is table.baseline:
        return ""
    if table.baseline and not row.compares_with(table.baseline):
        return "doesn't compare"
    difference = row.difference(table.baseline, table.columns)
    return f"{difference} n={difference.n}" if difference else EMPTY
