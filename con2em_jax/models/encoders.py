"""The encoders that a config can name."""

from collections.abc import Callable, Mapping
from functools import partial

import flax.linen as nn

from con2em_jax.errors import unknown_name
from con2em_jax.models.mnist import MnistNet
from con2em_jax.models.precision import DTYPES
from con2em_jax.models.resnet import ResNet

BACKBONES: Mapping[str, Callable[..., nn.Module]] = {
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
    "resnet18": partial(ResNet, depths=(2, 2, 2, 2), bottleneck=False),
    "mnist": MnistNet,
}


def create_encoder(backbone: str, dtype: str = "float32") -> nn.Module:
    """A module from normalised images `[N, H, W, C]` to features `[N, F]`, each image on its own.

    `dtype` is the type of the activations. Parameters are float32, and features at least that.
    """
    if backbone not in BACKBONES:
        raise unknown_name("model.backbone", backbone, BACKBONES)
    if dtype not in DTYPES:
        raise unknown_name("model.dtype", dtype, DTYPES)
    return BACKBONES[backbone](dtype=dtype)
