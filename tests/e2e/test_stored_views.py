"""Training an encoder's later stages on the stored activations of its frozen ones."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import save_file

from con2em_jax import UserError, evaluate, train
from con2em_jax.data.settings import cache_folder
from con2em_jax.features import activations
from con2em_jax.storage import cache_contents, records
from con2em_jax.storage.checkpoints import PREDICTOR
from tests import toys

BACKBONE = toys.TINY["model.backbone"]
STORED = toys.PLAIN | {"model.frozen_stages": 1, "train.stored_views": 2, "train.learning_rate": 0.03, "train.steps": 8}
SKIPPING = """
import flax.linen as nn

class Skipping(nn.Module):
    @nn.compact
    def __call__(self, images, after_stage=lambda stage, x: x):
        return nn.Dense(4)(after_stage(0, images + nn.Dense(3)(images))).mean(axis=(1, 2))

ENCODER = Skipping()
"""


@pytest.fixture
def made(monkeypatch):
    """The number of each view that was encoded."""
    views, write = [], activations.Views._write
    monkeypatch.setattr(activations.Views, "_write", lambda *given: views.append(given[1]) or write(*given))
    return views


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Pretrained, so that all seeds have the same frozen stage."""
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_file(jax.device_get(traverse_util.flatten_dict(toys.tiny_variables(), sep="/")), path)
    return path


@pytest.fixture
def run(photos, weights, tmp_path):
    def run(name, settings=None, method="erm"):
        place = {"data.cache_dir": str(tmp_path / "cache"), "model.weights": str(weights)}
        train(toys.config(photos, STORED | place | (settings or {}), method), tmp_path / name)
        return tmp_path / name

    return run


def stored(tmp_path):
    found = cache_contents.entries(cache_folder(str(tmp_path / "cache")))
    return [entry.path for entry in found if entry.kind == "activations"]


def test_without_augmentation_it_learns_what_the_whole_encoder_does_and_its_checkpoint_scores_alike(run):
    plain = {"data.crop_area": 1.0, "data.flip": False, "train.optimizer": "sgd"}
    ours, whole = run("ours", plain), run("whole", plain | {"train.stored_views": 0})
    np.testing.assert_allclose(*([line["loss"] for line in records.read(run)] for run in (ours, whole)), rtol=2e-3)
    toys.assert_close(toys.arrays(ours)[PREDICTOR], toys.arrays(whole)[PREDICTOR], 1e-3)
    summary, afresh = json.loads((ours / "summary.json").read_text()), evaluate(ours, backbone=BACKBONE)
    toys.assert_same_scores(summary, {key: afresh[key] for key in summary})


def test_runs_share_their_views_and_make_only_those_that_differ(run, made, tmp_path):
    first = run("first")
    assert made == [0, 1, 2]
    views = [np.fromfile(folder / "activations.raw", np.uint8) for folder in stored(tmp_path) if folder.name[-1] != "0"]
    assert len(views) == 2 and not np.array_equal(*views)

    run("other", {"seed": 1, "trial": 1, "data.test_domains": "east"})
    more = run("more", {"train.stored_views": 3})
    assert made[3:] == [3] and records.read(more)[-1]["loss"] != records.read(first)[-1]["loss"]
    run("unflipped", {"data.flip": False})
    assert made[4:] == [1, 2]
    run("random", {"model.weights": "none"})
    assert made[6:] == [0, 1, 2]


def test_a_run_resumes_exactly_with_a_damaged_or_a_cleared_cache(run, made, tmp_path):
    whole, begun = run("whole", {"train.steps": 12}), run("damaged")
    shutil.copytree(begun, tmp_path / "cleared")
    array = next(folder for folder in stored(tmp_path) if folder.name[-1] == "1") / "activations.raw"
    array.write_bytes(bytes(array.stat().st_size))
    toys.assert_same_run(run("damaged", {"train.steps": 12}), whole)
    assert made[3:] == [1]

    for folder in stored(tmp_path):
        assert folder.stat().st_mode & 0o077 == 0
    cache_contents.clear(tmp_path / "cache")
    assert not list(tmp_path.glob("cache/**/*.raw"))
    toys.assert_same_run(run("cleared", {"train.steps": 12}), whole)


@pytest.mark.parametrize(
    ("settings", "method", "words"),
    [
        ({"model.frozen_stages": 0}, "erm", "Set model.frozen_stages"),
        ({"model.frozen": True, "model.frozen_stages": 0}, "erm", "train.stored_views can't reach"),
        ({"train.microbatch": 0}, "mixstyle", "can't train on stored activations"),
    ],
)
def test_settings_that_cannot_work_are_refused(run, settings, method, words):
    with pytest.raises(UserError, match=words):
        run("refused", settings, method)


def test_views_that_exceed_the_cache_and_an_encoder_that_skips_the_cut_are_refused(run, made, tmp_path, monkeypatch):
    (tmp_path / "skipping.py").write_text(SKIPPING)
    with pytest.raises(UserError, match="can't go on from stored activations"):
        run("skipping", {"model.backbone": str(tmp_path / "skipping.py"), "model.weights": "none"})
    monkeypatch.setenv("CON2EM_CACHE_GB", "0.000001")
    with pytest.raises(UserError, match=r"Lower train\.stored_views"):
        run("large")
    assert not made
