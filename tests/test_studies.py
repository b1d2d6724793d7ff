"""Studies: a sweep's records in three files, and ours in results/."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pytest

from benchmarks import study
from con2em_jax import UserError
from con2em_jax.reports import outputs
from con2em_jax.reports.document import Report
from con2em_jax.storage import details, plans
from con2em_jax.storage.details import Confusion, Sample
from tests.written_runs import rows, write_run

RESULTS = Path(__file__).parents[1] / "results"


def test_a_study_of_domainbeds_sweep_reports_as_the_sweep_does(vlcs, tmp_path_factory):
    study.update(vlcs, kept := tmp_path_factory.mktemp("study"))
    assert Report.of(kept).as_json() == Report.of(vlcs).as_json()


def test_a_study_reports_as_its_runs_do_and_holds_no_path(tmp_path):
    sweep, kept, rng = tmp_path / "sweep", tmp_path / "kept", np.random.default_rng(0)
    paths = {"data__root": "/home/me/photos", "method__name": "/home/me/mine.py"}
    for row, target, draw in itertools.product(["ERM", 'New 猫, "λ"'], range(2), range(3)):
        scores = {"val": rng.random(3), "test": rng.random(3), "method__lam": [1, 1.0, True][draw]}
        path = write_run(sweep, row=row, targets=(target,), draw=draw, train__learning_rate=1, **scores, **paths)
        details.write(path, Confusion(np.arange(3), np.array(["a", "b"]), rng.integers(9, size=(3, 2, 2))))
        details.write(path, Sample(np.arange(6) % 3, np.arange(6) % 2, rng.normal(size=(6, 4))))
    write_run(sweep, trial=1, marker="diverged")
    write_run(sweep, trial=2, marker="job.log").rename(sweep / "=1+1,猫")
    plans.write(sweep, ["run000", "never"])
    study.update(sweep, kept)

    ours, theirs = Report.of(kept), Report.of(sweep)
    assert ours.as_json() == theirs.as_json()
    assert outputs.diagnostics(ours.tables) == outputs.diagnostics(theirs.tables)
    for kind in (Confusion, Sample):
        drawn = [report.tables[0].rows[1].runs((1,))[0].location.detail(kind) for report in (ours, theirs)]
        assert all(np.array_equal(*pair) for pair in zip(*drawn, strict=True))
    assert sum(bool(run.location.detail(Sample)) for run in ours.tables[0].runs) == 2
    assert "/home" not in (kept / "study.json").read_text()
    assert '"\'=1+1,猫"' in (kept / "records.csv").read_text(encoding="utf-8")

    before = {path: path.read_bytes() for path in kept.iterdir()}
    study.update(sweep, kept)
    assert {path: path.read_bytes() for path in kept.iterdir()} == before


def test_a_study_grows_by_parts_and_loses_no_finished_run(tmp_path):
    first, second, kept = (tmp_path / name for name in ("first", "second", "kept"))
    write_run(first, test=(0.2,))
    plans.write(first, ["run000", "run001"])
    assert study.update(first, kept).missing == ["run001"]
    write_run(second, test=(0.9,), marker="job.log")
    write_run(second, trial=1, test=(0.4,))
    assert study.update(second, kept).missing == []
    assert rows(kept)["ERM"][0] == "30.0 ± 7.1"


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("records.csv", "run000,2", "other,2", "damaged.*has 1 of the 2 lines of run000.*Restore"),
        ("records.csv", "0.25", "", "damaged.*Restore"),
        ("study.json", '"format_version": 2', '"format_version": 99', "format version 99"),
    ],
)
def test_a_damaged_or_later_study_is_refused(tmp_path, name, old, new, words):
    write_run(tmp_path / "sweep", val=(0.5, 0.6), test=(0.5, 0.25))
    study.update(tmp_path / "sweep", kept := tmp_path / "kept")
    (kept / name).write_text((kept / name).read_text().replace(old, new))
    with pytest.raises(UserError, match=words):
        Report.of(kept)


def test_our_studies_give_the_published_figures_and_frozen_runs_stay_apart():
    report = Report.of(RESULTS)
    tables = {table.dataset: table for table in report.tables if table.selection.key == "training_domain"}
    means = {(name, row.name): str(row.average(table.columns)) for name, table in tables.items() for row in table.rows}
    published = {
        ("PACS (pacs_cpu, pacs_recipe, pacs_strong)", "ERM"): "72.1 ± 0.6",
        ("PACS (pacs_cpu, pacs_recipe, pacs_strong)", "Con2EM"): "71.4 ± 0.5",
        ("PACS (pacs_cpu, pacs_recipe, pacs_strong)", "Con2EM tied, averaged"): "73.6 ± 0.4",
        ("PACS (pacs_cpu, pacs_recipe, pacs_strong)", "ERM SWAD"): "73.6",
        ("PACS (pacs_last_stage)", "Con2EM_Plus (averaged)"): "66.0 ± 0.5",
        ("PACS (pacs_short)", "ERM"): "78.7",
        ("PACS (pacs_short)", "Con2EM"): "78.0",
        ("PACS (pacs_short)", "ERM averaged"): "83.0",
        ("PACS (pacs_frozen)", "ERM (averaged, frozen encoder)"): "90.4 ± 0.6",
        ("RotatedDigits", "Con2EM λ searched"): "91.6 ± 0.2",
        ("ColoredMNIST", "Con2EM"): "49.5",
    }
    assert published.items() <= means.items()
    logged = csv.DictReader(outputs.diagnostics([tables["PACS (pacs_cpu, pacs_recipe, pacs_strong)"]]).splitlines())
    line = next(own for own in logged if (own["method"], own["logged"]) == ("Con2EM", "distribution_accuracy"))
    assert (round(100 * float(line["mean"]), 1), line["runs"]) == (13.1, "12")
