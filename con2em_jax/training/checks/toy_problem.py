"""The toy problem: pictures whose class is the channel that is brighter at the top. Each domain has its tint."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base.errors import unknown_name
from con2em_jax.config.defaults import flatten
from con2em_jax.methods import find_method
from con2em_jax.training.checks import toy_encoder
from con2em_jax.training.configure import load_config, validate

Batches = list[tuple[np.ndarray, np.ndarray]]  # for each step, images [N, B, H, W, C] and labels [N, B]
CLASSES, SIDE, RATE = 3, 8, 0.03
_WAITS = {"method.warmup": 3, "train.warmup": 3, "train.head_first": 3, "train.average_start": 40}  # at most
_SETTINGS = {
    "data.root": "unused",
    "data.image_size": SIDE,
    "model.backbone": toy_encoder.__file__,
    "model.weights": "none",
    "model.teacher": "none",
    "model.dtype": "float32",
    "model.dropout": 0.1,
    "model.frozen": False,
    "model.frozen_stages": 0,
    "train.steps": 5000,  # of which only a few are taken
    "train.learning_rate": RATE,
    "train.microbatch": 0,
    "train.average": "none",
}


def toy_config(name: str, overrides: Mapping[str, Any]) -> ConfigDict:
    """Makes the method's config for a folder of photos, with what the toy needs in place of ResNet-50's settings."""
    method, usual = find_method(name), flatten(load_config(f"folder:{name}"))
    allowed = [*(f"method.{key}" for key in method.settings), "train.batch_size", "train.learning_rate"]
    if unknown := sorted(overrides.keys() - allowed):
        raise unknown_name("setting for check-method", unknown[0], allowed)
    waits = {key: min(usual[key], most) for key, most in _WAITS.items() if key in usual}
    # A batch that splits evenly into neither halves nor thirds brings out faults of padding and rounding.
    batch_size = next(size for size in itertools.count(max(method.min_batch_size, 5)) if size % 2 and size % 3)
    return validate(load_config(f"folder:{name}", _SETTINGS | waits | {"train.batch_size": batch_size, **overrides}))


def any_classes(steps: int, shape: tuple[int, int], seed: int = 0) -> Batches:
    """Makes batches [N, B] with random labels, so that a domain's batch often lacks a class."""
    return _pictures(np.random.default_rng(seed).integers(CLASSES, size=(steps, *shape)), seed)


def every_class(steps: int, shape: tuple[int, int]) -> Batches:
    """Makes batches [N, B] in which each domain has all classes."""
    labels = np.arange(steps * shape[0] * shape[1]).reshape(steps, *shape) % CLASSES
    return _pictures(np.random.default_rng(0).permuted(labels, axis=2), 0)


def lacking_a_class(steps: int, shape: tuple[int, int]) -> Batches:
    """Makes batches [N, B] that lack classes in three ways."""
    labels = np.stack([labels for _, labels in every_class(steps, shape)])
    labels[:, 0] = np.maximum(labels[:, 0], 1)  # the first domain never has class 0
    labels[0] = np.maximum(labels[0], 1)  # in the first step, no domain has it
    labels[1, 0] = 1  # in the second step, the first domain has one class only
    return _pictures(labels, 0)


def _pictures(labels: np.ndarray, seed: int) -> Batches:
    colours, slope = np.eye(CLASSES), np.linspace(2, -2, SIDE)[:, None, None]
    images = np.random.default_rng([seed, 1]).normal(0, 0.3, (*labels.shape, SIDE, SIDE, CLASSES))
    images += 0.3 * colours[np.arange(labels.shape[1]) % CLASSES][:, None, None, None]
    images += colours[labels][..., None, None, :] * slope
    return list(zip(images, labels.astype(np.int32), strict=True))
