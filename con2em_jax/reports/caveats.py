"""What a reader must know before comparing a table's rows."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from con2em_jax.base.text import counted, some
from con2em_jax.reports.naming import says
from con2em_jax.reports.runs import Run
from con2em_jax.reports.selection import TRAINING_DOMAIN, Pick
from con2em_jax.reports.tables import Curve, Row, Table, grouped
from con2em_jax.storage.code import OF_TEXT

MARKS = {"data": "¶", "conditions": "!", "budget": "†", "code": "‡", "targets": "§"}
_MOST_NAMED = 5


class Caveat(NamedTuple):
    kind: str  # a key of `MARKS`
    text: str
    rows: list[str]  # those that it flags. It is empty if it is about every figure that sums up the targets

    @property
    def mark(self) -> str:
        return MARKS[self.kind]


def marks(caveats: Iterable[Caveat]) -> str:
    kinds = {caveat.kind for caveat in caveats}
    return "".join(mark for kind, mark in MARKS.items() if kind in kinds)


def marked(text: str, caveats: Iterable[Caveat]) -> str:
    return f"{text} {marks(caveats)}".strip()


def flagging(caveats: Iterable[Caveat], *rows: str) -> list[Caveat]:
    """Those that flag any of these rows."""
    return [caveat for caveat in caveats if not set(rows).isdisjoint(caveat.rows)]


def flagging_curve(table: Table, curve: Curve) -> list[Caveat]:
    """Those of the curve's rows, but for their search budgets: each point is one setting."""
    return [caveat for caveat in flagging(find_caveats(table), *curve.rows) if caveat.kind != "budget"]


def unnamed_changes(table: Table, shown: Collection[str] | None = None) -> list[str]:
    """Sentences on the changes that the names of the `shown` rows, or of all, leave out.

    Those are a recipe that all share, and what a label stands for.
    """
    changes = {row.name: row.example.changes.words for row in table.rows if shown is None or row.name in shown}
    unnamed = {name: [word for word in words if not says(name, word)] for name, words in changes.items()}
    in_every_row = (
        word for words in unnamed.values() for word in words if all(word in row for row in changes.values())
    )
    shared = list(dict.fromkeys(in_every_row))
    rest = {name: [word for word in words if word not in shared] for name, words in unnamed.items()}
    return [f"{subject}: {', '.join(words)}." for subject, words in [("Every run", shared), *rest.items()] if words]


def find_caveats(table: Table) -> list[Caveat]:
    done = _shown(table)
    conditions = [*_conditions(table, done), *_without_validation(done)]
    return [*_data(table, done), *conditions, *_budgets(table), *_code(done), *missing_targets(table)]


def of_the_benchmark(table: Table) -> list[Caveat]:
    """Those that keep its average from standing for the published benchmark."""
    return [*_data(table, _shown(table)), *missing_targets(table)]


def _shown(table: Table) -> list[Run]:
    rows = {row.name for row in table.rows}
    return [run for run in table.runs if run.state == "done" and run.row in rows]


def missing_targets(table: Table) -> Iterator[Caveat]:
    """For a table that lacks one of the ways to hold out as many domains as it does."""
    num_domains, num_targets = len(table.domains), table.num_targets
    possible = math.comb(num_domains, num_targets)
    if len(table.columns) == possible or table.official_metric:
        return
    choices = itertools.combinations(range(num_domains), num_targets)
    lacking = (table.heading(targets).removeprefix("from ") for targets in choices if targets not in table.columns)
    named = list(itertools.islice(lacking, _MOST_NAMED))  # many domains have too many subsets to list
    unnamed = possible - len(table.columns) - len(named)
    missing = ", ".join(named) + (f" and {unnamed:,} more" if unnamed else "")
    kind = "domains" if num_targets == 1 else "sources" if num_targets == num_domains - 1 else "sets of targets"
    share = f"{len(table.columns)} of the {possible:,} {kind}"
    yield Caveat("targets", f"The average on {table.dataset} covers {share}. It lacks {missing}.", [])


def _data(table: Table, runs: list[Run]) -> Iterator[Caveat]:
    for differences, own in grouped((run for run in runs if run.unpublished), lambda run: run.unpublished).items():
        words = (
            f"This is not the published {table.benchmark}, so the figures don't compare with others': {differences}."
        )
        yield Caveat("data", words, _rows(own))


def budgets(table: Table) -> dict[str, str]:
    """How many settings each row chose from, in words. A setting that diverged was tried too."""
    by_row = grouped((run for run in table.runs if run.state != "unfinished"), lambda run: run.row)
    return {row.name: _budget(row, by_row[row.name], table.selection is TRAINING_DOMAIN) for row in table.rows}


def _budget(row: Row, runs: list[Run], by_validation: bool) -> str:
    if all(run.combined for run in runs):
        return f"{_span([run.combined for run in runs], 'run')} combined"
    cells = grouped(runs, lambda run: (run.targets, run.repeat))
    tried = {key: len({run.candidate for run in own}) for key, own in cells.items()}
    first = min(repeat for _, repeat in tried)
    searched = [count for (_, repeat), count in tried.items() if repeat == first]
    later = [count for (_, repeat), count in tried.items() if repeat != first]
    searches_once = min(searched) > 1 and set(later) == {1}
    # Another rule may choose a candidate that the search did not repeat.
    if searches_once and (not by_validation or all(map(_repeats_one, row.picks.values()))):
        return f"budget protocol, {_span(searched)} in trial {first.trial} and then its winner"
    return _span(list(tried.values()))


def _repeats_one(picks: Mapping[Any, Pick]) -> bool:
    return len({pick.run.candidate for pick in picks.values()}) == 1


def _span(counts: list[int], noun: str = "setting") -> str:
    low, high = min(counts), max(counts)
    return counted(high, noun) if low == high else f"{low} to {high} {noun}s"


def _budgets(table: Table) -> Iterator[Caveat]:
    by_row = budgets(table)
    by_budget = grouped(by_row, by_row.__getitem__)
    if len(by_budget) > 1:
        others = [name for name in by_row if by_row[name] != by_row[table.rows[0].name]]
        yield Caveat("budget", f"The search budgets differ: {_listed(by_budget)}.", others)


def _conditions(table: Table, runs: list[Run]) -> Iterator[Caveat]:
    for aspect in dict.fromkeys(aspect for run in runs for aspect in run.conditions):
        rows = _rows_by_value([run for run in runs if aspect in run.conditions], aspect)
        if len(rows) > 1:
            usual = next((value for value in rows if table.rows[0].name in rows[value]), None)
            others = sorted({name for value, names in rows.items() if value != usual for name in names})
            yield Caveat("conditions", f"These rows don't compare: they differ in {aspect}: {_listed(rows)}.", others)


def _without_validation(runs: list[Run]) -> Iterator[Caveat]:
    if rows := _rows(run for run in runs if run.stored.get("train.on_all")):
        words = f"{some(rows)} trained on the validation images too, so that figure neither estimates nor chooses."
        yield Caveat("conditions", words, rows)


def _rows_by_value(runs: list[Run], aspect: str) -> dict[Any, list[str]]:
    return {value: _rows(own) for value, own in grouped(runs, lambda run: run.conditions[aspect]).items()}


def _code(runs: list[Run]) -> Iterator[Caveat]:
    """The runs of one method should share its code, whatever their rows."""
    ours = (run for run in runs if run.is_ours)
    for relatives in grouped(ours, lambda run: (run.title, str(run.code).startswith(OF_TEXT))).values():
        by_code = grouped(relatives, lambda run: str(run.code).removeprefix(OF_TEXT)[:8])
        if len(by_code) > 1:
            rows = _rows(relatives)
            versions = "; ".join(f"{code} in {counted(len(made), 'run')}" for code, made in by_code.items())
            yield Caveat("code", f"The method's code differs among the runs of {some(rows)}: {versions}.", rows)


def _rows(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(run.row for run in runs))


def _listed(rows_by_value: Mapping[Any, list[str]]) -> str:
    return "; ".join(f"{'none' if value == '' else value} for {some(rows)}" for value, rows in rows_by_value.items())
