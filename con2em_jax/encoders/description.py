"""An encoder's description: its module, the input that it wants, its stages, and how its weights are named.

Nothing outside a family's own file knows one architecture from another.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from con2em_jax.config import user_code
from con2em_jax.encoders import user_encoder
from con2em_jax.encoders.naming import FLAX, Naming, Tensors, load_weights
from con2em_jax.encoders.outline import ANY_KEY, Outline, outline_of
from con2em_jax.encoders.precision import widen
from con2em_jax.encoders.weights import ModelFiles, locate_weights
from con2em_jax.runtime import programs

_SPREAD = 0.2  # of a middle layer's pooling weights about the centre, where a subject tends to be, as a share of a side
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Preprocessing(NamedTuple):
    """A whole picture is resized to `size` × `size`. The encoder gets as many of its channels as `mean` has entries."""

    size: int
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Turns uint8 pixels [..., 3] into the encoder's input, float32 [..., C]."""
        return self.standardise(pixels.astype(jnp.float32) / 255)

    def standardise(self, rgb: jax.Array) -> jax.Array:
        """Turns RGB values [..., 3] in [0, 1] into the encoder's input [..., C]."""
        return (rgb[..., : len(self.mean)] - jnp.array(self.mean, rgb.dtype)) / jnp.array(self.std, rgb.dtype)


class Published(NamedTuple):
    """What timm or transformers wants in a model's folder."""

    tensors: Tensors
    configs: dict[str, Any]  # the content of JSON files, by name


@dataclasses.dataclass(frozen=True)
class Family:
    """Describes encoders that share their code. The family's file holds one as `FAMILY`."""

    name: str
    module: Callable[..., nn.Module]  # takes an architecture's fields and `dtype`. It may have a `smallest_size`
    architectures: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # by `model.backbone`
    # These find an architecture's fields for `auto`. Each stands under a pattern for the `ModelFiles.kind`.
    readers: Mapping[str, Callable[[ModelFiles], dict[str, Any]]] = dataclasses.field(default_factory=dict)
    mean: Sequence[float] = IMAGENET_MEAN  # how its pretrained weights want RGB standardised, unless their files say
    std: Sequence[float] = IMAGENET_STD
    namings: Sequence[Naming] = ()  # the ways in which its weights are published. An export uses the first
    # Takes the classes and the tensors in that naming, and gives None if the library has no such architecture.
    publish: Callable[["Encoder", Sequence[str], Tensors], Published | None] | None = None


class Shapes(NamedTuple):
    """The sizes of an encoder's output and of its variables."""

    num_features: int
    variables: dict[str, Any]  # "params", and any frozen collections


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Holds all that is known of an encoder but the values of its weights."""

    name: str  # as `model.backbone` gives it, or for `auto` as the weights' config does
    module: Any  # from preprocessed images [n, H, W, C] to features [n, F], each image on its own
    preprocessing: Preprocessing
    family: Family | None = None  # None for a user's encoder
    is_layered: bool = False
    is_int8: bool = False  # whether onnxruntime runs it, with dense layers in integers. In JAX it is then float32

    @property
    def precision(self) -> str:
        """Its `model.dtype`."""
        return "int8" if self.is_int8 else self.module.dtype if self.family else "float32"

    def features(self, variables: Mapping[str, Any], images: jax.Array) -> jax.Array:
        """Encodes preprocessed images [n, H, W, C] to features [n, F].

        Layered features, which `fit` solves its heads on, join the last layer with the last stage but one, each at
        length 1. That stage keeps shapes and textures that the pretraining had no name for, and costs nothing more.
        """
        if not self.is_layered:
            return self.module.apply(variables, images)
        if not self.stage_widths:
            return unit(widen(self.module.apply(variables, images)))
        maps = []

        def keep(stage: int, x: jax.Array) -> jax.Array:
            maps.append(x)
            return x

        last = widen(self.module.apply(variables, images, after_stage=keep))
        middle = _pooled(widen(maps[max(len(maps) - 2, 0)]))
        return jnp.concatenate([unit(last), unit(middle)], axis=1)

    def blank_image(self, extra_channels: int = 0) -> np.ndarray:
        """Makes an input [1, H, W, C] of zeros, to initialise or trace the module with."""
        size, mean, _ = self.preprocessing
        return np.zeros((1, size, size, len(mean) + extra_channels), np.float32)

    def shapes(self, extra_channels: int = 0) -> Shapes:
        """Traces the module without computing anything, and explains a faulty module of a user's."""
        image = self.blank_image(extra_channels)
        with user_code.blaming(Path(self.name)):
            features, variables = jax.eval_shape(self.module.init_with_output, ANY_KEY, image)
            if self.family is None:
                user_encoder.check(self.module, variables, image, self.name)
        return Shapes(features.shape[-1], variables)

    @property
    def stage_widths(self) -> tuple[int, ...]:
        """The channels of each map that the module hands to `after_stage`. Empty if it takes no such argument."""
        return self.outline.stage_widths

    @functools.cached_property
    def outline(self) -> Outline:
        """The stage and the layer of each parameter."""
        with user_code.blaming(Path(self.name)):
            return outline_of(self.module, self.blank_image(), self.name)

    def with_compiler_options(self, program: Callable[..., Any]) -> Callable[..., Any]:
        """Gives a `program` that is mostly this encoder's forward pass the compiler options that are fastest for it."""
        if getattr(self.module, "wants_plain_products", False) and jax.default_backend() == "cpu":
            return programs.shared(jax.jit, program, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})
        return program

    def locate(self, weights: str) -> Path:
        """Finds the file that `model.weights` stands for."""
        return locate_weights(weights, any_format=self._has_user_loader)

    def pretrained(self, path: Path) -> dict[str, Any]:
        """Reads the encoder's variables from the file that `locate` found."""
        if self._has_user_loader:
            return user_encoder.load_weights(self.name, path, self.shapes().variables)
        return load_weights(path, self.shapes().variables, self.family.namings if self.family else [FLAX])

    @property
    def _has_user_loader(self) -> bool:
        return self.family is None and "load_weights" in user_code.definitions(self.name, "ENCODER")

    def as_json(self) -> dict[str, Any]:
        """Describes the encoder for `catalog.from_json`. Of a user's encoder it describes only the preprocessing."""
        content: dict[str, Any] = {}
        if self.family:
            fields = [field.name for field in dataclasses.fields(self.module) if field.name not in ("name", "parent")]
            architecture = {name: getattr(self.module, name) for name in fields}
            content = {"name": self.name, "family": self.family.name, "architecture": architecture}
        content["preprocessing"] = self.preprocessing._asdict()
        # Only those that hold are written, since this names the feature stores.
        return content | {name: True for name, holds in [("layered", self.is_layered), ("int8", self.is_int8)] if holds}


def for_transformers(
    encoder: Encoder, classes: Sequence[str], tensors: Tensors, title: str, architecture: Mapping[str, Any]
) -> Published:
    """Adds the configs of transformers' class `{title}ForImageClassification`, whose `model_type` is the family."""
    assert encoder.family
    size, mean, std = encoder.preprocessing
    config = {
        "model_type": encoder.family.name,
        "architectures": [f"{title}ForImageClassification"],
        **architecture,
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
    }
    preprocessing = {
        "image_processor_type": "BitImageProcessor",
        "size": {"height": size, "width": size},
        "resample": 2,  # bilinear
        "do_center_crop": False,
        "image_mean": mean,
        "image_std": std,
    }
    return Published(tensors, {"config.json": config, "preprocessor_config.json": preprocessing})


def _pooled(x: jax.Array) -> jax.Array:
    """Pools [n, H, W, C] to [n, C]. Places are standardised first, since a transformer has a few of outsize length."""
    x = unit(x - x.mean(axis=3, keepdims=True))
    from_centre = [(np.arange(side) + 0.5) / side - 0.5 for side in x.shape[1:3]]
    down, across = (np.exp(-0.5 * (distance / _SPREAD) ** 2) for distance in from_centre)
    return jnp.sum(x * np.outer(down, across)[..., None].astype(x.dtype), axis=(1, 2))


def unit(x: jax.Array) -> jax.Array:
    """Scales each vector of x [..., F] to length 1. A vector of zeros stays as it is."""
    return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))
