"""What a reader must know before comparing a table's rows. Each caveat has a mark, which points to its note."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from con2em_jax.base.grouping import grouped
from con2em_jax.base.text import counted, some
from con2em_jax.reports.naming import says
from con2em_jax.reports.runs import Run
from con2em_jax.reports.selection import TRAINING_DOMAIN
from con2em_jax.reports.tables import Curve, ResultsRow, ResultsTable

MARKS = {"data": "¶", "conditions": "!", "budget": "†", "code": "‡", "targets": "§", "adapted": "*"}
_MOST_NAMED = 5


class Caveat(NamedTuple):
    """Gives one reason to read some figures with care."""

    kind: str  # a key of `MARKS`
    text: str
    rows: list[str]  # those that it flags. It is empty if it is about every figure that sums up the targets


class Caveats(tuple[Caveat, ...]):
    """Holds several caveats, and sets their marks and notes."""

    @classmethod
    def of(cls, table: ResultsTable) -> "Caveats":
        """Finds all that concern a table."""
        shown = {row.name for row in table.rows}
        runs = [run for run in table.runs if run.state == "done" and run.row in shown]
        found = [*_data(table, runs), *_conditions(table, runs), *_budgets(table), *_code(runs), *_targets(table)]
        return cls([*found, *_adapted(runs)])

    def on_rows(self, *rows: str) -> "Caveats":
        """Keeps those that flag any of these rows."""
        return Caveats(caveat for caveat in self if not set(rows).isdisjoint(caveat.rows))

    def on_curve(self, curve: Curve) -> "Caveats":
        """Keeps those of the curve's rows, but for their search budgets: each point is one setting."""
        return Caveats(caveat for caveat in self.on_rows(*curve.rows) if caveat.kind != "budget")

    def of_kind(self, *kinds: str) -> "Caveats":
        """Keeps those of these kinds."""
        return Caveats(caveat for caveat in self if caveat.kind in kinds)

    def marks(self) -> str:
        """Returns their marks, each once."""
        return "".join(mark for kind, mark in MARKS.items() if self.of_kind(kind))

    def marked(self, text: str) -> str:
        """Returns `text` with their marks after it."""
        return f"{text} {self.marks()}".strip()

    def notes(self, prefix: str = "") -> list[str]:
        """Explains each after its mark."""
        return [f"{MARKS[caveat.kind]} {prefix}{caveat.text}" for caveat in self]


def unnamed_changes(table: ResultsTable, shown: Collection[str] | None = None) -> list[str]:
    """Returns notes on the changes that the names of the `shown` rows, or of all, leave out.

    Those are a recipe that all rows share, and what a label stands for.
    """
    changes = {row.name: row.example.changes.words for row in table.rows if shown is None or row.name in shown}
    unnamed = {name: [word for word in words if not says(name, word)] for name, words in changes.items()}
    all_unnamed = dict.fromkeys(itertools.chain(*unnamed.values()))
    shared = [word for word in all_unnamed if all(word in words for words in changes.values())]
    rest = {name: [word for word in words if word not in shared] for name, words in unnamed.items()}
    return [f"{subject}: {', '.join(words)}." for subject, words in [("Every run", shared), *rest.items()] if words]


def search_budgets(table: ResultsTable) -> dict[str, str]:
    """Says in words how many settings each row chose from. A setting that diverged was tried too."""
    by_row = grouped((run for run in table.runs if run.state != "unfinished"), lambda run: run.row)
    return {row.name: _search_budget(row, by_row[row.name], table.selection is TRAINING_DOMAIN) for row in table.rows}


def _search_budget(row: ResultsRow, runs: list[Run], by_validation: bool) -> str:
    if all(run.num_combined for run in runs):
        return f"{_span([run.num_combined for run in runs], 'run')} combined"
    searches = grouped(runs, lambda run: (run.targets, run.repeat))
    tried = {key: len({run.candidate for run in rivals}) for key, rivals in searches.items()}
    first_repeat = min(repeat for _, repeat in tried)
    in_first = [count for (_, repeat), count in tried.items() if repeat == first_repeat]
    in_later = [count for (_, repeat), count in tried.items() if repeat != first_repeat]
    repeats_its_winner = all(len({run.candidate for run in row.runs(targets)}) == 1 for targets in row.picks)
    # Another rule than validation may choose a candidate that the search did not repeat.
    if min(in_first) > 1 and set(in_later) == {1} and (repeats_its_winner or not by_validation):
        return f"budget protocol, {_span(in_first, 'setting')} in trial {first_repeat.trial} and then its winner"
    return _span(list(tried.values()), "setting")


def _span(counts: list[int], noun: str) -> str:
    low, high = min(counts), max(counts)
    return counted(high, noun) if low == high else f"{low} to {high} {noun}s"


def _data(table: ResultsTable, runs: list[Run]) -> Iterator[Caveat]:
    for differences, alike in grouped(runs, lambda run: run.unpublished).items():
        if differences:
            words = f"This is not the published {table.benchmark}, so the figures don't compare with others'"
            yield Caveat("data", f"{words}: {differences}.", _rows(alike))


def _conditions(table: ResultsTable, runs: list[Run]) -> Iterator[Caveat]:
    rows_by_aspect: dict[str, dict[Any, list[str]]] = {}
    for run in runs:
        for aspect, value in run.conditions.items():
            rows = rows_by_aspect.setdefault(aspect, {}).setdefault(value, [])
            if run.row not in rows:
                rows.append(run.row)
    for aspect, by_value in rows_by_aspect.items():
        if len(by_value) > 1:
            usual = next((value for value, rows in by_value.items() if table.rows[0].name in rows), None)
            others = sorted({name for value, rows in by_value.items() if value != usual for name in rows})
            words = f"These rows don't compare: they differ in {aspect}: {_listed(by_value)}."
            yield Caveat("conditions", words, others)
    if rows := _rows(run for run in runs if run.stored.get("train.on_all")):
        words = f"{some(rows)} trained on the validation images too, so that figure neither estimates nor chooses."
        yield Caveat("conditions", words, rows)


def _budgets(table: ResultsTable) -> Iterator[Caveat]:
    budgets = search_budgets(table)
    if others := [name for name in budgets if budgets[name] != budgets[table.rows[0].name]]:
        yield Caveat("budget", f"The search budgets differ: {_listed(grouped(budgets, budgets.get))}.", others)


def _code(runs: list[Run]) -> Iterator[Caveat]:
    """The runs of one method should share its code, whatever their rows."""
    for relatives in grouped(runs, lambda run: (run.method_title, run.code_kind)).values():
        by_code = grouped(relatives, lambda run: run.code)
        if len(by_code) > 1:
            rows = _rows(relatives)
            versions = "; ".join(f"{code} in {counted(len(made), 'run')}" for code, made in by_code.items())
            yield Caveat("code", f"The method's code differs among the runs of {some(rows)}: {versions}.", rows)


def _targets(table: ResultsTable) -> Iterator[Caveat]:
    """A table should have every way to hold out as many domains as it does."""
    possible = math.comb(len(table.domains), table.num_targets)
    if len(table.columns) == possible or table.official_metric:
        return
    choices = itertools.combinations(range(len(table.domains)), table.num_targets)
    lacking = (table.heading(targets).removeprefix("from ") for targets in choices if targets not in table.columns)
    named = list(itertools.islice(lacking, _MOST_NAMED))  # many domains have too many subsets to list
    unnamed = possible - len(table.columns) - len(named)
    missing = ", ".join(named) + (f" and {unnamed:,} more" if unnamed else "")
    kind = "domains" if table.num_targets == 1 else "sources" if table.has_one_source else "sets of targets"
    share = f"{len(table.columns)} of the {possible:,} {kind}"
    yield Caveat("targets", f"The average on {table.dataset} covers {share}. It lacks {missing}.", [])


def _adapted(runs: list[Run]) -> Iterator[Caveat]:
    if rows := _rows(run for run in runs if run.adapter or run.predicts_in_batches):
        words = f"{some(rows)} saw the target's pictures, without their labels, and adapted to them at test time."
        yield Caveat("adapted", words, rows)


def _rows(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(run.row for run in runs))


def _listed(rows_by_value: Mapping[Any, list[str]]) -> str:
    return "; ".join(f"{'none' if value == '' else value} for {some(rows)}" for value, rows in rows_by_value.items())
