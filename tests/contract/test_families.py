"""`model.backbone=auto`: each family against its reference, and what is refused."""

import json
import os
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from PIL import Image
from safetensors.numpy import load_file, save_file

from con2em_jax import UserError, evaluate, export, restore, train
from con2em_jax.encoders import attention, ops
from con2em_jax.encoders.catalog import describe, find_encoder, from_json
from con2em_jax.encoders.cut import Cut
from con2em_jax.inference.export import write_export
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head, with_encoder
from con2em_jax.training.options.option import amended
from con2em_jax.training.setup import Setup
from tests import random_weights, toys
from tests.stepping import Stepper

MODELS = toys.reference("families")
# timm's models here have a single block, and compile sooner.
DINOV2, CLIP, SIGLIP = "vit_giant_patch14_reg4_dinov2", "vit_base_patch16_clip_224", "vit_base_patch16_siglip_224"
PUBLISHED = ["convnext", "vit", "deit", "dinov2_with_registers", "resnet34"]  # whose libraries load our exports


def encoder_in(folder, dtype="float32", size=40):
    return find_encoder("auto", dtype, size, description=describe(str(folder)))


@pytest.mark.parametrize("name", MODELS)
def test_features_match_those_of_the_library_that_wrote_the_model(name, tmp_path):
    encoder = encoder_in(random_weights.write_model(tmp_path, MODELS[name]))
    assert from_json(json.loads(json.dumps(encoder.as_json()))) == encoder
    encode = jax.jit(lambda variables, pixels: encoder.module.apply(variables, encoder.preprocessing(pixels)))
    features = encode(encoder.pretrained(encoder.locate(str(tmp_path))), random_weights.pixels(MODELS[name]["size"]))
    np.testing.assert_allclose(features, MODELS[name]["features"], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("resnet", {"stem": (0, 0), "stage0_block0": (0, 1), "stage1_block0": (1, 2), "stage1_block1": (1, 3)}),
        ("convnext", {"stem_norm": (0, 0), "stage1_down": (1, 2), "stage1_block1": (1, 4), "last_norm": (2, 5)}),
        ("dinov2_with_registers", {"register_tokens": (0, 0), "block0": (0, 1), "block1": (2, 2), "norm": (4, 3)}),
        ("clip", {"positions": (0, 0), "first_norm": (0, 0), "block1": (2, 2), "norm": (4, 3), "projection": (4, 3)}),
        ("siglip", {"patch_kernel": (0, 0), "block0": (0, 1), "norm": (4, 3), "pool": (4, 3)}),
    ],
)
def test_a_parameter_knows_its_stage_and_its_depth(name, layers, tmp_path):
    encoder = encoder_in(random_weights.write_model(tmp_path, MODELS[name]))
    paths = traverse_util.flatten_dict(encoder.shapes().variables["params"])
    _, stages, depths = encoder.outline
    found = {(path[0], (stages[path], depths[path])) for path in paths if path[0] in layers}
    assert found == set(layers.items())
    assert max(depths.values()) == max(depth for _, depth in layers.values())


def settings_for(folder, name):
    random_weights.write_model(folder, MODELS[name])
    return {"model.backbone": "auto", "model.weights": str(folder), "data.image_size": MODELS[name]["size"]}


# Between them, these have every kind of layer but the ResNet's, which other files train.
@pytest.mark.parametrize("name", ["convnext", DINOV2, SIGLIP])
def test_a_step_in_bfloat16_and_microbatches_has_the_references_loss_and_reaches_every_layer(name, tmp_path):
    settings = {"model.dtype": "bfloat16", "model.dropout": 0, "train.microbatch": 1, "train.batch_size": 1}
    settings |= {"train.optimizer": "sgd", "train.learning_rate": 0.1}
    setup = Setup(toys.config("unused", settings_for(tmp_path, name) | settings, "erm"), 2, 3)
    trainer = amended(setup.trainer, augment=lambda image, key: setup.encoder.preprocessing(image))
    start = setup.fresh_state(setup.encoder.pretrained(setup.encoder.locate(str(tmp_path))))
    _, [(learned, metrics)] = Stepper(trainer, 1)(start, [(random_weights.pixels(40)[:, None], np.zeros((2, 1), int))])

    head = start.params["head"]
    logits = MODELS[name]["features"] @ head["kernel"] + head["bias"]
    assert metrics["loss"] == pytest.approx(np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[:, 0]), abs=0.02)
    before, after = traverse_util.flatten_dict(start.params), traverse_util.flatten_dict(learned.params)
    assert all(np.isfinite(value).all() and value.dtype == np.float32 for value in after.values())
    # A softmax ignores the keys' bias.
    assert [path for path in before if (before[path] == after[path]).all() and path[-2:] != ("key", "bias")] == []


@pytest.mark.parametrize("name", ["deit", CLIP])
def test_the_other_towers_compute_in_bfloat16_and_give_float32_features_and_gradients(name, tmp_path):
    encoder = encoder_in(random_weights.write_model(tmp_path, MODELS[name]), "bfloat16")
    step = jax.jit(jax.value_and_grad(lambda variables: encoder.features(variables, encoder.blank_image())[0, 0]))
    traced = step.trace(encoder.shapes().variables)
    assert "bf16" in str(traced.jaxpr)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info)} == {"float32"}


@pytest.mark.parametrize(("name", "method"), [("convnext", "mixstyle"), (DINOV2, "mixstyle"), (SIGLIP, "arm")])
def test_methods_that_reach_inside_an_encoder_trace_with_lora_and_frozen_stages(name, method, tmp_path):
    settings = {"model.lora_rank": 2, "model.frozen_stages": int(name == "convnext"), "train.microbatch": 0}
    setup = Setup(toys.config("unused", settings_for(tmp_path, name) | settings, method), 2, 3)
    state, batch = setup.shapes(), (np.zeros((1, 2, 3, 40, 40, 3), np.uint8), np.zeros((1, 2, 3), np.int32))
    after, _ = jax.eval_shape(Stepper(setup.trainer, 1).update, state, batch)
    assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state)
    assert {path[-1] for path in traverse_util.flatten_dict(after.params["encoder"])} == {"down", "up"}


@pytest.mark.parametrize("name", ["resnet", "convnext", "dinov2_with_registers", "clip", SIGLIP])
def test_a_cut_encoder_goes_on_from_its_activations_without_its_first_layers(name, tmp_path):
    encoder = encoder_in(random_weights.write_model(tmp_path, MODELS[name]))
    variables, images = (
        encoder.pretrained(encoder.locate(str(tmp_path))),
        encoder.preprocessing(random_weights.pixels(40)),
    )
    cut = Cut(encoder, 1)
    activations = jax.jit(cut.activations)(variables, images)
    ruined = {path: np.nan * value for path, value in cut.first_variables(variables).items()}
    rest = traverse_util.unflatten_dict(traverse_util.flatten_dict(variables) | ruined)
    whole = jax.jit(encoder.module.apply)(variables, images)
    assert ruined
    np.testing.assert_allclose(jax.jit(cut.apply)(rest, activations), whole, rtol=0, atol=2e-5)


def exported_model(name, tmp_path):
    """At the size for which its positions are stored, which transformers insists on."""
    weights = random_weights.write_model(tmp_path / "weights", MODELS[name])
    encoder = encoder_in(weights, size=48)
    head = {"kernel": random_weights.tensor("weight", (encoder.shapes().num_features, 2)), "bias": np.float32([1, 2])}
    variables = with_encoder({"params": {"head": head}}, encoder.pretrained(encoder.locate(str(weights))))
    write_export(model := Model(["a", "b"], 1, Network(encoder, Head(), variables, microbatch=1)), tmp_path / "export")
    return model


@pytest.mark.parametrize("name", [*PUBLISHED[:4], CLIP])
def test_an_export_holds_the_encoder_and_all_of_its_weights(name, tmp_path):
    network, loaded = exported_model(name, tmp_path).network, restore(tmp_path / "export").network
    assert loaded.encoder == network.encoder
    toys.assert_identical(loaded.variables["params"], network.variables["params"])
    assert (tmp_path / "export/config.json").exists() == (name in PUBLISHED)


@pytest.mark.skipif(not os.environ.get("CON2EM_TORCH_PYTHON"), reason="CON2EM_TORCH_PYTHON is not set")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_familys_library_gives_our_logits_from_an_export(name, tmp_path):
    model, picture = exported_model(name, tmp_path), tmp_path / "picture.png"
    Image.fromarray(random_weights.pixels(48)[0]).save(picture)
    command = [os.environ["CON2EM_TORCH_PYTHON"], toys.REPOSITORY / "tests/torch_peer.py", tmp_path / "export", picture]
    theirs = json.loads(subprocess.check_output(command))
    np.testing.assert_allclose(theirs["logits"], model.logits([model.load(picture)]), atol=1e-4)


def test_a_frozen_run_keeps_the_references_features_and_opens_without_its_weights(photos, tmp_path):
    name, weights, run = SIGLIP, tmp_path / "weights", tmp_path / "run"
    config = toys.config(photos, settings_for(weights, name) | {"model.frozen": True, "train.steps": 4}, "erm")
    summary = train(config, run)
    shutil.rmtree(weights)

    assert train(config, run) == summary
    assert evaluate(run).items() >= summary.items()
    model, pixels = restore(export(run, jax=True)), random_weights.pixels(40)
    logits, features = model.network.logits_and_features([model.load(Image.fromarray(image)) for image in pixels])
    np.testing.assert_allclose(features, MODELS[name]["features"], rtol=0, atol=2e-5)
    function = jax.export.deserialize(bytearray((run / "export/model.jax").read_bytes()))
    np.testing.assert_allclose(function.call(pixels), logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("vit", {"model_type": "swin"}, "'swin', which we lack. Choose from: resnet, convnext, vit, deit, dinov2"),
        ("vit", {"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}, "'mine', which we lack"),
        ("resnet34", {"architecture": "resnet34d"}, "'resnet34d', which we lack"),
        ("resnet34", {"model_args": {"output_stride": 8}}, "output_stride=8, which our resnet34 lacks"),
        ("resnet", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck=True"),
        ("vit", {"num_channels": 13}, "num_channels=13"),
        ("vit", {"hidden_act": "relu"}, "the activation 'relu'"),
        ("vit", {"hidden_size": "wide"}, "is not one of timm or transformers"),
        ("vit", {"num_hidden_layers": 1}, "it has no place for encoder.layer.1"),
        ("vit", {"patch_size": 48}, "at least 48 pixels"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(name, change, message, tmp_path):
    config = MODELS[name]["files"]["config.json"] | change
    (random_weights.write_model(tmp_path, MODELS[name]) / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        encoder_in(tmp_path).pretrained(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("tag", "head_bias", "activation"),
    [
        ("openai", 0, "quick_gelu"),
        ("metaclip_400m", 0, "quick_gelu"),
        ("laion2b", 0, "gelu"),
        ("openai_ft_in1k", 1, "gelu"),
        ("openai", 1, "gelu"),  # fine-tuned in timm, which keeps the tag
    ],
)
def test_timms_clip_gets_the_activation_that_its_weights_learned_with(tag, head_bias, activation, tmp_path):
    config = MODELS[CLIP]["files"]["config.json"]
    config = config | {"pretrained_cfg": config["pretrained_cfg"] | {"tag": tag}}
    (random_weights.write_model(tmp_path, MODELS[CLIP]) / "config.json").write_text(json.dumps(config))
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"head.bias": np.full_like(tensors["head.bias"], head_bias)}, tmp_path / "model.safetensors")
    assert encoder_in(tmp_path).module.activation == activation


def test_weights_without_a_config_or_in_a_pickle_are_refused(tmp_path):
    random_weights.write_model(tmp_path, MODELS["resnet34"])
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"holds 0 \.safetensors files.* pickle"):
        describe(str(tmp_path))
    (tmp_path / "config.json").unlink()
    with pytest.raises(UserError, match=r"no config\.json beside them"):
        describe(str(tmp_path))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients_are_jaxs(causal):
    *qkv, weights = np.random.default_rng(0).standard_normal((4, 2, 5, 3, 4), np.float32)

    def with_gradients(attend):
        value, pull = jax.vjp(attend, *qkv)
        return value, pull(weights)

    ours = jax.jit(lambda: with_gradients(lambda *qkv: attention.attend(*qkv, causal)))()
    theirs = jax.jit(lambda: with_gradients(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=causal)))()
    toys.assert_close(ours, theirs, 1e-5)


def test_the_product_in_bfloat16_has_the_usual_gradients():
    x, kernel = (np.arange(np.prod(shape)).reshape(shape).astype(jnp.bfloat16) % 3 for shape in [(2, 5, 4), (4, 2)])
    found, expected = (
        jax.jit(jax.value_and_grad(lambda *both, product=product: product(*both)[1].sum(), (0, 1)))(x, kernel)
        for product in (ops.bfloat16_matmul, jnp.matmul)
    )
    toys.assert_identical(found, expected)  # small whole numbers are exact
