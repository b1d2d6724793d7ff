"""Every kind of model gives logits and features, and goes to the one folder format and back."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from con2em_jax import UserError, evaluate, export, restore
from con2em_jax.features.linear import Linear
from con2em_jax.inference.model import Cells, Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import MEMBERS
from con2em_jax.inference.restore import open_model
from con2em_jax.inference.stored import save_model
from con2em_jax.methods import tcri
from con2em_jax.storage import models
from con2em_jax.storage.checkpoints import PREDICTOR
from con2em_jax.storage.models import Origin, claim
from con2em_jax.training.setup import Setup
from tests import toys

BACKBONE = toys.TINY["model.backbone"]
IMAGES = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype="u1")]


def random_like(tree, seed=0):
    rng = np.random.default_rng(seed)

    def draw(leaf):  # a vector may be a variance
        if len(leaf.shape) == 1:
            return np.float32(rng.uniform(0.2, 1, leaf.shape))
        return np.float32(rng.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape))

    return jax.tree.map(draw, tree)


def random_model(method="erm", backbone=BACKBONE):
    """Returns a model with random weights, and its origin."""
    config = toys.config("any", {"model.backbone": backbone, "train.microbatch": 0}, method)
    setup = Setup(config, 2, 3)
    network = Network(setup.encoder, setup.head, random_like(setup.item_shapes()[PREDICTOR]))
    return Model(list(toys.COLOURS), 1, network, temperature=0.5), Origin(config, {}, "source")


def outputs(model):
    return model.outputs([model.load(image) for image in IMAGES])


def with_cells_and_correction(model):
    width, rng = outputs(model).features.shape[1], np.random.default_rng(0)
    means, whitening, kernel = (np.float32(rng.normal(size=size)) for size in [(4, width), (width, width), (width, 3)])
    cells = Cells(means, means[:3], whitening, np.float32(7))
    return dataclasses.replace(model, cells=cells, correction=Linear(kernel, np.float32([1, 0, -1])))


def ensemble_of(model):
    members = [random_like(model.network.variables, seed) for seed in (1, 2)]
    return model.with_variables({MEMBERS: jax.tree.map(lambda *leaves: np.stack(leaves), *members)})


def layered(model):
    encoder = dataclasses.replace(model.network.encoder, is_layered=True)
    width = encoder.shapes().num_features + encoder.stage_widths[-1]
    head = random_like({"kernel": np.empty((width, 3)), "bias": np.empty(3)})
    variables = {**model.network.variables, "params": {**model.network.variables["params"], "head": head}}
    return dataclasses.replace(model, network=dataclasses.replace(model.network, encoder=encoder, variables=variables))


@pytest.mark.parametrize(("method", "change"), [("erm", layered), ("erm", ensemble_of), ("arm", None), ("mtl", None)])
def test_a_model_and_its_export_give_the_outputs_that_follow_from_its_features(method, change, tmp_path):
    plain, origin = random_model(method)
    plain = change(plain) if change else plain
    model, (logits, features, _) = with_cells_and_correction(plain), outputs(plain)
    assert np.ptp(features, axis=0).max() > 1e-3
    distances = np.linalg.norm((features[:, None] - model.cells.means) @ model.cells.whitening, axis=2)
    expected = logits + model.correction(features), features, distances.min(axis=1) / 7
    if method == "erm":
        np.testing.assert_allclose(model.affine_head()(features), expected[0], rtol=1e-5)
    else:
        assert model.affine_head() is None

    save_model(model, origin, tmp_path / "fit")
    export(tmp_path / "fit", tmp_path / "export", backbone=BACKBONE)
    assert sorted(map(str, toys.contents(tmp_path / "export"))) == [
        "cells.safetensors",
        "model.jax",
        "model.json",
        "model_card.md",
    ]
    assert str(toys.REPOSITORY).encode() not in b"".join(toys.contents(tmp_path / "export").values())
    for loaded in (restore(tmp_path / "fit", backbone=BACKBONE), restore(tmp_path / "export")):
        for found, wanted in zip(outputs(loaded), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def test_a_function_is_scored_with_its_correction_and_without_padding(photos, tmp_path):
    plain, origin = random_model("mtl")  # whose answers depend on all the images of a query
    paths = sorted(photos.glob("south/*/*"))
    logits, features, _ = plain.outputs([plain.load(path) for path in paths])
    kernel = np.float32(np.linalg.pinv(features) @ (np.eye(3).repeat(7, axis=0) / 100 - logits))
    model = dataclasses.replace(with_cells_and_correction(plain), correction=Linear(kernel, np.zeros(3, np.float32)))
    guesses = model.probabilities(paths).argmax(axis=1)
    assert (guesses != logits.argmax(axis=1)).any()

    save_model(model, origin, tmp_path / "fit")
    for folder in (tmp_path / "fit", export(tmp_path / "fit", tmp_path / "export", backbone=BACKBONE)):
        by_class = evaluate(folder, data=photos / "south", backbone=BACKBONE)["by_domain"]["south"]["by_class"]
        assert [entry["predicted"] for entry in by_class.values()] == np.bincount(guesses, minlength=3).tolist()


def test_a_predictor_of_ours_is_exported_by_its_name_and_weights(tmp_path):
    model, origin = random_model("tcri", "mnist")
    save_model(model, origin, tmp_path / "fit")
    loaded = restore(export(tmp_path / "fit"))
    assert (loaded.network.head, loaded.temperature) == (model.network.head, 0.5)
    toys.assert_identical(loaded.network.variables["params"], model.network.variables["params"])
    assert not (tmp_path / "fit/export/model.jax").exists()

    index = models.read_index(tmp_path / "fit/export")
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, message in [(str(tmp_path / "mine.py"), "can't make us run a file"), ("future", "has no method")]:
        index["network"]["head"]["method"] = name
        models.FORMAT.write(tmp_path / "fit/export/model.json", index)
        with pytest.raises(UserError, match=message):
            restore(tmp_path / "fit/export")
    assert not (tmp_path / "ran").exists()


def test_the_users_files_must_be_named_and_must_answer_as_they_did(tmp_path):
    method, backbone = Path(shutil.copy(tcri.__file__, tmp_path)), Path(shutil.copy(BACKBONE, tmp_path))
    model, origin = random_model(str(method), str(backbone))
    save_model(model, origin, folder := tmp_path / "fit")
    for given, missing in [({"method": method}, "model.backbone"), ({"backbone": backbone}, "method.name")]:
        with pytest.raises(UserError, match=f"--config.{missing}=FILE"):
            restore(folder, **given)
    assert restore(folder, method=method, backbone=backbone).step == 1

    method.write_text(method.read_text().replace('return affine(params["head"]', 'return -affine(params["head"]'))
    with pytest.raises(UserError, match="gives other logits"):
        restore(folder, method=method, backbone=backbone)
    backbone.write_text(backbone.read_text().replace("Dense(6", "Dense(7"))
    with pytest.raises(UserError, match=r"tiny_encoder\.py, line"):
        restore(folder, method=method, backbone=backbone)


@pytest.fixture
def stored(tmp_path):
    """The folder of a model with all kinds of file."""
    model, origin = random_model()
    checked = {"more.safetensors": models.as_safetensors({"x": np.ones(2)})}
    beside = {"summary.json": '{"fitness": "fit"}'}
    save_model(with_cells_and_correction(model), origin, tmp_path / "fit", beside, checked)
    return tmp_path / "fit"


def test_damage_to_any_file_is_named(stored):
    for name in [*models.read_index(stored)["checksums"], "model.json"]:
        content = (stored / name).read_bytes()
        (stored / name).write_bytes(content.replace(b"blue", b"blud") if name == "model.json" else content[:-1] + b"!")
        with pytest.raises(UserError, match=rf"{name}.*(damaged|differs from its checksum)"):
            restore(stored, backbone=BACKBONE)
            models.read_tensors(stored, models.read_index(stored), "more.safetensors")
        (stored / name).write_bytes(content)
    with pytest.raises(UserError, match="holds step 1 alone"):
        restore(stored, 2, backbone=BACKBONE)


def test_a_model_is_replaced_by_its_own_command_alone_and_leaves_no_file_behind(stored):
    before = toys.contents(stored)
    with pytest.raises(UserError, match="holds a fit, which was left alone"):
        export(stored, stored, backbone=BACKBONE)
    assert toys.contents(stored) == before

    model, origin = open_model(stored, backbone=BACKBONE)
    (stored / "notes.txt").write_text("mine")
    with claim(stored, "fit") as earlier:
        assert earlier.source == "source"
        with pytest.raises(UserError, match=r"notes\.txt is not the model's"):
            save_model(model, origin, stored, checked={"notes.txt": b"ours"})
        save_model(dataclasses.replace(model.uncalibrated(), cells=None), origin, stored)
    left = ["model.json", "notes.txt", "probe.safetensors", "summary.json", "variables.safetensors"]
    assert sorted(map(str, toys.contents(stored))) == left


def test_a_folder_without_a_sound_index_is_claimed_only_if_its_files_are_known(stored, tmp_path):
    (stored / "model.json").write_text("{")
    (tmp_path / "begun/folds").mkdir(parents=True)
    for folder, command, beside in [(stored, "fit", ()), (tmp_path / "begun", "fit", ("folds",))]:
        with claim(folder, command, beside) as earlier:
            assert earlier is None
    for folder, command in [(stored, "export"), (stored, "adapt"), (tmp_path / "begun", "fit"), (tmp_path, "adapt")]:
        with pytest.raises(UserError, match="holds other files"), claim(folder, command):
            pass
    assert not (tmp_path / ".lock").exists()
