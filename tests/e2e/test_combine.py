"""DiWA and ensembles over a toy sweep, and the probed head that its runs share."""

import csv
import io
import json
import shutil
import tarfile
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from con2em_jax import UserError, evaluate, export, restore, train
from con2em_jax.cli import combine as command
from con2em_jax.cli import flags
from con2em_jax.cli.models import predict
from con2em_jax.combining import making
from con2em_jax.combining.combine import combine
from con2em_jax.config.defaults import unflatten
from con2em_jax.data.settings import cache_folder
from con2em_jax.data.task import Task
from con2em_jax.features.datasets import features_at
from con2em_jax.features.extraction import Extractor
from con2em_jax.inference.predictor import encoder_variables
from con2em_jax.reports.document import Report
from con2em_jax.storage import combinations, details, plans
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.workdir import Workdir
from con2em_jax.sweeps.definition import load_sweep
from con2em_jax.sweeps.plan import plan
from con2em_jax.training.first_head import first_head
from con2em_jax.training.inputs import Inputs
from tests import random_weights, toys
from tests.contract.test_families import MODELS

GROUP = "folder/con2em/south/trial0"
JOBS = [f"{GROUP}-draw00", f"{GROUP}-draw00-seed1000", f"{GROUP}-draw00-seed2000"]
ALL = list(making.WAYS)


def write_swept(home, photos):
    """Three seeds of Con2EM on a toy ViT, trained in this process."""
    weights = random_weights.write_model(home / "weights", MODELS["vit"])
    settings = {"model.backbone": "auto", "model.weights": str(weights), "data.image_size": MODELS["vit"]["size"]}
    settings |= {"model.head": "probe", "train.steps": 3, "train.learning_rate": 1e-2, "train.microbatch": 0}
    block = {"methods": "con2em", "trials": 1, "seeds": 3, "settings": settings}
    for job in plan(load_sweep(str(toys.write_sweep(home / "toy.py", photos, block)), {}, {})):
        train(unflatten(job.settings), home / "sweep" / job.name)
        Workdir(home / "sweep" / job.name).cut_down("model")
    plans.write(home / "sweep", JOBS)
    return home / "sweep"


@pytest.fixture(scope="module")
def swept(photos, tmp_path_factory):
    folder = write_swept(tmp_path_factory.mktemp("combine"), photos)
    command.combine(*flags.parse(["combine", str(folder)]))
    return folder


@pytest.fixture
def sweep(swept, tmp_path):
    return shutil.copytree(swept, tmp_path / "sweep")


@pytest.fixture
def bare(sweep):
    shutil.rmtree(sweep / "combined")
    return sweep


def made(folder, way):
    return folder / f"combined/{GROUP}-{way}"


def used(folder, way):
    return [run["run"] for run in json.loads((made(folder, way) / "members.json").read_text())["runs"] if run["used"]]


def logits(workdir, paths):
    model = restore(workdir)
    return model.logits(list(map(model.load, paths)))


def test_the_probe_is_logistic_regression_on_the_sources_in_parts_whatever_the_seed(swept):
    first, other = (Identity.read(swept / job).config for job in JOBS[:2])
    splits, inputs = Task.find(first.data, 0).splits, Inputs(first)
    head = first_head(first, splits, inputs.pretrained)
    toys.assert_identical(head, first_head(other, splits, inputs.pretrained))

    extractor = Extractor(restore(swept / JOBS[0]).network.encoder, inputs.pretrained, cache_folder())
    features = features_at(extractor, splits.dataset, [(p.domain, row) for p in splits.train for row in p.rows])
    scaled = (features - features.mean(axis=0)) / np.sqrt(features.var(axis=0).sum())
    scaled = np.pad(scaled, [(0, 0), (0, 1)], constant_values=0.4)
    labels = np.concatenate([part.labels for part in splits.train])
    theirs = LogisticRegression(C=2, fit_intercept=False, tol=1e-8).fit(scaled, labels).decision_function(scaled)
    np.testing.assert_allclose(features @ head["kernel"] + head["bias"], theirs, atol=2e-3)

    for job in JOBS:  # three steps of Adam move no weight further
        toys.assert_close(restore(swept / job).network.variables["params"]["head"], head, 0.031)


def test_diwa_is_the_mean_of_its_runs_weights(swept):
    members = [restore(swept / job).network.variables for job in JOBS]
    for way in ("diwa", "restricted"):
        params = [members[JOBS.index(job)]["params"] for job in used(swept, way)]
        mean = jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *params)
        del mean["con2em"]
        toys.assert_close(restore(made(swept, way)).network.variables["params"], mean, 1e-6)
    assert used(swept, "diwa") == JOBS
    with pytest.raises(AssertionError):
        toys.assert_close(*map(encoder_variables, members[:2]), 1e-3)


def test_restricted_diwa_goes_by_falling_validation_and_admits_a_tie():
    def member(weight, validation):
        return SimpleNamespace(validation=validation, variables=lambda: {"w": np.float32(weight)})

    members = [member(-1, 0.6), member(40, 0.8), member(2, 0.9), member(0, 0.7), member(-3, 0.5)]
    # From 2: 21 is worse, then 1 and 1/3 are better, and −1/2 ties with that once rounded.
    mean, admitted = making.restricted(members, lambda variables: -round(abs(float(variables["w"]))))
    assert admitted == [members[index] for index in (2, 3, 0, 4)] and mean == {"w": -0.5}


def test_restricted_diwa_sees_no_target_until_it_has_chosen(bare, monkeypatch):
    asked, original = [], making.score_parts

    def watching(model, splits, parts, workers):
        asked.append({(splits.dataset.domains[part.domain], part.name) for part in parts})
        return original(model, splits, parts, workers)

    monkeypatch.setattr(making, "score_parts", watching)
    combine(bare, ["restricted"], {})
    assert asked[:-1] == [{("east", "out"), ("north", "out")}] * len(JOBS) and ("south", "in") in asked[-1]


def test_an_ensemble_and_its_exports_give_the_mean_of_its_runs_logits(swept, photos, tmp_path, capsys):
    paths = sorted(photos.glob("south/*/*0.png"))
    mean = np.mean([logits(swept / job, paths) for job in JOBS], axis=0)
    folder = export(made(swept, "ensemble"), tmp_path / "export", onnx=True)  # which checks the file in onnxruntime
    for workdir in (made(swept, "ensemble"), folder):
        np.testing.assert_allclose(logits(workdir, paths), mean, atol=1e-4)
    assert np.abs(logits(made(swept, "diwa"), paths) - mean).max() > 1e-3
    assert not (folder / "model.safetensors").exists() and (folder / "model.onnx").exists()

    predict(*flags.parse(["predict", f"--workdir={made(swept, 'ensemble')}", *map(str, paths)]))
    answers = [row["label"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert answers == [list(toys.COLOURS)[index] for index in mean.argmax(axis=1)]


def test_a_report_has_a_row_for_each_way_with_the_figure_that_eval_gives(swept, sweep):
    export(made(sweep, "diwa"))  # which is no run
    report = json.loads(Report.of(sweep).as_json())
    rows = {row["method"]: row for row in report["tables"][0]["rows"]}
    assert rows.pop("Con2EM (probed head)")["cells"]["south"]["n"] == 3 and not report["left_out"]
    for way, (label, *_) in making.WAYS.items():
        row = rows.pop(f"Con2EM {label} (probed head)")
        assert row["search"] == "3 runs combined" and row["cells"]["south"]["runs"][0]["config"] is None
        scored = evaluate(made(swept, way))
        assert row["cells"]["south"]["mean"] == scored["test_accuracy"]["south"]
        assert scored.items() >= json.loads((made(swept, way) / "summary.json").read_text()).items()
        counts = details.read(made(swept, way), details.Confusion).counts[-1]
        assert counts.trace() / counts.sum() == scored["test_accuracy"]["south"]
        assert not (made(swept, way) / "checkpoints").exists()
    assert not rows


def test_again_it_does_only_what_is_missing_even_once_the_runs_are_cut_down(sweep):
    shutil.rmtree(made(sweep, "diwa"))
    before = toys.contents(made(sweep, "ensemble"))
    assert list(combine(sweep, ALL, {})["combinations"].values()) == ["made", "found", "found"]
    Workdir(sweep / JOBS[0]).cut_down("records")
    assert set(combine(sweep, ALL, {})["combinations"].values()) == {"found"}
    assert toys.contents(made(sweep, "ensemble")) == before


def test_a_later_run_joins_unless_that_would_lose_an_earlier_one(bare, tmp_path):
    (bare / JOBS[2]).rename(tmp_path / "late")
    assert combine(bare, ["diwa", "restricted"], {})["left_out"] == {"unfinished": JOBS[2:]}
    (made(bare, "diwa") / "notes.txt").write_text("mine")
    (tmp_path / "late").rename(bare / JOBS[2])
    assert combine(bare, ["diwa"], {}) == {"combinations": {f"combined/{GROUP}-diwa": "made"}, "left_out": {}}
    assert used(bare, "diwa") == JOBS and (made(bare, "diwa") / "notes.txt").read_text() == "mine"

    Workdir(bare / JOBS[0]).cut_down("records")
    before = toys.contents(made(bare, "restricted"))
    assert list(combine(bare, ["restricted"], {})["combinations"].values()) == ["outdated"]
    assert toys.contents(made(bare, "restricted")) == before


SPOILERS = {
    "diverged": lambda run: Workdir(run).mark_diverged("It blew up."),
    "dropped": lambda run: Workdir(run).cut_down("records"),
    "damaged": lambda run: next(run.glob("checkpoints/*/predictor/_METADATA")).write_text(""),
    "kind": lambda run: toys.amend_identity(run, lambda content: content["classes"].reverse()),
    "start": lambda run: toys.amend_identity(run, lambda content: content["config"]["model"].update(head="random")),
    "variant": lambda run: toys.amend_identity(run, lambda content: content["config"]["method"].update(mixup=False)),
    "seen": lambda run: toys.amend_identity(run, lambda content: content["config"]["train"].update(on_all=True)),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_a_run_that_cannot_be_averaged_is_left_out_and_named(bare, reason):
    SPOILERS[reason](bare / JOBS[0])
    assert combine(bare, ["restricted"], {})["left_out"] == {reason: JOBS[:1]}
    assert {checkpoint.run for checkpoint in combinations.offered(made(bare, "restricted"))} == set(JOBS[1:])


def test_runs_from_other_first_weights_make_an_ensemble_and_no_average(bare):
    for index, job in enumerate(JOBS):
        toys.amend_identity(bare / job, lambda content, index=index: content["weights"].update(sha256=str(index)))
    with pytest.raises(UserError, match=r"(?s)Nothing could be combined.*\(2, such as.*began with other weights"):
        command.combine(*flags.parse(["combine", str(bare), "--ways=diwa"]))
    combine(bare, ["ensemble"], {})
    assert used(bare, "ensemble") == JOBS


def test_runs_that_need_a_users_encoder_say_that_and_not_that_they_are_too_few(bare):
    for job in JOBS:
        toys.amend_identity(bare / job, lambda content: content["config"]["model"].update(backbone="mine.py"))
    with pytest.raises(UserError, match=r"^Nothing could be combined: the runs need your own code"):
        command.combine(*flags.parse(["combine", str(bare)]))


def test_mistakes_are_named(sweep, tmp_path):
    with pytest.raises(UserError, match="Did you mean 'ensemble'"):
        combine(sweep, ["ensembel"], {})
    with pytest.raises(UserError, match="Found no jobs of a sweep"):
        combine(tmp_path / "nowhere", ALL, {})
    with pytest.raises(UserError, match="--workdir"):
        train(Identity.read(sweep / JOBS[0]).config, made(sweep, "diwa"))

    for way, old, new in (("diwa", '"format_version": 2', '"format_version": 99'), ("ensemble", "true", "false")):
        members = made(sweep, way) / "members.json"
        members.write_text(members.read_text().replace(old, new, 1))
    later, edited = Report.of(sweep).left_out["unreadable"]
    assert "format version 99" in later and "differs from its checksum" in edited
    with pytest.raises(UserError, match="format version 99"):
        combine(sweep, ["diwa"], {})


@pytest.fixture
def released(tmp_path):
    """An ensemble in format version 1, which was a work directory, with its export and its logits."""
    with tarfile.open(toys.REPOSITORY / "tests/stored/combination_v1.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


def test_a_released_ensemble_and_its_export_answer_as_they_did(released, photos):
    expected, paths = json.loads((released / "expected.json").read_text()), sorted(photos.glob("south/*/*0.png"))
    for name in ("ensemble", "export"):
        np.testing.assert_allclose(logits(released / name, paths), expected, atol=1e-4)
    with pytest.raises(UserError, match="is a combination of runs, so it can't be trained"):
        train(toys.config(photos), released / "ensemble")


def test_a_released_ensemble_counts_in_a_report_and_makes_way_for_one_of_more_runs(released, sweep):
    offered = json.loads((made(sweep, "ensemble") / "members.json").read_text())["runs"]
    shutil.rmtree(sweep / "combined")
    members = shutil.copytree(released / "ensemble", made(sweep, "ensemble")) / "members.json"
    (row,) = json.loads(Report.of(sweep / "combined").as_json())["tables"][0]["rows"]
    assert (row["method"], row["search"]) == ("Con2EM ensemble", "3 runs combined")
    assert row["average"]["mean"] == json.loads(members.with_name("summary.json").read_text())["test_accuracy"]["south"]

    for runs, state in ((offered, "found"), (offered[:2], "made")):  # as if it had been made of this sweep's runs
        members.write_text(json.dumps(json.loads(members.read_text()) | {"runs": runs}))
        assert list(combine(sweep, ["ensemble"], {})["combinations"].values()) == [state]
    assert used(sweep, "ensemble") == JOBS and not members.with_name("checkpoints").exists()
    assert (made(sweep, "ensemble.unused-1") / "checkpoints").exists()
