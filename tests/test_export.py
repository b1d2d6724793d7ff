"""Exports of real architectures. `CON2EM_TORCH_PYTHON` names a Python with timm and transformers to load them."""

import csv
import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from con2em_jax import UserError, restore
from con2em_jax.encoders.catalog import find_encoder
from con2em_jax.encoders.weights import locate_weights
from con2em_jax.inference.cells import Cells
from con2em_jax.inference.export import write_export
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head, encoder_variables, with_encoder
from con2em_jax.storage import exports
from con2em_jax.training.setup import Setup
from tests import toys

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
    own = encoder.pretrained(locate_weights(WEIGHTS[request.param]))
    variables = with_encoder({"params": {"head": jax.tree.map(np.float32, head)}}, own)
    return Model(CLASSES, 1, Network(encoder, Head(), variables, microbatch=1), temperature=1.7)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    write_export(model, folder := tmp_path_factory.mktemp("export"))
    return folder


def logits(model, images):
    return model.logits(list(map(model.load, images)))


def random_model(method, settings):
    setup, rng = Setup(toys.config("any", {**settings, "train.microbatch": 0}, method), 2, 3), np.random.default_rng(0)
    variables = jax.tree.map(lambda x: np.float32(rng.uniform(-0.1, 0.2, x.shape) ** 2), setup.shapes().variables)
    return Model(CLASSES, 1, Network(setup.encoder, setup.head, variables), temperature=0.5)


def test_the_function_gives_our_logits(model, folder):
    serialized = (folder / "model.jax").read_bytes()
    assert str(toys.REPOSITORY).encode() not in serialized
    function = jax.export.deserialize(bytearray(serialized))
    np.testing.assert_allclose(function.call(PIXELS), logits(model, IMAGES), atol=1e-4)


def test_an_export_loads_into_the_model_that_it_was_made_from(model, folder, tmp_path):
    loaded = restore(shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("model.jax")))
    assert (loaded.classes, loaded.temperature) == (CLASSES, 1.7)
    assert json.dumps(loaded.network.encoder.as_json()) == json.dumps(model.network.encoder.as_json())
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=3e-7), loaded.network.variables, model.network.variables
    )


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


def test_a_layered_encoder_and_cells_are_exported(tmp_path):
    plain, rng = random_model("erm", {}), np.random.default_rng(0)
    encoder = dataclasses.replace(plain.network.encoder, is_layered=True)
    width = encoder.shapes().num_features + encoder.stage_widths[-2]
    head = {"kernel": np.float32(rng.uniform(size=(width, 3))), "bias": np.ones(3, np.float32)}
    network = Network(
        encoder, Head(), with_encoder({"params": {"head": head}}, encoder_variables(plain.network.variables))
    )
    means, whitening = np.float32(rng.normal(0, 0.1, (4, width))), np.float32(rng.normal(size=(width, width)))
    cells = Cells(means, means[:3], whitening, np.float32(7))
    model = dataclasses.replace(plain, network=network, cells=cells)
    write_export(model, tmp_path)

    last, features = (own.logits_and_features(list(map(plain.load, IMAGES)))[1] for own in (plain.network, network))
    np.testing.assert_allclose(features[:, : last.shape[1]], last / np.linalg.norm(last, axis=1)[:, None], rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(features[:, last.shape[1] :], axis=1), 1, rtol=1e-5)
    found = jax.jit(restore(tmp_path).forward)(np.stack([plain.load(image).pixels for image in IMAGES]))
    np.testing.assert_allclose(found.logits, (features @ head["kernel"] + head["bias"]) / 0.5, rtol=1e-5)
    distances = np.linalg.norm((features[:, None] - means) @ whitening, axis=2)
    np.testing.assert_allclose(found.unknown, distances.min(axis=1) / 7, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "settings", "files"), [("arm", toys.TINY, []), ("tcri", {}, ["variables.safetensors"])]
)
def test_a_method_with_its_own_predictor_is_exported_in_whichever_forms_it_can_be(method, settings, files, tmp_path):
    model = random_model(method, settings)
    write_export(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export.json", "model.jax", *files]
    for name in ["model.jax", *files][::-1]:  # the weights come first, and without them the function serves
        np.testing.assert_allclose(logits(restore(tmp_path), IMAGES), logits(model, IMAGES), rtol=1e-5)
        (tmp_path / name).unlink()
    with pytest.raises(UserError, match="missing or damaged"):
        restore(tmp_path)


def test_an_export_of_our_encoder_predicts_without_its_function_or_the_libraries_of_training(
    finished, photos, tmp_path
):
    write_export(model := restore(finished), tmp_path)
    (tmp_path / "model.jax").unlink()
    source = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow_datasets", "grain", "orbax"]))  # so that importing them fails
from con2em_jax.cli.main import main
main(["predict", "--workdir={tmp_path}", "{photos}/south"])
"""
    rows = list(csv.DictReader(subprocess.check_output([sys.executable, "-c", source], text=True).splitlines()))
    expected = model.probabilities([row["path"] for row in rows])
    assert len(rows) == 21
    np.testing.assert_allclose([float(row["probability"]) for row in rows], expected.max(axis=1), atol=1e-5)

    weights = tmp_path / "variables.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(UserError, match=r"variables\.safetensors is missing or damaged"):
        restore(tmp_path)


def test_a_function_that_jax_no_longer_loads_names_the_cure(tmp_path):
    write_export(random_model("erm", toys.TINY), tmp_path)
    index, function = (
        exports.read_index(tmp_path),
        jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes())),
    )
    expired = dataclasses.replace(function, mlir_module_serialized=b"ML\xefR of a version that is gone")
    exports.write(tmp_path, index, {"model.jax": bytes(expired.serialize())})
    with pytest.raises(UserError, match=r"six months only\. Export the model again from its run"):
        restore(tmp_path)


def test_an_export_cannot_name_a_file_to_run(tmp_path):
    write_export(random_model("tcri", {}), tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    index = exports.read_index(tmp_path)
    index["network"]["head"]["method"] = str(tmp_path / "mine.py")
    exports.FORMAT.write(tmp_path / "export.json", index)
    with pytest.raises(UserError, match="has no method"):
        restore(tmp_path)
    assert not (tmp_path / "ran").exists()
