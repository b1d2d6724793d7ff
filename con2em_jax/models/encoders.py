"""The encoders that a config can name."""

from collections.abc import Callable, Mapping
from functools import partial

import flax.linen as nn
import jax

from con2em_jax import user_code
from con2em_jax.errors import UserError, unknown_name
from con2em_jax.models.dinov2 import Dinov2
from con2em_jax.models.mnist import MnistNet
from con2em_jax.models.precision import DTYPES
from con2em_jax.models.resnet import ResNet

BACKBONES: Mapping[str, Callable[..., nn.Module]] = {
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
    "resnet18": partial(ResNet, depths=(2, 2, 2, 2), bottleneck=False),
    "dinov2_small": partial(Dinov2, width=384),
    "dinov2_base": partial(Dinov2, width=768),
    "mnist": MnistNet,
}


class Given(nn.Module):
    """Stands in for a frozen encoder, whose features are at hand."""

    def __call__(self, features: jax.Array) -> jax.Array:
        return features


def create_encoder(backbone: str, dtype: str = "float32") -> nn.Module:
    """A module from normalised images `[N, H, W, C]` to features `[N, F]`, each image on its own.

    `backbone` is one of ours, or a file that defines `ENCODER`. `dtype` is the type of the activations. Parameters are
    float32, and features at least that.
    """
    if dtype not in DTYPES:
        raise unknown_name("model.dtype", dtype, DTYPES)
    if user_code.is_file(backbone):
        if dtype != "float32":
            raise UserError(f"model.dtype cannot reach into {backbone}. Leave it at float32, and set the type there.")
        return user_code.definition(backbone, "ENCODER", nn.Module)
    if backbone not in BACKBONES:
        raise unknown_name("model.backbone", backbone, BACKBONES)
    return BACKBONES[backbone](dtype=dtype)
