"""Exports of real architectures. `CON2EM_TORCH_PYTHON` names a Python with timm and transformers to load them."""

import json
import os
import subprocess

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from con2em_jax.evaluation.export import _serialize
from con2em_jax.evaluation.restored import Restored
from con2em_jax.evaluation.torch_formats import torch_files
from con2em_jax.methods import find_method
from con2em_jax.models.weights import load_weights, locate_weights
from con2em_jax.training.setup import Setup, encoder_shapes
from tests import toys

WEIGHTS = {"resnet18": "timm/resnet18.a1_in1k", "dinov2_small": "facebook/dinov2-small"}
if os.environ.get("CON2EM_TORCH_PYTHON"):
    WEIGHTS["resnet50"] = "timm/resnet50.a1_in1k"
CLASSES, SIZE = ["cat", "dög", "fox"], 42
PIXELS = np.random.default_rng(0).integers(256, size=(3, SIZE, SIZE, 3), dtype=np.uint8)


@pytest.fixture(scope="module", params=WEIGHTS)
def model(request):
    config = toys.config("any", {"model.backbone": request.param, "data.image_size": SIZE})
    features, shapes = encoder_shapes(config)
    own, rng = load_weights(locate_weights(WEIGHTS[request.param]), shapes), np.random.default_rng(0)
    head = {"kernel": rng.normal(0, 0.1, (features.shape[1], 3)), "bias": rng.normal(size=3)}
    params = {"encoder": own.pop("params"), "head": jax.tree.map(np.float32, head)}
    return Restored(config, CLASSES, 1, find_method("erm"), {"params": params, "stats": own}, temperature=1.7)


def test_the_function_gives_our_logits(model):
    serialized = _serialize(model)
    assert str(toys.REPOSITORY).encode() not in serialized
    function = jax.export.deserialize(bytearray(serialized))
    np.testing.assert_allclose(function.call(PIXELS), model.as_model()._logits(PIXELS), atol=1e-4)


def test_the_safetensors_are_the_published_ones_with_our_head(model):
    ours = safetensors.numpy.load(torch_files(model)["model.safetensors"])
    ours = {name.removeprefix("dinov2."): tensor for name, tensor in ours.items()}
    published = safetensors.numpy.load_file(locate_weights(WEIGHTS[model.config.model.backbone]))
    head = "fc" if "fc.weight" in ours else "classifier"
    np.testing.assert_allclose(1.7 * ours[f"{head}.weight"].T, model.variables["params"]["head"]["kernel"], rtol=1e-6)
    assert ours.keys() == published.keys() | {f"{head}.weight", f"{head}.bias"}
    for name in (name for name in published if not any(word in name for word in ("fc.", "tracked", "mask_token"))):
        np.testing.assert_array_equal(ours[name], published[name])


@pytest.mark.skipif(not os.environ.get("CON2EM_TORCH_PYTHON"), reason="CON2EM_TORCH_PYTHON is not set")
def test_timm_or_transformers_gives_our_logits_with_its_own_preprocessing(model, tmp_path):
    for name, content in torch_files(model).items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, pixels, size in zip(paths, PIXELS, [(42, 42), (100, 61), (30, 55)], strict=True):
        Image.fromarray(pixels).resize(size).save(path)
    command = [os.environ["CON2EM_TORCH_PYTHON"], toys.REPOSITORY / "tests/torch_peer.py", tmp_path, *paths]
    theirs, ours = json.loads(subprocess.check_output(command)), model.as_model()
    expected = ours._logits(np.stack([ours._load(path) for path in paths]))
    print(f"{model.config.model.backbone}: logits differ by", np.abs(theirs["logits"] - expected).max(axis=1))
    assert theirs["classes"] == CLASSES
    np.testing.assert_allclose(theirs["logits"], expected, atol=1e-4)


@pytest.mark.parametrize(("method", "encoder"), [("arm", toys.TINY), ("tcri", {})])
def test_a_method_with_its_own_predictor_gets_the_function_alone(method, encoder):
    config = toys.config("any", {**encoder, "train.microbatch": 0}, method)
    rng, shapes = np.random.default_rng(0), Setup(config, 2, 3).shapes().variables
    variables = jax.tree.map(lambda x: np.float32(rng.uniform(0, 0.1, x.shape)), shapes)
    model, pixels = Restored(config, CLASSES, 1, find_method(method), variables, 1.0), PIXELS[:, :8, :8]
    function = jax.export.deserialize(bytearray(_serialize(model)))
    np.testing.assert_allclose(function.call(pixels), model.as_model()._logits(pixels), rtol=1e-5)
    assert torch_files(model) == {}
