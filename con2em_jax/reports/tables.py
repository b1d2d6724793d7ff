"""From runs to tables: a row for each method, a column for each target, and the chosen run of each repeat."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.data.sources.catalog import official_metric
from con2em_jax.reports.naming import name_rows
from con2em_jax.reports.runs import Repeat, Run
from con2em_jax.reports.runs import grouped as grouped
from con2em_jax.reports.selection import SELECTIONS, Pick, Pool, Selection, Targets, best_step
from con2em_jax.reports.statistics import Difference, Mean
from con2em_jax.storage.metrics import WORST

Picks = Mapping[Targets, Mapping[Repeat, Pick]]


@dataclass(frozen=True)
class Row:
    name: str
    picks: Picks

    @property
    def example(self) -> Run:
        """One of its runs. They all have the same given name and changes."""
        return self.runs(next(iter(self.picks)))[0]

    @functools.cached_property
    def conditions(self) -> dict[str, Any]:
        """Those of its chosen runs, which never contradict each other."""
        return {
            key: value for targets in self.picks for run in self.runs(targets) for key, value in run.conditions.items()
        }

    def compares_with(self, other: "Row") -> bool:
        """Whether the two agree in every condition that is known of both."""
        return all(other.conditions.get(aspect, value) == value for aspect, value in self.conditions.items())

    def runs(self, targets: Targets) -> list[Run]:
        """The chosen run of each repeat."""
        return [pick.run for pick in self.picks.get(targets, {}).values()]

    def cell(self, targets: Targets) -> Mean:
        return Mean.of(pick.accuracy for pick in self.picks[targets].values())

    def average(self, columns: Sequence[Targets]) -> Mean | None:
        """The mean of the cells, if none is empty. Its error and n are those of the repeats that every cell has."""
        if not all(targets in self.picks for targets in columns):
            return None
        mean = float(np.mean([self.cell(targets).mean for targets in columns]))
        complete = self._by_repeat(columns)
        return Mean.of(complete.values())._replace(mean=mean) if complete else Mean(mean, None, 0)

    def worst(self, columns: Sequence[Targets]) -> dict[str, Mean]:
        """Each of `Run.worst` over all of `columns`, as a mean over the repeats that have it in every column."""
        cells, least = [self.picks.get(targets, {}) for targets in columns], dict[str, list[float]]()
        for repeat in cells[0]:
            picks = [cell[repeat] for cell in cells if repeat in cell]
            for name in WORST if len(picks) == len(cells) else ():
                if not np.isnan(value := np.min([pick.run.worst[name][pick.place] for pick in picks])):
                    least.setdefault(name, []).append(value)
        return {name: Mean.of(values) for name, values in least.items()}

    def score(self) -> float:
        """The mean of what the rule selected by."""
        return float(np.mean([np.mean([pick.score for pick in cell.values()]) for cell in self.picks.values()]))

    def difference(self, baseline: "Row | None", columns: Sequence[Targets]) -> Difference | None:
        """Over the runs that both rows have of a target and a repeat.

        None unless the rows compare, and each of `columns` has such a pair.
        """
        if baseline is None or baseline is self or not self.compares_with(baseline):
            return None
        cells = [(self.picks.get(targets, {}), baseline.picks.get(targets, {})) for targets in columns]
        pairs = [{key: own[key].accuracy - other[key].accuracy for key in own if key in other} for own, other in cells]
        if not all(pairs):
            return None
        return Difference.of([[own.get(repeat, np.nan) for own in pairs] for repeat in sorted(set().union(*pairs))])

    def _by_repeat(self, columns: Sequence[Targets]) -> dict[Repeat, float]:
        cells = [self.picks.get(targets, {}) for targets in columns]
        repeats = (repeat for repeat in cells[0] if all(repeat in cell for cell in cells))
        return {repeat: float(np.mean([cell[repeat].accuracy for cell in cells])) for repeat in repeats}


@dataclass(frozen=True)
class Table:
    dataset: str  # as `Run.dataset`
    benchmark: str
    domains: tuple[str, ...]
    selection: Selection
    columns: list[Targets]  # each with as many targets
    rows: list[Row]
    baseline: Row | None
    runs: list[Run]  # all with these columns' targets, chosen or not, finished or not

    @property
    def num_targets(self) -> int:
        return len(self.columns[0])

    @property
    def official_metric(self) -> str:
        """What the cells hold in place of accuracy, if the benchmark has an official split."""
        return official_metric(self.benchmark)

    @property
    def can_be_ranked(self) -> bool:
        """Whether all its rows compare with each other."""
        return all(row.compares_with(other) for row in self.rows for other in self.rows)

    def heading(self, targets: Targets) -> str:
        if len(targets) > 1 and len(targets) == len(self.domains) - 1:
            return "from " + next(name for index, name in enumerate(self.domains) if index not in targets)
        return " + ".join(self.domains[index] for index in targets)


class Curve(NamedTuple):
    """A row's accuracy against the one setting in which its runs differ."""

    row: str
    key: str
    points: dict[float, Row]  # each with the steps that training-domain validation selects
    rows: list[str]  # those that it draws on. A point at 0 may have a row of its own


def make_tables(runs: Iterable[Run], baseline: str) -> Iterator[Table]:
    """For each data set, number of targets and rule that the runs allow."""
    for (dataset, domains), experiment in grouped(name_rows(runs), lambda run: (run.dataset, run.domains)).items():
        by_row = grouped(experiment, lambda run: run.row)
        pools = {name: _pools(by_row[name]) for name in sorted(by_row, key=str.casefold)}
        by_count = grouped((run for run in experiment if run.targets), lambda run: len(run.targets))
        for count, members in sorted(by_count.items()):
            for selection in SELECTIONS:
                rows = [Row(name, picks) for name in pools if (picks := _choose(selection, pools[name], count))]
                if not rows:
                    continue
                columns = sorted({targets for row in rows for targets in row.picks})
                first = find_row(rows, baseline)
                rows = [first, *(row for row in rows if row is not first)] if first else rows
                yield Table(dataset, experiment[0].benchmark, domains, selection, columns, rows, first, members)


def find_row(rows: Sequence[Row], name: str) -> Row | None:
    """The row of that name, or else the least changed one that has it before its brackets."""
    namesakes = [row for row in rows if name in (row.name, row.example.given_name)]
    return min(namesakes, key=lambda row: (row.name != name, len(row.example.changes.words)), default=None)


def find_curves(table: Table) -> Iterator[Curve]:
    """One for all the runs of a method and label if they allow it, and otherwise for each of their rows that does."""
    finished = (run for run in table.runs if run.state == "done")
    for namesakes in grouped(finished, lambda run: run.given_name).values():
        if curve := _curve(namesakes):
            yield curve
        else:
            yield from filter(None, map(_curve, grouped(namesakes, lambda run: run.row).values()))


def _curve(runs: Sequence[Run]) -> Curve | None:
    candidates = list({run.candidate: run.settings for run in runs}.values())
    if len(candidates) < 3 or not (key := _only_varied_number(candidates)):
        return None
    by_value = grouped(runs, lambda run: run.settings[key])
    points = {}
    for value, alike in sorted(by_value.items()):
        if len({run.row for run in alike}) > 1:  # they differ in something that is no setting, such as their code
            return None
        picks: dict[Targets, dict[Repeat, Pick]] = {}
        for run in alike:
            picks.setdefault(run.targets, {})[run.repeat] = best_step(run, run.validation)
        points[value] = Row(f"{value:g}", picks)
    rows = sorted({run.row for run in runs}, key=lambda name: (len(name), name))
    is_named_by_value = len(rows) == len(points)
    return Curve(runs[0].given_name if is_named_by_value else rows[0], key, points, rows)


def _only_varied_number(candidates: Sequence[Mapping[str, Any]]) -> str | None:
    first = candidates[0]
    shared = (key for key in first if key != "hparams_seed" and all(key in own for own in candidates))
    varied = [key for key in shared if any(own[key] != first[key] for own in candidates)]
    return varied[0] if len(varied) == 1 and type(first[varied[0]]) in (int, float) else None


def _pools(runs: Iterable[Run]) -> dict[Repeat, Pool]:
    pools: dict[Repeat, dict[Targets, dict[str, Run]]] = {}
    for run in runs:
        if run.state == "done":
            rivals = pools.setdefault(run.repeat, {}).setdefault(run.targets, {})
            rivals.setdefault(run.candidate, run)  # a copy counts once
    return dict(sorted(pools.items()))


def _choose(selection: Selection, pools: Mapping[Repeat, Pool], count: int) -> Picks:
    picks: dict[Targets, dict[Repeat, Pick]] = {}
    for repeat, pool in pools.items():
        for targets in pool:
            if len(targets) == count and (pick := selection.choose(pool, targets)):
                picks.setdefault(targets, {})[repeat] = pick
    return picks
