"""Convolution and pooling."""

import flax.linen as nn
import jax
from jax import Array, lax


def conv(x: Array, kernel: Array, stride: int = 1) -> Array:
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def max_pool(x: jax.Array) -> Array:
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
