"""A model as the files that timm loads, for a ResNet, or that transformers loads, for DINOv2."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from con2em_jax.data.colour import IMAGENET_MEAN, IMAGENET_STD
from con2em_jax.evaluation.restored import Restored
from con2em_jax.models import dinov2, naming
from con2em_jax.models.resnet import ResNet

WEIGHTS = "model.safetensors"


def torch_files(model: Restored) -> dict[str, str | bytes]:
    """By file name. Empty unless the model is a head on one of their architectures."""
    if model.method.predict or model.config.data.inputs != "imagenet" or not model.has_our_encoder:
        return {}
    if isinstance(model.encoder, ResNet):
        return _timm(model)
    return _transformers(model, model.encoder) if isinstance(model.encoder, dinov2.Dinov2) else {}


def _timm(model: Restored) -> dict[str, str | bytes]:
    tensors = _tensors(model, naming.timm_resnet_name, "fc")
    counters = [name.replace("running_mean", "num_batches_tracked") for name in tensors if "running_mean" in name]
    size, count = model.config.data.image_size, len(model.classes)
    preprocessing = {
        "input_size": [3, size, size],
        "interpolation": "bilinear",
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
    }
    config = {
        "architecture": model.config.model.backbone,
        "num_classes": count,
        "label_names": model.classes,
        "pretrained_cfg": {**preprocessing, "num_classes": count, "first_conv": "conv1", "classifier": "fc"},
    }
    return {WEIGHTS: _saved(tensors | dict.fromkeys(counters, np.zeros((), np.int64))), "config.json": _json(config)}


def _transformers(model: Restored, encoder: dinov2.Dinov2) -> dict[str, str | bytes]:
    tensors = _tensors(model, lambda *key: f"dinov2.{naming.dinov2_name(*key)}", "classifier")
    tensors["dinov2.embeddings.mask_token"] = np.zeros((1, encoder.width), np.float32)  # only pretraining uses it
    config = {
        "model_type": "dinov2",
        "architectures": ["Dinov2ForImageClassification"],
        "hidden_size": encoder.width,
        "num_hidden_layers": encoder.depth,
        "num_attention_heads": encoder.width // dinov2.HEAD_WIDTH,
        "patch_size": dinov2.PATCH,
        "image_size": dinov2.PATCH * dinov2.GRID,
        "layer_norm_eps": dinov2.EPSILON,
        "id2label": dict(enumerate(model.classes)),
        "label2id": {name: index for index, name in enumerate(model.classes)},
    }
    preprocessing = {
        "image_processor_type": "BitImageProcessor",
        "size": dict.fromkeys(("height", "width"), model.config.data.image_size),
        "resample": 2,  # bilinear
        "do_center_crop": False,
        "image_mean": IMAGENET_MEAN,
        "image_std": IMAGENET_STD,
    }
    return {WEIGHTS: _saved(tensors), "config.json": _json(config), "preprocessor_config.json": _json(preprocessing)}


def _tensors(model: Restored, name_of: Callable[..., str], head_name: str) -> dict[str, np.ndarray]:
    """The temperature is folded into the head, so that their softmax is calibrated too."""
    head = model.variables["params"]["head"]
    encoder = traverse_util.flatten_dict(model.encoder_variables)
    return {name_of(*key[1:]): naming.to_torch(array) for key, array in encoder.items()} | {
        f"{head_name}.weight": naming.to_torch(head["kernel"]) / model.temperature,
        f"{head_name}.bias": head["bias"] / model.temperature,
    }


def _saved(tensors: dict[str, np.ndarray]) -> bytes:
    in_order = {name: np.array(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(in_order, metadata={"format": "pt"})


def _json(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"
