"""ONNX files, run in onnxruntime."""

import csv
import dataclasses
import io
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from con2em_jax import UserError, export, restore
from con2em_jax.cli.main import main
from con2em_jax.encoders.catalog import FAMILIES
from con2em_jax.inference.model import Cells, Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.onnx_file import onnx_file
from con2em_jax.inference.predict import write_predictions
from con2em_jax.inference.predictor import Head, with_encoder
from con2em_jax.methods import arm
from con2em_jax.methods.contract import Query
from con2em_jax.onnx import graph, rules
from con2em_jax.onnx.tracing import trace
from tests import random_weights, toys
from tests.contract.test_families import MODELS, encoder_in
from tests.contract.test_models import IMAGES, outputs, random_model, with_cells_and_correction


def answers(content, batch):
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options).run(None, {"pixels": batch})


def translated(function, weights, example):
    return rules.translate(trace(lambda x: {"y": function(weights, x)}, example), {})


def pretrained(name, folder, dtype="float32"):
    encoder = encoder_in(random_weights.write_model(folder, MODELS[name]), dtype, MODELS[name]["size"])
    return encoder, encoder.pretrained(encoder.locate(str(folder)))


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"mnist"}))  # which the docs' example runs
def test_each_family_gives_the_features_of_the_library_that_wrote_it(name, tmp_path):
    (encoder, weights), pixels = pretrained(name, tmp_path), random_weights.pixels(MODELS[name]["size"])
    content = translated(lambda params, x: encoder.module.apply(params, encoder.preprocessing(x)), weights, pixels[0])
    for order in ([1], [0, 1, 1, 0, 1]):
        (features,) = answers(content, pixels[order])
        np.testing.assert_allclose(features, np.array(MODELS[name]["features"])[order], rtol=0, atol=2e-5)


def test_a_solved_bfloat16_model_is_written_in_float32_with_its_calibration_and_unknown_score(tmp_path, capsys):
    (encoder, weights), features = pretrained("vit", tmp_path, "bfloat16"), np.array(MODELS["vit"]["features"])
    unit, width = features / np.linalg.norm(features, axis=1, keepdims=True), features.shape[1]
    encoder, both = dataclasses.replace(encoder, is_layered=True), 2 * width
    head = {"kernel": np.eye(both, 2, dtype=np.float32), "bias": np.ones(2, np.float32)}
    means, whitening = np.eye(3, both, dtype=np.float32), np.tri(width, dtype=np.float32)
    network = Network(encoder, Head(), with_encoder({"params": {"head": head}}, weights))
    cells = Cells(means, means[:2], np.pad(whitening, [(0, width), (0, 0)]), np.float32(3))
    content = onnx_file(Model(["cat", "dög"], 1, network, temperature=2.0, cells=cells))
    assert "computes in float32" in capsys.readouterr().err

    assert [output.name for output in onnx.load_from_string(content).graph.output] == ["logits", "unknown"]
    logits, unknown = answers(content, random_weights.pixels(MODELS["vit"]["size"]))
    np.testing.assert_allclose(logits, (unit[:, :2] + 1) / 2, rtol=0, atol=2e-5)
    distances = np.linalg.norm((unit[:, None] - means[:, :width]) @ whitening, axis=2)
    np.testing.assert_allclose(unknown, distances.min(axis=1) / 3, rtol=0, atol=2e-5)


def test_the_example_in_the_docs_answers_as_predict_does(finished, photos, tmp_path):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", f"--workdir={finished}", f"--out={tmp_path / 'model'}", "--onnx"])
    assert str(toys.REPOSITORY).encode() not in (tmp_path / "model/model.onnx").read_bytes()

    page = (toys.REPOSITORY / "docs/deploy.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```py\n(import io, json.*?)```", page, re.DOTALL)
    alone = "import sys; sys.modules.update(jax=None, con2em_jax=None, onnx=None)\n"
    paths = [str(path) for path in sorted(photos.glob("south/*/*[01].png"))]
    noise = np.random.default_rng(0).integers(256, size=(900, 1300, 4), dtype=np.uint8)
    picture, exif = Image.fromarray(noise), Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    picture.convert("RGB").save(tmp_path / "large.jpg", exif=exif)
    picture.save(tmp_path / "large.png")
    picture.resize((20, 20)).save(tmp_path / "transparent.png")
    paths += [str(tmp_path / name) for name in ("large.jpg", "large.png", "transparent.png")]
    printed = subprocess.check_output([sys.executable, "-c", alone + example, *paths], cwd=tmp_path, text=True)

    write_predictions(restore(finished), paths, out := io.StringIO())
    ours, theirs = list(csv.reader(out.getvalue().splitlines()))[1:], [line.split() for line in printed.splitlines()]
    assert len(ours) == 9
    assert [row[:2] for row in theirs] == [row[:2] for row in ours]
    np.testing.assert_allclose([float(row[2]) for row in theirs], [float(row[2]) for row in ours], atol=1e-5)


def test_arm_adapts_to_the_batch_that_it_is_given():
    rng = np.random.default_rng(0)
    params = {
        "context": {name: {"kernel": rng.normal(size=(1, 1, 2, 2)), "bias": np.ones(2)} for name in "012"},
        "context_stats": {name: {"mean": np.zeros(2), "var": np.ones(2)} for name in "01"},
        "head": {"kernel": rng.normal(size=(4, 3)), "bias": np.zeros(3)},
    }

    @jax.jit
    def predict(params, images):
        return arm.predict(params, Query(images, jnp.ones(images.shape[0], bool), lambda x: x.mean((1, 2)), 2))

    images = rng.normal(size=(4, 3, 3, 2)).astype(np.float32)
    content = translated(predict, params, images[0])
    for batch in (images, images[:3]):  # in groups of two, and as one group
        np.testing.assert_allclose(answers(content, batch)[0], predict(params, batch), atol=1e-5)


def test_a_correction_and_a_predictor_that_depends_on_the_batch_are_written():
    model = with_cells_and_correction(random_model("mtl")[0])
    logits, unknown = answers(onnx_file(model), np.stack(IMAGES))
    np.testing.assert_allclose(logits, outputs(model).logits, atol=1e-5)
    np.testing.assert_allclose(unknown, outputs(model).unknown, rtol=1e-5)


def test_the_operations_that_our_encoders_do_without():
    @jax.jit
    def function(_, x):
        column = x[:, 0, :, 0]
        parts = [
            nn.avg_pool(x, (2, 3), (2, 1), "SAME"),
            jnp.pad(x[:, ::-1], [(0, 0), (1, 0), (0, 2), (0, 0)], constant_values=3),
            x[:, 1::2, :3],
            x[:, :2, np.array([[3, 0], [1, 1]])],
            jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1),
            x.argmax(1) - x.argmin(1),
            x.min(2) + x.sum(0)[0].sum(),
            jnp.where(column > 0, column <= 1, column >= -1) | ~(column != 0).any(1, keepdims=True),
            jnp.isfinite(jnp.log(column)).all(1),
            jnp.sign(column) * jnp.log1p(abs(column) ** 1.5) + (2 + abs(column)) ** -2,
            jnp.minimum(jax.lax.erf(column), 0.1),
            jnp.arange(3 * x.shape[0] + 1)[1::3] % 4,
        ]
        return jnp.concatenate([part.reshape(x.shape[0], -1).astype(jnp.float32) for part in parts], axis=1)

    x = np.random.default_rng(0).normal(size=(3, 5, 4, 2)).astype(np.float32)
    np.testing.assert_allclose(answers(translated(function, (), x[0]), x)[0], function((), x), atol=1e-5)


def test_what_has_no_operator_is_refused_unless_it_concerns_the_weights_alone():
    x = np.float32([[3, 1, 2]])
    (found,) = answers(translated(lambda weights, x: x * jnp.sort(weights), x[0], x[0]), x)
    np.testing.assert_array_equal(found, [[3, 2, 6]])
    with pytest.raises(UserError, match=r"computes with `sort`.*without --onnx"):
        translated(lambda weights, x: jnp.sort(x), (), x[0])


def test_a_model_too_large_for_one_file_is_refused(monkeypatch):
    monkeypatch.setattr(graph, "_MOST_BYTES", 100)
    with pytest.raises(UserError, match="holds 2 GB"):
        translated(jnp.add, np.ones(26, np.float32), np.ones(26, np.float32))


def test_a_file_that_answers_otherwise_leaves_the_earlier_export_alone(finished, tmp_path, monkeypatch):
    before = toys.contents(export(finished, tmp_path))
    monkeypatch.setitem(rules._RULES, "rsqrt", rules._RULES["sqrt"])
    with pytest.raises(UserError, match=r"differs from our `logits` by .* Nothing was written"):
        export(finished, tmp_path, onnx=True)
    assert toys.contents(tmp_path) == before
