"""Encoding in int8: near to float32, and the same whatever the batch, the CPU or the form of the model."""

import dataclasses
import json
import platform
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from con2em_jax import UserError, export, fit_images, load_config, restore
from con2em_jax.encoders.catalog import find_encoder, from_json
from con2em_jax.features.extraction import Extractor, onnx_encoder
from con2em_jax.onnx.rules import translate
from con2em_jax.onnx.session import Session
from con2em_jax.onnx.tracing import trace
from con2em_jax.training.configure import validate
from tests import fitting, random_weights
from tests.contract.test_families import MODELS, encoder_in


def widened(name, folder):
    """Writes one of the tiny models at four times its width, since narrow layers stay in float32."""
    model = MODELS[name]
    config = json.loads(json.dumps(model["files"]["config.json"]))
    tower = config.get("vision_config", config)
    sizes = {tower[key]: 4 * tower[key] for key in ("hidden_size", "intermediate_size")}
    sizes[3 * tower["hidden_size"]] = 12 * tower["hidden_size"]
    tower |= {key: sizes[tower[key]] for key in ("hidden_size", "intermediate_size")}
    shapes = {
        name: " ".join(str(sizes.get(int(size), size)) for size in shape.split())
        for name, shape in model["shapes"].items()
    }
    return random_weights.write_model(folder, {"files": model["files"] | {"config.json": config}, "shapes": shapes})


def in_int8(name, folder):
    encoder = dataclasses.replace(encoder_in(widened(name, folder), "int8"), is_layered=True)
    return encoder, encoder.pretrained(encoder.locate(str(folder)))


@pytest.mark.parametrize("seed", range(3))
def test_a_product_survives_outsize_channels_and_tokens(seed):
    rng = np.random.default_rng(seed)
    x, kernel = rng.normal(size=(5, 96)).astype(np.float32), rng.normal(size=(96, 40)).astype(np.float32)
    x[:, 7] *= 30
    kernel[7] /= 30
    x[0], x[1], kernel[:, 3] = 0, 1000 * x[1], 0
    bias = rng.normal(size=40).astype(np.float32)
    session = Session(translate(trace(lambda x: {"y": x @ kernel + bias}, x[0]), {}, in_int8=True))
    found, expected = session(x)["y"], x @ kernel + bias
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors[0] == 0
    assert 1e-4 < errors[1:].min() <= errors.max() < 0.1
    np.testing.assert_array_equal(session(x[2:3])["y"], found[2:3])


def test_a_product_that_asks_for_precision_stays_exact():
    x, kernel = np.random.default_rng(0).normal(size=(2, 32, 32)).astype(np.float32)
    program = trace(lambda x: {"y": jnp.matmul(x, kernel, precision="highest")}, x[0])
    np.testing.assert_allclose(Session(translate(program, {}, in_int8=True))(x)["y"], x @ kernel, atol=1e-5)


@pytest.mark.parametrize("name", ["siglip", "vit"])
def test_features_are_near_float32s_and_do_not_depend_on_the_batch(name, tmp_path):
    (encoder, weights), pixels = in_int8(name, tmp_path), random_weights.pixels(40)
    assert from_json(json.loads(json.dumps(encoder.as_json()))) == encoder
    extractor = Extractor(encoder, weights, tmp_path)
    features = extractor.features(["a", "b"], pixels.__getitem__)
    exact = Session(onnx_encoder(dataclasses.replace(encoder, is_int8=False), weights))(pixels)["features"]
    assert 1e-4 < np.linalg.norm(features - exact, axis=1).max() < 0.05
    np.testing.assert_allclose(Session(onnx_encoder(encoder, weights))(pixels)["features"], features, atol=1e-6)


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="takes qemu-user")
def test_a_cpu_without_avx512_or_vnni_gives_the_same_features(tmp_path):
    (tmp_path / "model.onnx").write_bytes(content := onnx_encoder(*in_int8("siglip", tmp_path / "weights")))
    np.save(tmp_path / "pixels.npy", pixels := random_weights.pixels(40))
    script = (
        "import numpy as np, onnxruntime; session = onnxruntime.InferenceSession('model.onnx');"
        "np.save('features.npy', session.run(None, {'pixels': np.load('pixels.npy')})[0])"
    )
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "features.npy"), Session(content)(pixels)["features"])


def test_a_fit_records_int8_and_every_form_of_it_answers_alike(photos, tmp_path, monkeypatch):
    fitting.skip_saving_charts(monkeypatch)
    settings = {"model.weights": str(widened("vit", tmp_path / "weights")), "data.image_size": 40}
    fit_images(photos, tmp_path / "fit", settings)
    assert json.loads((tmp_path / "fit/model.json").read_text())["config"]["model"]["dtype"] == "int8"

    paths, model = sorted(photos.glob("south/*/*[01].png")), restore(tmp_path / "fit")
    folder = export(tmp_path / "fit", onnx=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert restore(folder).network.encoder.is_int8
    np.testing.assert_array_equal(restore(folder).probabilities(paths), model.probabilities(paths))
    pictures = [model.load(path) for path in paths]
    logits = Session((folder / "model.onnx").read_bytes())(np.stack([each.pixels for each in pictures]))["logits"]
    np.testing.assert_allclose(logits, model.logits(pictures), atol=1e-3)


def test_a_float_model_is_rounded_on_request_and_checked_on_its_own_pictures(root, tmp_path, monkeypatch):
    fitting.skip_saving_charts(monkeypatch)
    weights = str(widened("vit", tmp_path / "weights"))
    fit_images(root, tmp_path / "fit", {"model.weights": weights, "data.image_size": 40, "model.dtype": "float32"})
    exact, rounded = (export(tmp_path / "fit", tmp_path / str(int8), onnx=True, int8=int8) for int8 in (False, True))
    assert restore(rounded).network.encoder.is_int8 and not restore(exact).network.encoder.is_int8
    assert (rounded / "model.onnx").stat().st_size < 0.8 * (exact / "model.onnx").stat().st_size
    assert "of 63 real pictures" in (rounded / "model_card.md").read_text()

    moved = root.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="Add --images"):
        export(tmp_path / "fit", int8=True)
    assert "of 21 real" in (export(tmp_path / "fit", int8=True, images=moved / "east") / "model_card.md").read_text()


def test_int8_is_refused_where_it_would_do_nothing():
    with pytest.raises(UserError, match="int8 is for our transformers"):
        find_encoder("resnet18", "int8")
    with pytest.raises(UserError, match="can't learn in int8"):
        validate(load_config("pacs:erm", {"model.backbone": "dinov2_small", "model.dtype": "int8"}))
