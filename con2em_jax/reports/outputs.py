"""A report for programs and spreadsheets: JSON, CSV, and the winners' configs. Accuracies run from 0 to 1."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from con2em_jax.base.text import slug, spreadsheet_safe
from con2em_jax.reports.caveats import Caveat, budgets, find_caveats, flagging, flagging_curve, marks
from con2em_jax.reports.selection import TRAINING_DOMAIN, Pick, Targets
from con2em_jax.reports.tables import Row, Table, find_curves
from con2em_jax.storage.formats import Format

INDEX, FORMAT = "report.json", Format("con2em-report")
_CONFIG = '''"""A winner of a sweep. Run it with `con2em train --config=` and this file."""

from ml_collections import ConfigDict

SETTINGS = {{
{}}}


def get_config():
    config = ConfigDict({{"data": {{}}, "model": {{}}, "train": {{}}, "method": {{}}}})
    config.update_from_flattened_dict(SETTINGS)
    return config
'''


def as_json(tables: Sequence[Table], left_out: Mapping[str, list[str]]) -> dict[str, Any]:
    return FORMAT.stamp({"tables": list(map(_table, tables)), "left_out": left_out})


def as_csv(tables: Sequence[Table]) -> str:
    """A line for each cell and each average."""
    lines = []
    for table in tables:
        caveats = find_caveats(table)
        average = "Avg" if table.num_targets == 1 else f"Avg of {table.num_targets} targets at once"
        of_averages = [caveat for caveat in caveats if not caveat.rows]
        for row in table.rows:
            flags, changes = flagging(caveats, row.name), ", ".join(row.example.changes.words)
            cells = [(table.heading(targets), [targets], flags) for targets in sorted(row.picks)]
            for target, columns, flagged in [*cells, (average, table.columns, flags + of_averages)]:
                if estimate := _estimate(table, row, columns):
                    place = [table.dataset, table.selection.key, row.name, target]
                    explained = " ".join(caveat.text for caveat in flagged)
                    lines.append([*place, *_numbers(estimate), changes, marks(flagged), explained])
    numbers = ["mean", "error", "n", "difference", "low", "high"]
    return _csv(["dataset", "selection", "method", "target", *numbers, "changes", "marks", "caveats"], lines)


def diagnostics(tables: Sequence[Table]) -> str:
    """CSV of what each method logged in the last record, as a mean over the runs that validation chose."""
    lines = []
    for table in tables:
        if table.selection is not TRAINING_DOMAIN:
            continue
        caveats = find_caveats(table)
        for row in table.rows:
            place, flags = [table.dataset, table.num_targets, row.name], marks(flagging(caveats, row.name))
            logged = [run.diagnostics for targets in table.columns for run in row.runs(targets)]
            for key in sorted({key for own in logged for key in own}):
                values = [own[key] for own in logged if key in own]
                lines.append([*place, key, float(np.mean(values)), len(values), flags])
    return _csv(["dataset", "targets", "method", "logged", "mean", "runs", "marks"], lines)


def _numbers(cell: Mapping[str, Any]) -> list[float | None]:
    difference = cell["difference"] or {}
    low, high = difference.get("interval") or (None, None)
    numbers = [cell["mean"], cell["error"], cell["n"], difference.get("mean"), low, high]
    return [None if number is None else round(number, 6) for number in numbers]


def _csv(header: list[str], lines: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    writer.writerows([spreadsheet_safe(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    return "\ufeff" + text.getvalue()  # without the mark, Excel misreads accents


def winners(tables: Sequence[Table]) -> Iterator[tuple[str, str]]:
    """A file's path and content for each chosen run: a config of ours, or DomainBed's arguments as JSON.

    No one config trains a combination of runs.
    """
    for table in tables:
        for row in table.rows:
            for pick in (pick for cell in row.picks.values() for pick in cell.values() if not pick.run.combined):
                if pick.run.is_ours:
                    lines = "".join(f"    {key!a}: {value!a},\n" for key, value in pick.run.stored.items())
                    yield _winner_path(table, pick), _CONFIG.format(lines)
                else:
                    yield _winner_path(table, pick), json.dumps(pick.run.stored, indent=2, sort_keys=True) + "\n"


def _winner_path(table: Table, pick: Pick) -> str:
    run, (trial, seed) = pick.run, pick.run.repeat
    stem = f"trial{trial}" if seed == trial else f"trial{trial}-seed{seed}"
    name = stem + (".py" if run.is_ours else ".json")
    folders = [run.dataset, table.selection.key, run.row, "+".join(run.domains[index] for index in run.targets)]
    return "/".join(["winners", *map(slug, folders), name])


def _table(table: Table) -> dict[str, Any]:
    tried, caveats = budgets(table), find_caveats(table)
    return {
        "dataset": table.dataset,
        "domains": table.domains,
        "selection": table.selection.key,
        "metric": table.official_metric or "accuracy",
        "num_targets": table.num_targets,
        "baseline": table.baseline and table.baseline.name,
        "rows": [
            {"method": row.name, **_remarks(row, caveats), "search": tried[row.name], **_row(table, row)}
            for row in table.rows
        ],
        "caveats": [caveat._asdict() | {"mark": caveat.mark} for caveat in caveats],
        "curves": [
            {"method": curve.row, "setting": curve.key, "value": value}
            | _remarks(point, flagging_curve(table, curve))
            | _estimate(table, point, table.columns)
            for curve in find_curves(table)
            for value, point in curve.points.items()
        ],
    }


def _remarks(row: Row, caveats: Sequence[Caveat]) -> dict[str, Any]:
    """The changes and marks of a row or of a curve's point, where it has any."""
    remarks = {"changes": row.example.changes.words, "marks": marks(flagging(caveats, row.example.row))}
    return {key: remark for key, remark in remarks.items() if remark}


def _row(table: Table, row: Row) -> dict[str, Any]:
    def chosen(pick: Pick) -> dict[str, Any]:
        run = pick.run
        return {
            **run.repeat._asdict(),
            "run": run.name,
            "step": pick.step,
            "selection_score": pick.score,
            "accuracy": {run.domains[index]: float(run.inside[pick.place, index]) for index in run.targets},
            "config": None if run.combined else _winner_path(table, pick),
        }

    cells = {
        table.heading(targets): _estimate(table, row, [targets]) | {"runs": list(map(chosen, picks.values()))}
        for targets, picks in sorted(row.picks.items())
    }
    worst = {name: mean._asdict() for name, mean in row.worst(table.columns).items()}
    return {"cells": cells, "average": _estimate(table, row, table.columns) or None, "worst": worst}


def _estimate(table: Table, row: Row, columns: Sequence[Targets]) -> dict[str, Any]:
    mean, difference = row.average(columns), row.difference(table.baseline, columns)
    if mean is None:
        return {}
    return mean._asdict() | {"difference": difference._asdict() if difference else None}
