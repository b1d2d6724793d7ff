"""WILDS's benchmarks, on stand-ins. The reference is what WILDS's own code, at 4726775, made of those."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from con2em_jax import UserError, evaluate, load_config, train
from con2em_jax.data.sources.download.get import get
from con2em_jax.data.task import Task
from con2em_jax.evaluation.scores import score
from con2em_jax.evaluation.summary import format_summary
from con2em_jax.reports.document import Report
from con2em_jax.storage import records
from con2em_jax.sweeps.definition import load_sweep
from con2em_jax.sweeps.plan import plan
from con2em_jax.training.configure import validate
from tests import stand_ins, toys

REFERENCE = toys.reference("wilds")
SMALL = {**toys.TINY, "model.weights": "none", "data.image_size": 8, "data.colour_jitter": 0.0}
SMALL |= {"train.steps": 12, "train.eval_every": 2, "train.batch_size": 2, "train.learning_rate": 0.05}


@pytest.fixture(scope="module")
def wilds(tmp_path_factory):
    return stand_ins.write_wilds(tmp_path_factory.mktemp("wilds"))


def config(name, root, overrides=None):
    return validate(load_config(f"{name}:erm", {**SMALL, "data.root": str(root), **(overrides or {})}))


@pytest.fixture(scope="module")
def fmow(wilds, tmp_path_factory):
    train(config("fmow", wilds), workdir := tmp_path_factory.mktemp("fmow"))
    return workdir


@pytest.mark.parametrize("name", REFERENCE)
def test_the_splits_and_metrics_are_wilds_own(name, wilds):
    task = Task.find(config(name, wilds).data, trial=1)
    splits, dataset = task.splits, task.dataset
    assert task.num_sources == len(splits.train)
    assert config(name, wilds).train.select_by == splits.official_metric
    for expected, parts in zip(REFERENCE[name].values(), (splits.train, splits.validation, splits.test), strict=True):
        places = [(part.domain, row) for part in parts for row in part.rows]
        paths, groups = ([column[domain][row] for domain, row in places] for column in (dataset.paths, dataset.groups))
        labels, count = np.concatenate([part.labels for part in parts]), len(splits.classes)
        listed = "\n".join(sorted(f"{path} {label}" for path, label in zip(paths, labels, strict=True)))
        assert (len(paths), hashlib.sha256(listed.encode()).hexdigest()) == (expected["images"], expected["sha256"])

        guesses = [stand_ins.guess(path, label, count) for path, label in zip(paths, labels, strict=True)]
        ours = score(np.eye(count)[guesses], labels, count, groups=groups)
        for figure, value in expected.get("figures", {}).items():
            assert getattr(ours, figure) == pytest.approx(value, abs=1e-6)
    kinds = {finding.kind for finding in task.findings()}
    assert "counts" in kinds
    assert not kinds & {"group_leak", "group_split", "ungrouped", "split_sites", "unreadable"}


def test_cameras_are_pooled_whole_and_evenly(wilds):
    dataset = Task.find(config("iwildcam", wilds / "iwildcam_v2.0").data, trial=0).dataset
    assert sorted(map(len, dataset.groups[:4])) == [13, 13, 14, 15]
    assert sum(len(set(pool)) for pool in dataset.groups[:4]) == 10


def test_a_run_selects_by_the_official_metric_and_tests_on_the_whole_split(fmow):
    lines, summary = records.read(fmow), json.loads((fmow / "summary.json").read_text())
    worst, mean = ([line[f"env11_out_{key}"] for line in lines] for key in ("worst_group_acc", "acc"))
    assert summary["selected_step"] == lines[np.argmax(worst)]["step"] != lines[np.argmax(mean)]["step"]
    assert summary["test_images"] == {"ood_test": REFERENCE["fmow"]["test"]["images"]}

    found = evaluate(fmow, backbone=toys.TINY["model.backbone"])
    assert found.items() >= summary.items()
    regions = found["by_domain"]["ood_test"]["by_group"]
    assert list(regions) == ["africa", "americas", "asia"]
    least = min(region["correct"] / region["images"] for region in regions.values())
    assert f"worst-group accuracy: validation {max(worst):.1%}, test {least:.1%}" in format_summary(found)


def test_a_report_shows_the_official_metric(fmow):
    summary, report = json.loads((fmow / "summary.json").read_text()), Report.of(fmow)
    official, cell = summary["test_worst_group_accuracy"], summary["test_worst_cell_accuracy"]
    table, worst, _ = report.grids
    assert official != (accuracy := summary["test_accuracy"]["ood_test"])
    assert (table.header[1:3], table.rows[0][1]) == (["ood_test", "Avg"], f"{100 * official:.1f}")
    assert "official metric, worst-group accuracy" in report.as_text()
    assert worst.rows == [["ERM ¶", *(f"{100 * value:.1f}" for value in (accuracy, cell, official))]]


def test_a_sweep_holds_out_only_the_official_test_split(tmp_path):
    file = tmp_path / "sweep.py"
    file.write_text(
        "from con2em_jax import default_sweep\nget_config = lambda: default_sweep(datasets='fmow', draws=2)"
    )
    jobs = plan(load_sweep(str(file), {"targets": "ood_test"}, {}))
    assert {(job.settings["data.test_domains"], job.num_sources) for job in jobs} == {("ood_test", 11)}
    with pytest.raises(UserError, match="targets to ood_test"):
        plan(load_sweep(str(file), {"targets": "year_2002"}, {}))


@pytest.mark.parametrize("key", ["data.test_domains", "data.holdout", "data.group_pattern"])
def test_the_official_split_cannot_be_changed(key, wilds):
    with pytest.raises(UserError, match=f"official split. Leave {key}"):
        config("camelyon17", wilds, {key: "0.5"})


def test_the_validation_split_is_never_trained_on(wilds, tmp_path):
    with pytest.raises(UserError, match=r"official split.*train.on_all"):
        train(config("fmow", wilds, {"train.on_all": True}), tmp_path)


def test_a_missing_or_altered_folder_is_explained(wilds, tmp_path):
    for attempt in (lambda: get("fmow", tmp_path), lambda: Task.find(config("fmow", tmp_path).data, 0)):
        with pytest.raises(UserError, match=r"wilds.get_dataset.*fmow_v1.1"):
            attempt()
    table = shutil.copytree(wilds / "camelyon17_v1.0", tmp_path / "copy") / "metadata.csv"
    text = table.read_text()
    for content, cause in ((text.replace("center", "site"), "'center'"), (text[: text.index("\n80,")], "hospital_4")):
        table.write_text(content)
        with pytest.raises(UserError, match=f"{cause}.*as published"):
            Task.find(config("camelyon17", table.parent).data, 0)
