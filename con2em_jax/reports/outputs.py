"""A report for programs: JSON, CSV, the winners' configs, and records for DomainBed. Accuracies run from 0 to 1."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from con2em_jax.base.grouping import grouped
from con2em_jax.base.text import slug, spreadsheet_safe
from con2em_jax.data.sources.catalog import BENCHMARKS, official_metric
from con2em_jax.reports.caveats import MARKS, Caveats, search_budgets
from con2em_jax.reports.runs import Run
from con2em_jax.reports.selection import TRAINING_DOMAIN, Pick, Targets
from con2em_jax.reports.tables import ResultsRow, ResultsTable, find_curves
from con2em_jax.storage.formats import Format

INDEX, FORMAT = "report.json", Format("con2em-report")
DOMAINBED, DOMAINBED_RECORDS = "domainbed", "domainbed/results.jsonl"  # its scripts look one folder down
_CONFIG = '''"""A winner of a sweep. Run it with `con2em train --config=` and this file."""

from ml_collections import ConfigDict

SETTINGS = {{
{}}}


def get_config():
    config = ConfigDict({{"data": {{}}, "model": {{}}, "train": {{}}, "method": {{}}}})
    config.update_from_flattened_dict(SETTINGS)
    return config
'''


def as_json(tables: Sequence[ResultsTable], left_out: Mapping[str, list[str]]) -> dict[str, Any]:
    """Returns the content of `report.json`."""
    return FORMAT.stamp({"tables": list(map(_table, tables)), "left_out": left_out})


def as_csv(tables: Sequence[ResultsTable]) -> str:
    """Returns CSV with a line for each entry and each average."""
    lines = []
    for table in tables:
        caveats = Caveats.of(table)
        average = "Avg" if table.num_targets == 1 else f"Avg of {table.num_targets} targets at once"
        for row in table.rows:
            row_flags, changes = caveats.on_rows(row.name), ", ".join(row.example.changes.words)
            entries = [(table.heading(targets), [targets], row_flags) for targets in sorted(row.picks)]
            entries.append((average, table.columns, Caveats(row_flags + caveats.of_kind("targets"))))
            for target, columns, flags in entries:
                if estimate := _estimate(table, row, columns):
                    place = [table.dataset, table.selection.key, row.name, target]
                    explained = " ".join(caveat.text for caveat in flags)
                    lines.append([*place, *_numbers(estimate), changes, flags.marks(), explained])
    numbers = ["mean", "error", "n", "difference", "low", "high"]
    return _csv(["dataset", "selection", "method", "target", *numbers, "changes", "marks", "caveats"], lines)


def diagnostics(tables: Sequence[ResultsTable]) -> str:
    """Returns CSV of what each method logged in its last record, as a mean over the runs that validation chose."""
    lines = []
    for table in (table for table in tables if table.selection is TRAINING_DOMAIN):
        caveats = Caveats.of(table)
        for row in table.rows:
            runs, marks = row.runs(*table.columns), caveats.on_rows(row.name).marks()
            for key in sorted({key for run in runs for key in run.diagnostics}):
                values = [run.diagnostics[key] for run in runs if key in run.diagnostics]
                mean = float(np.mean(values))
                lines.append([table.dataset, table.num_targets, row.name, key, mean, len(values), marks])
    return _csv(["dataset", "targets", "method", "logged", "mean", "runs", "marks"], lines)


def winners(tables: Sequence[ResultsTable]) -> Iterator[tuple[str, str]]:
    """Yields a file's path and content for each chosen run: a config of ours, or DomainBed's arguments as JSON."""
    for table in tables:
        for run in (run for row in table.rows for run in row.runs(*row.picks)):
            if (path := _winner_path(table, run)) and run.method:
                yield path, _CONFIG.format("".join(f"    {key!a}: {value!a},\n" for key, value in run.stored.items()))
            elif path:
                yield path, json.dumps(run.stored, indent=2, sort_keys=True) + "\n"


def _winner_path(table: ResultsTable, run: Run) -> str | None:
    if run.num_combined or run.adapter:  # no config alone gives their figures
        return None
    trial, seed = run.repeat
    stem = f"trial{trial}" if seed == trial else f"trial{trial}-seed{seed}"
    folders = [run.dataset, table.selection.key, run.row, "+".join(run.domains[index] for index in run.targets)]
    return "/".join(["winners", *map(slug, folders), stem + (".py" if run.method else ".json")])


def _numbers(estimate: Mapping[str, Any]) -> list[float | None]:
    difference = estimate["difference"] or {}
    low, high = difference.get("interval") or (None, None)
    numbers = [estimate["mean"], estimate["error"], estimate["n"], difference.get("mean"), low, high]
    return [None if number is None else round(number, 6) for number in numbers]


def _csv(header: list[str], lines: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    writer.writerows([spreadsheet_safe(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    return "\ufeff" + text.getvalue()  # without the mark, Excel misreads accents


def _table(table: ResultsTable) -> dict[str, Any]:
    budgets, caveats = search_budgets(table), Caveats.of(table)
    return {
        "dataset": table.dataset,
        "domains": table.domains,
        "selection": table.selection.key,
        "metric": table.official_metric or "accuracy",
        "num_targets": table.num_targets,
        "baseline": table.baseline and table.baseline.name,
        "rows": [
            {"method": row.name, **_remarks(row, caveats), "search": budgets[row.name], **_row(table, row)}
            for row in table.rows
        ],
        "caveats": [caveat._asdict() | {"mark": MARKS[caveat.kind]} for caveat in caveats],
        "curves": [
            {"method": curve.name, "setting": curve.setting, "value": value}
            | _remarks(point, caveats.on_curve(curve))
            | _estimate(table, point, table.columns)
            for curve in find_curves(table)
            for value, point in curve.points.items()
        ],
    }


def _remarks(row: ResultsRow, caveats: Caveats) -> dict[str, Any]:
    """Returns the changes and marks of a row or of a curve's point, where it has any."""
    remarks = {"changes": row.example.changes.words, "marks": caveats.on_rows(row.example.row).marks()}
    return {key: remark for key, remark in remarks.items() if remark}


def _row(table: ResultsTable, row: ResultsRow) -> dict[str, Any]:
    def chosen(pick: Pick) -> dict[str, Any]:
        run = pick.run
        return {
            **run.repeat._asdict(),
            "run": run.name,
            "step": pick.step,
            "selection_score": pick.score,
            "accuracy": {run.domains[index]: float(run.in_accuracy[pick.evaluation, index]) for index in run.targets},
            "config": _winner_path(table, run),
        }

    entries = {
        table.heading(targets): _estimate(table, row, [targets]) | {"runs": list(map(chosen, picks.values()))}
        for targets, picks in sorted(row.picks.items())
    }
    worst = {figure: mean._asdict() for figure, mean in row.worst(table.columns).items()}
    calibration = {figure: mean._asdict() for figure, mean in row.calibration(table.columns).items()}
    return {"cells": entries, "average": _estimate(table, row, table.columns) or None, "worst": worst, **calibration}


def _estimate(table: ResultsTable, row: ResultsRow, columns: Sequence[Targets]) -> dict[str, Any]:
    """Returns the mean over the columns and its difference from the baseline, or nothing if an entry is empty."""
    mean, difference = row.average(columns), row.difference(table.baseline, columns)
    return mean._asdict() | {"difference": difference._asdict() if difference else None} if mean else {}


def fit_for_domainbed(run: Run) -> bool:
    """Tells whether DomainBed has the run's data set, split as the run split it. Its scripts fail on others alone."""
    if run.method:
        return run.benchmark in (known.title for known in BENCHMARKS.values() if not known.official_metric)
    return not official_metric(run.benchmark)


def for_domainbed(runs: Iterable[Run]) -> str:
    """Returns the records of the finished runs that are `fit_for_domainbed`."""
    done = [run for run in runs if run.state == "done" and fit_for_domainbed(run)]
    # DomainBed tells repeats and candidates apart by one number each. In a usual search these are the trial and draw.
    repeats, lines = sorted({run.repeat for run in done}), list[str]()
    for (_, _, repeat), rivals in grouped(done, lambda run: (run.dataset, run.row, run.repeat)).items():
        candidates = list(dict.fromkeys(run.candidate for run in sorted(rivals, key=lambda run: run.draw)))
        for run in rivals:
            lines += _domainbed_lines(run, repeats.index(repeat), candidates.index(run.candidate))
    return "".join(lines)


def _domainbed_lines(run: Run, trial_seed: int, hparams_seed: int) -> Iterator[str]:
    args = {
        "dataset": run.benchmark,
        "algorithm": run.row + run.dataset.removeprefix(run.benchmark),  # which names a study that was set apart
        "test_envs": run.targets,
        "trial_seed": trial_seed,
        "hparams_seed": hparams_seed,
        "output_dir": run.name,
    }
    for evaluation, step in enumerate(run.steps.tolist()):
        accuracies = {
            f"env{domain}_{part}_acc": accuracy
            for part, table in (("in", run.in_accuracy), ("out", run.out_accuracy))
            for domain, accuracy in enumerate(table[evaluation].tolist())
            if not np.isnan(accuracy)
        }
        yield json.dumps({"step": step, **accuracies, "args": args, "hparams": run.settings}) + "\n"
