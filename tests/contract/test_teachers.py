"""A method's teacher and its examples' ids, and the two methods that use them."""

import jax
import numpy as np
import pytest
from PIL import Image

from con2em_jax import UserError, restore, train
from con2em_jax.data.pipeline.batches import Sampler
from con2em_jax.data.pipeline.splits import split
from con2em_jax.encoders.class_names import name_embeddings
from con2em_jax.methods.contract import Batch
from con2em_jax.runtime.devices import AXIS, Devices
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING
from con2em_jax.training.checks.contract import check_method
from con2em_jax.training.configure import validate
from con2em_jax.training.options.teacher import teacher_weights
from con2em_jax.training.setup import Setup
from tests import random_weights, toys
from tests.contract.test_class_names import MODELS, PROMPT, features, weights


def taught(photos, teacher, **settings):
    return toys.config(photos, toys.PLAIN | {"model.teacher": teacher, "model.prompt": PROMPT} | settings, "vl2v_adip")


@pytest.mark.parametrize("name", ["jtt", "vl2v_adip"])
def test_the_method_keeps_the_contract_on_any_devices(name):
    assert not {title: said for title, (status, said) in check_method(name, {}) if status in ("FAILED", "warning")}


def test_a_teacher_gets_the_pictures_at_its_own_size_and_standardised_its_own_way(photos, tmp_path):
    config = validate(taught(photos, teacher := weights(tmp_path, "siglip")))
    setup, size = Setup(config, 1, 3), MODELS["siglip"]["files"]["config.json"]["vision_config"]["image_size"]
    variables = teacher_weights(config, setup.teacher, ["red"])["variables"]
    colours = np.uint8([[200, 40, 10], [0, 90, 255]])[:, None, None]
    images = setup.encoder.preprocessing(np.tile(colours, (1, 8, 8, 1)))
    ask = jax.pmap(lambda x: setup.trainer._features(variables, Batch(x, np.zeros((1, 2)), 0)), AXIS)
    expected = features(teacher, np.tile(colours, (1, size, size, 1)))
    np.testing.assert_allclose(ask(images[None, None])[0, 0], expected, atol=1e-4)


def test_vl2v_aligns_then_distils_and_its_model_answers_by_the_names_without_a_teacher(photos, tmp_path):
    settings = {"method.warmup": 4, "train.eval_every": 4}
    train(taught(photos, teacher := weights(tmp_path), **settings, **{"train.steps": 4}), tmp_path / "run")
    aligned = toys.arrays(tmp_path / "run")[PREDICTOR]["params"]
    train(taught(photos, teacher, **settings, **{"train.steps": 8}), tmp_path / "run")
    distilled = toys.arrays(tmp_path / "run")[PREDICTOR]["params"]
    toys.assert_identical(aligned["projection"], distilled["projection"])
    assert not np.array_equal(*(params["encoder"]["Dense_0"]["kernel"] for params in (aligned, distilled)))

    names = name_embeddings(teacher, list(toys.COLOURS), PROMPT)
    (tmp_path / "clip").rename(tmp_path / "gone")
    model, picture = (
        restore(tmp_path / "run", 8, backbone=toys.TINY["model.backbone"]),
        [Image.new("RGB", (8, 8), "red")],
    )
    projected = model.features(picture)[0] @ distilled["projection"]["kernel"] + distilled["projection"]["bias"]
    assert np.corrcoef(np.log(model.probabilities(picture)[0]), names @ projected)[0, 1] > 0.9999


def test_a_teacher_without_a_text_tower_is_refused_where_names_are_needed(photos, tmp_path):
    with pytest.raises(UserError, match="text tower"):
        train(taught(photos, str(random_weights.write_model(tmp_path / "vit", MODELS["vit"]))), tmp_path / "run")


def test_an_id_stands_for_one_example_of_all_the_sources(photos):
    splits = split(toys.prepared(photos), [2], 0)
    sampler = Sampler(splits.train, 5, 0, Devices(tuple(jax.devices()[:2])), with_ids=True)
    places = np.array([(part.domain, row) for part in splits.train for row in part.rows])
    as_features = [np.array([(domain, row) for row in range(21)]) for domain in range(3)]
    for step in range(3):
        drawn, _, ids = jax.device_get(sampler.features([as_features], step))
        np.testing.assert_array_equal(places[ids], drawn)


def test_jtt_starts_again_with_its_error_set_fixed(photos, tmp_path):
    def after(steps, workdir="run", **settings):
        settings = toys.PLAIN | {"method.warmup": 6, "train.steps": steps, "train.learning_rate": 0.01} | settings
        train(toys.config(photos, settings, "jtt"), tmp_path / workdir)
        return toys.arrays(tmp_path / workdir)

    def distance(run):
        return np.abs(run[PREDICTOR]["params"]["head"]["kernel"] - run[TRAINING]["first"]["head"]["kernel"]).max()

    identified, restarted = after(6), after(7)
    errors = identified[TRAINING]["method"]
    assert errors.shape == (34,) and 0 < errors.sum() < 34
    np.testing.assert_array_equal(restarted[TRAINING]["method"], errors)
    assert distance(identified) > 0.03 and distance(restarted) == pytest.approx(0.01, rel=1e-3)  # Adam's first step
    unweighted = after(7, "plain", **{"method.lam": 1})
    assert not np.allclose(*(run[PREDICTOR]["params"]["head"]["kernel"] for run in (restarted, unweighted)))
