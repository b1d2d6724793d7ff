"""Exports of real architectures. `CON2EM_TORCH_PYTHON` names a Python with timm and transformers to load them."""

import csv
import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from con2em_jax import UserError, evaluate, export, restore
from con2em_jax.encoders.catalog import find_encoder
from con2em_jax.encoders.weights import locate_weights
from con2em_jax.inference import serialized
from con2em_jax.inference.export import write_export
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head, encoder_variables, with_encoder
from con2em_jax.storage import models
from tests import random_weights, toys
from tests.contract.test_families import MODELS, encoder_in

WEIGHTS = {"resnet18": "timm/resnet18.a1_in1k", "dinov2_small": "facebook/dinov2-small"}
if os.environ.get("CON2EM_TORCH_PYTHON"):
    WEIGHTS["resnet50"] = "timm/resnet50.a1_in1k"
CLASSES, SIZE = ["cat", "dög", "fox"], 42
PIXELS = np.random.default_rng(0).integers(256, size=(3, SIZE, SIZE, 3), dtype=np.uint8)
IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]


@pytest.fixture(scope="module", params=WEIGHTS)
def model(request):
    encoder, rng = find_encoder(request.param, image_size=SIZE), np.random.default_rng(0)
    head = {"kernel": rng.normal(0, 0.1, (encoder.shapes().num_features, 3)), "bias": rng.normal(size=3)}
    pretrained = encoder.pretrained(locate_weights(WEIGHTS[request.param]))
    variables = with_encoder({"params": {"head": jax.tree.map(np.float32, head)}}, pretrained)
    return Model(CLASSES, 1, Network(encoder, Head(), variables, microbatch=1), temperature=1.7)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    write_export(model, folder := tmp_path_factory.mktemp("export"))
    return folder


@pytest.fixture(scope="module")
def exported(finished, tmp_path_factory):
    """The export of the toy run, with its JAX function."""
    return export(finished, tmp_path_factory.mktemp("export"), jax=True)


def logits(model, images):
    return model.logits(list(map(model.load, images)))


def test_an_export_holds_its_weights_once_and_loads_into_the_model_that_it_was_made_from(model, folder):
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(model.network.variables))
    assert weights < sum(path.stat().st_size for path in folder.iterdir()) < 1.01 * weights

    loaded = restore(folder)
    assert (loaded.classes, loaded.network.encoder) == (CLASSES, model.network.encoder)
    toys.assert_identical(loaded.affine_head(), model.affine_head())
    toys.assert_identical(encoder_variables(loaded.network.variables), encoder_variables(model.network.variables))


def test_the_safetensors_are_the_published_ones_with_our_head(model, folder):
    ours = safetensors.numpy.load_file(folder / "model.safetensors")
    ours = {name.removeprefix("dinov2."): tensor for name, tensor in ours.items()}
    published = safetensors.numpy.load_file(locate_weights(WEIGHTS[model.network.encoder.name]))
    head, kernel = "fc" if "fc.weight" in ours else "classifier", model.network.variables["params"]["head"]["kernel"]
    np.testing.assert_allclose(1.7 * ours[f"{head}.weight"].T, kernel, rtol=1e-6)
    assert ours.keys() == published.keys() | {f"{head}.weight", f"{head}.bias"}
    for name in (name for name in published if not any(word in name for word in ("fc.", "tracked", "mask_token"))):
        np.testing.assert_array_equal(ours[name], published[name])


@pytest.mark.skipif(not os.environ.get("CON2EM_TORCH_PYTHON"), reason="CON2EM_TORCH_PYTHON is not set")
def test_timm_or_transformers_gives_our_logits_with_its_own_preprocessing(model, folder, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, image, size in zip(paths, IMAGES, [(42, 42), (100, 61), (30, 55)], strict=True):
        image.resize(size).save(path)
    command = [os.environ["CON2EM_TORCH_PYTHON"], toys.REPOSITORY / "tests/torch_peer.py", folder, *paths]
    theirs, expected = json.loads(subprocess.check_output(command)), logits(model, paths)
    print(f"{model.network.encoder.name}: logits differ by", np.abs(theirs["logits"] - expected).max(axis=1))
    assert theirs["classes"] == CLASSES
    np.testing.assert_allclose(theirs["logits"], expected, atol=1e-4)


@pytest.mark.parametrize("family", ["resnet", "dinov2"])  # the CPU's own convolutions, and resized positions
def test_the_function_that_was_asked_for_gives_the_calibrated_logits_alone(family, tmp_path):
    reference, weights = MODELS[family], random_weights.write_model(tmp_path / "weights", MODELS[family])
    encoder, features = encoder_in(weights, size=reference["size"]), np.array(reference["features"])
    head = {"kernel": np.eye(features.shape[1], 3, dtype=np.float32), "bias": np.ones(3, np.float32)}
    variables = with_encoder({"params": {"head": head}}, encoder.pretrained(encoder.locate(str(weights))))
    write_export(Model(CLASSES, 1, Network(encoder, Head(), variables), temperature=2), tmp_path / "export", jax=True)

    function = jax.export.deserialize(bytearray((tmp_path / "export/model.jax").read_bytes()))
    found = function.call(random_weights.pixels(reference["size"]))
    np.testing.assert_allclose(found, (features[:, :3] + 1) / 2, atol=1e-4)


def test_an_export_holds_no_path_and_no_setting(photos, exported):
    content = b"".join(toys.contents(exported).values())
    assert str(toys.REPOSITORY).encode() not in content and str(photos.parent).encode() not in content
    assert b"south" not in content and b"learning_rate" not in content


def test_an_export_predicts_without_its_function_or_the_libraries_of_training(finished, exported, photos, tmp_path):
    export(exported, tmp_path)
    assert sorted(map(str, toys.contents(tmp_path))) == ["model.json", "model_card.md", "variables.safetensors"]
    source = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow_datasets", "grain", "orbax"]))  # so that importing them fails
from con2em_jax.cli.main import main
main(["predict", "--workdir={tmp_path}", "{photos}/south"])
"""
    rows = list(csv.DictReader(subprocess.check_output([sys.executable, "-c", source], text=True).splitlines()))
    expected = restore(finished).probabilities([row["path"] for row in rows])
    assert len(rows) == 21
    np.testing.assert_allclose([float(row["probability"]) for row in rows], expected.max(axis=1), atol=1e-5)


def test_an_export_is_scored_on_new_images_as_its_run_is(finished, exported, photos):
    of_run, of_export = (evaluate(folder, data=photos / "south") for folder in (finished, exported))
    assert of_export["step"] == of_run["step"]
    toys.assert_same_scores(of_export["by_domain"], of_run["by_domain"])
    assert of_export["test_images"] == {"south": 21}
    with pytest.raises(UserError, match="Name some with --data"):
        evaluate(exported)


def test_a_model_too_large_for_a_function_is_exported_only_without_one(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(serialized, "MOST_BYTES", 100)
    with pytest.raises(UserError, match=r"holds 2 GB.* Leave out --jax"):
        export(finished, tmp_path, jax=True)
    assert restore(export(finished, tmp_path)).classes == list(toys.COLOURS)


def test_a_function_that_jax_no_longer_loads_names_the_cure(exported, tmp_path):
    function = jax.export.deserialize(bytearray((exported / "model.jax").read_bytes()))
    expired = dataclasses.replace(function, mlir_module_serialized=b"ML\xefR of a version that is gone")
    index = models.read_index(exported) | {"network": {"function": "model.jax", "test_batch": 0}}
    models.write(tmp_path, index, {"model.jax": bytes(expired.serialize())}, {})
    with pytest.raises(UserError, match=r"six months only\. Export the model again from its run"):
        restore(tmp_path)
