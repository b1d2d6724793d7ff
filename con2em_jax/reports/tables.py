"""From runs to tables: a row for each method, a column for each target, and the chosen run of each repeat.

Where a method's runs differ in a single number, they also make a curve of accuracy against it.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.base.grouping import grouped
from con2em_jax.data.sources.catalog import official_metric
from con2em_jax.reports.naming import name_rows
from con2em_jax.reports.runs import Repeat, Run
from con2em_jax.reports.selection import SELECTIONS, Pick, Pool, Selection, Targets, best_step
from con2em_jax.reports.statistics import Difference, Mean
from con2em_jax.storage.metrics import CALIBRATION, WORST


@dataclass(frozen=True)
class ResultsRow:
    """Holds one method's row. Each of its entries has a chosen run and step for each repeat."""

    name: str
    picks: Mapping[Targets, Mapping[Repeat, Pick]]

    @classmethod
    def of(cls, name: str, picks: Iterable[Pick]) -> "ResultsRow":
        """Sorts the picks into their entries."""
        entries = grouped(picks, lambda pick: pick.run.targets)
        return cls(name, {targets: {pick.run.repeat: pick for pick in entry} for targets, entry in entries.items()})

    @property
    def example(self) -> Run:
        """Returns one of its runs. They all have the same given name and changes."""
        return self.runs(*self.picks)[0]

    @functools.cached_property
    def conditions(self) -> dict[str, Any]:
        """Returns the conditions of its chosen runs, which never contradict each other."""
        return {aspect: value for run in self.runs(*self.picks) for aspect, value in run.conditions.items()}

    def compares_with(self, other: "ResultsRow") -> bool:
        """Says whether the two rows agree in every condition that is known of both."""
        return all(other.conditions.get(aspect, value) == value for aspect, value in self.conditions.items())

    def runs(self, *columns: Targets) -> list[Run]:
        """Returns the chosen run of each repeat in these columns."""
        return [pick.run for targets in columns for pick in self.picks.get(targets, {}).values()]

    def average(self, columns: Sequence[Targets]) -> Mean | None:
        """Averages the entries, if none is empty. The error and n are those of the repeats that every entry has."""
        if not all(targets in self.picks for targets in columns):
            return None
        entry_means = [np.mean([pick.accuracy for pick in self.picks[targets].values()]) for targets in columns]
        repeat_means = [float(np.mean([pick.accuracy for pick in picks])) for picks in self._whole_repeats(columns)]
        mean = float(np.mean(entry_means))
        return Mean.of(repeat_means)._replace(mean=mean) if repeat_means else Mean(mean, None, 0)

    def worst(self, columns: Sequence[Targets]) -> dict[str, Mean]:
        """Takes each worst-case figure's least over the columns, and averages the repeats that recorded it in all."""
        return self._summed_up(WORST, columns, np.min)

    def calibration(self, columns: Sequence[Targets]) -> dict[str, Mean]:
        """Does the same with the mean of the calibration error, and of the log loss."""
        return self._summed_up(CALIBRATION, columns, np.mean)

    def on_domain(self, targets: Targets, domain: int) -> Mean:
        """Averages an entry's repeats on one of its several targets."""
        return Mean.of([pick.run.in_accuracy[pick.evaluation, domain] for pick in self.picks[targets].values()])

    def score(self) -> float:
        """Averages the scores by which the rule selected."""
        return float(np.mean([np.mean([pick.score for pick in entry.values()]) for entry in self.picks.values()]))

    def difference(self, baseline: "ResultsRow | None", columns: Sequence[Targets]) -> Difference | None:
        """Subtracts the baseline in pairs of runs that share a target and a repeat.

        Returns None unless the rows compare, and each column has such a pair.
        """
        if baseline is None or baseline is self or not self.compares_with(baseline):
            return None
        gains = []  # for each column, by repeat
        for targets in columns:
            ours, theirs = self.picks.get(targets, {}), baseline.picks.get(targets, {})
            gains.append({repeat: ours[repeat].accuracy - theirs[repeat].accuracy for repeat in ours.keys() & theirs})
        if not all(gains):
            return None
        repeats = sorted(set().union(*gains))
        return Difference.of([[column.get(repeat, np.nan) for column in gains] for repeat in repeats])

    def _summed_up(self, figures: Sequence[str], columns: Sequence[Targets], over_columns: Any) -> dict[str, Mean]:
        by_repeat: dict[str, list[float]] = {}
        for picks in self._whole_repeats(columns):
            for figure in figures:
                if not np.isnan(value := over_columns([pick.run.figures[figure][pick.evaluation] for pick in picks])):
                    by_repeat.setdefault(figure, []).append(value)
        return {figure: Mean.of(values) for figure, values in by_repeat.items()}

    def _whole_repeats(self, columns: Sequence[Targets]) -> Iterator[list[Pick]]:
        """Yields the picks of each repeat that has one in every column."""
        entries = [self.picks.get(targets, {}) for targets in columns]
        for repeat in entries[0]:
            if all(repeat in entry for entry in entries):
                yield [entry[repeat] for entry in entries]


@dataclass(frozen=True)
class ResultsTable:
    """Holds the results on one data set, for one number of targets and one selection rule."""

    dataset: str  # as `Run.dataset`
    benchmark: str
    domains: tuple[str, ...]
    selection: Selection
    columns: list[Targets]
    rows: list[ResultsRow]
    baseline: ResultsRow | None
    runs: list[Run]  # all with that number of targets, chosen or not, finished or not

    @property
    def num_targets(self) -> int:
        """Returns how many domains each column holds out."""
        return len(self.columns[0])

    @property
    def official_metric(self) -> str:
        """Names what the entries hold in place of accuracy, if the benchmark has an official split."""
        return official_metric(self.benchmark)

    @property
    def can_be_ranked(self) -> bool:
        """Says whether all its rows compare with each other."""
        return all(row.compares_with(other) for row in self.rows for other in self.rows)

    @property
    def has_one_source(self) -> bool:
        """Says whether each column holds out several domains, and trains on the only other."""
        return 1 < self.num_targets == len(self.domains) - 1

    @property
    def title(self) -> str:
        """Names the data set, and says how many domains are held out if that is not one."""
        if self.num_targets == 1:
            return self.dataset
        return f"{self.dataset}, {'one source' if self.has_one_source else f'{self.num_targets} targets at once'}"

    def heading(self, targets: Targets) -> str:
        """Names a column by its targets, or by its only source."""
        if self.has_one_source:
            return "from " + next(name for index, name in enumerate(self.domains) if index not in targets)
        return " + ".join(self.domains[index] for index in targets)


def make_tables(runs: Iterable[Run], baseline: str) -> Iterator[ResultsTable]:
    """Yields a table for each data set, number of targets and rule that the runs allow. The baseline's row is first."""
    for (dataset, domains), experiment in grouped(name_rows(runs), lambda run: (run.dataset, run.domains)).items():
        by_row = grouped(experiment, lambda run: run.row)
        pools = {name: _pools(by_row[name]) for name in sorted(by_row, key=str.casefold)}
        by_num_targets = grouped((run for run in experiment if run.targets), lambda run: len(run.targets))
        for num_targets, members in sorted(by_num_targets.items()):
            for selection in SELECTIONS:
                picks = {name: list(_choose(selection, pools[name], num_targets)) for name in pools}
                if rows := [ResultsRow.of(name, picks[name]) for name in picks if picks[name]]:
                    columns = sorted({targets for row in rows for targets in row.picks})
                    first, benchmark = find_row(rows, baseline), experiment[0].benchmark
                    rows = [first, *(row for row in rows if row is not first)] if first else rows
                    yield ResultsTable(dataset, benchmark, domains, selection, columns, rows, first, members)


def find_row(rows: Sequence[ResultsRow], name: str) -> ResultsRow | None:
    """Returns the row of that name, or else the least changed one that has it before its brackets."""
    namesakes = [row for row in rows if name in (row.name, row.example.given_name)]
    return min(namesakes, key=lambda row: (row.name != name, len(row.example.changes.words)), default=None)


def _pools(runs: Iterable[Run]) -> list[Pool]:
    """Returns the finished runs of each repeat."""
    pools: dict[Repeat, dict[Targets, dict[str, Run]]] = {}
    for run in runs:
        if run.state == "done":
            rivals = pools.setdefault(run.repeat, {}).setdefault(run.targets, {})
            rivals.setdefault(run.candidate, run)  # a copy counts once
    return [pools[repeat] for repeat in sorted(pools)]


def _choose(selection: Selection, pools: Iterable[Pool], num_targets: int) -> Iterator[Pick]:
    for pool in pools:
        for targets in pool:
            if len(targets) == num_targets and (pick := selection.choose(pool, targets)):
                yield pick


class Curve(NamedTuple):
    """Holds a method's accuracy against the one setting in which its runs differ."""

    name: str
    setting: str
    points: dict[float, ResultsRow]  # each with the steps that training-domain validation selects
    rows: list[str]  # the table's rows that it draws on. A point at 0 may have a row of its own


def find_curves(table: ResultsTable) -> Iterator[Curve]:
    """Yields one curve for all runs of a method and label if they allow it, or else one for each row that does."""
    finished = (run for run in table.runs if run.state == "done")
    for namesakes in grouped(finished, lambda run: run.given_name).values():
        if curve := _curve(namesakes):
            yield curve
        else:
            yield from filter(None, map(_curve, grouped(namesakes, lambda run: run.row).values()))


def _curve(runs: Sequence[Run]) -> Curve | None:
    first, *others = {run.candidate: run.settings for run in runs}.values()
    shared = [key for key in first if key != "hparams_seed" and all(key in other for other in others)]
    varied = [key for key in shared if any(other[key] != first[key] for other in others)]
    if len(others) < 2 or len(varied) != 1 or type(first[varied[0]]) not in (int, float):
        return None
    points = {}
    for value, alike in sorted(grouped(runs, lambda run: run.settings[varied[0]]).items()):
        if len({run.row for run in alike}) > 1:  # they differ in something that is no setting, such as their code
            return None
        points[value] = ResultsRow.of(f"{value:g}", (best_step(run, run.validation) for run in alike))
    rows = sorted({run.row for run in runs}, key=lambda name: (len(name), name))
    is_named_by_value = len(rows) == len(points)
    return Curve(runs[0].given_name if is_named_by_value else rows[0], varied[0], points, rows)
