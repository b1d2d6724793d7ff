"""Sweeps, fits and exports that earlier releases stored keep opening."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from con2em_jax import UserError, evaluate, restore
from con2em_jax.reports.report import Report
from con2em_jax.storage import details
from con2em_jax.sweeps.definition import load_sweep
from con2em_jax.sweeps.plan import plan
from con2em_jax.sweeps.sweep import Sweep


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").glob("examples_*")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_a_stored_sweep_is_finished_and_reports_as_it_did(expected):
    sweep = Sweep(plan(load_sweep("sweep.py", {}, {})), Path("sweep"))
    assert list(sweep.states.values()) == ["done", "done"]
    assert Report.of(Path("sweep")).grids[0].rows == expected["rows"]
    assert all(details.read(Path("sweep", job.name), kind) for job in sweep.jobs for kind in details.NAMES)


def test_a_stored_fit_and_its_export_predict_as_they_did(expected):
    paths = sorted(Path("photos").glob("south/*/*"))
    for model in (restore("export"), restore("fit", backbone="tiny.py")):
        np.testing.assert_allclose(model.probabilities(paths), expected["probabilities"], atol=1e-5)
    summary = json.loads(Path("fit/summary.json").read_text())
    assert (
        summary["held_out_accuracy"] and evaluate("fit", root="photos", backbone="tiny.py").items() >= summary.items()
    )


def test_a_later_format_is_refused_by_its_number(expected):
    for path in (Path("export/export.json"), Path("sweep/sweep.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        restore("export")
    with pytest.raises(UserError, match="format version 99"):
        Report.of(Path("sweep"))
