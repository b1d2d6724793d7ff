"""`fit --finetune`: the tuned model is kept only if it beats the solved head at the held-out sites."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from con2em_jax import UserError, adapt, fit_images, restore
from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.contest import Contest
from con2em_jax.sites.held_out import HeldOutSite
from tests import fitting, random_weights, toys
from tests.fitting import BACKBONE, SMALL, con2em, flags

TUNING = SMALL | {"model.frozen_stages": 1, "train.stored_views": 1, "train.batch_size": 4, "train.steps": 40}
TUNING |= {"train.eval_every": 40, "train.warmup": 0, "train.average_start": 30, "train.learning_rate": 0.05}
TUNING |= {"data.colour_jitter": 0.0, "data.greyscale": 0.0, "data.randaugment": 0}


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """An encoder for the solved head that sees nothing, since its first layer is zero."""
    folder = random_weights.write_model(tmp_path_factory.mktemp("blind"), toys.reference("families")["resnet"])
    tensors = load_file(folder / "model.safetensors")
    stem = next(name for name in tensors if name.endswith("embedder.embedder.convolution.weight"))
    save_file(tensors | {stem: 0 * tensors[stem]}, folder / "model.safetensors")
    return folder


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    fitting.skip_saving_charts(monkeypatch)


def test_a_tuned_model_that_wins_replaces_a_solved_one_and_can_be_adapted(blind, tmp_path):
    sites, workdir = toys.write_sites(tmp_path / "sites", ("east", "north", "oslo")), tmp_path / "fit"
    new_site = shutil.move(sites / "oslo", tmp_path / "oslo")
    solved = fit_images(sites, workdir, encoders=[str(blind)])
    assert solved["tuning"] is None

    command = ["fit", sites, f"--workdir={workdir}", "--finetune", f"--encoders={blind}", *flags(TUNING)]
    printed = con2em(*command)
    summary = json.loads((workdir / "summary.json").read_text())
    assert summary["tuning"]["won"] and summary["tuning"]["tuned"] > 0.9
    assert summary["tuning"]["solved"] == pytest.approx(solved["new_site"]["mean"])
    assert "so the model is the tuned one" in printed.stdout and "Last layers and head trained" in printed.stdout
    paths = sorted(new_site.glob("*/*"))
    model = restore(workdir, backbone=BACKBONE)
    answers = np.array(model.classes)[model.probabilities(paths).argmax(axis=1)]
    assert np.mean(answers == [path.parent.name for path in paths]) > 0.9
    adapt(new_site, workdir, tmp_path / "adapted", backbone=BACKBONE)

    again = con2em(*command)
    assert again.stdout == printed.stdout and "Step 40" not in again.stderr


def test_the_solved_head_stays_with_one_site_and_nothing_is_trained(blind, photos, tmp_path):
    summary = fit_images(photos / "east", tmp_path, TUNING, encoders=[str(blind)], finetune=True)
    assert summary["tuning"] == {"solved": None, "tuned": None, "won": False} and summary["steps"] == 0
    assert "the solved head stays" in summary["verdict"] and not list(tmp_path.rglob("results.jsonl"))
    with pytest.raises(UserError, match="one of --finetune and --config"):
        fit_images(photos, tmp_path, config="folder:erm", finetune=True)


def contest_of(solved, tuned):
    """From the number of right answers at each site, among 100 pictures of two classes."""
    rows = np.arange(100)
    labels = rows % 2

    def site(right):
        answers = Answers(np.eye(2)[np.where(rows < right, labels, 1 - labels)], labels)
        return HeldOutSite(rows, answers, None, None, {}, None, None)

    return Contest(dict(enumerate(map(site, solved))), dict(enumerate(map(site, tuned))))


def test_a_gain_within_chance_keeps_the_solved_head():
    assert contest_of([60, 60], [62, 60]).summary() == pytest.approx({"solved": 0.6, "tuned": 0.61, "won": False})
    assert contest_of([60, 60], [66, 66]).tuning_wins()


def test_no_site_chooses_the_learner_that_it_is_scored_by():
    contest = contest_of([60, 60, 60], [90, 56, 56])
    assert contest.tuning_wins()
    scores = [site.answers.balanced_accuracy for site in contest.fairly_scored().values()]
    assert scores == pytest.approx([0.6, 0.56, 0.56])
