"""ResNets with frozen batch-norm statistics.

He, Zhang, Ren and Sun, *Deep Residual Learning for Image Recognition*, arXiv 1512.03385, in torchvision's variant,
where a bottleneck strides in its 3×3 convolution.
"""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from con2em_jax.models import ops
from con2em_jax.models.precision import as_activations, widen

_EPSILON = 1e-5
_HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


class ConvNorm(nn.Module):
    """A convolution, then batch norm with stored statistics: (x ∗ kernel − mean) / √(var + ε) · scale + bias.

    The result comes as two terms, a map `[N, H, W, features]` and a shift `[features]`, for the next ReLU to add.
    """

    features: int
    size: int
    stride: int = 1
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        shape = (self.features,)
        kernel = self.param("kernel", _HE_NORMAL, (self.size, self.size, x.shape[-1], *shape))
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32).value
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32).value
        gain = scale / jnp.sqrt(var + _EPSILON)
        # The gain can multiply the kernel or the output. Choose the smaller, for a batch of some sixteen images.
        if kernel.size < 16 * (x.shape[1] // self.stride) * (x.shape[2] // self.stride) * self.features:
            y = ops.conv(x, (kernel * gain).astype(x.dtype), self.stride)
        else:
            y = ops.conv(x, kernel.astype(x.dtype), self.stride) * gain
        return y.astype(x.dtype), bias - mean * gain


class Block(nn.Module):
    """relu(x + branch(x)), where the branch is two 3×3 convolutions or a 1×1, 3×3, 1×1 bottleneck.

    The branch's last scale starts at zero. Frozen statistics normalise nothing in a new network, so its activations
    would otherwise grow with every block.
    """

    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = 4 * self.width if self.bottleneck else self.width
        if self.bottleneck:
            y = ops.relu_of_sum(*ConvNorm(self.width, 1, name="conv1")(x))
            y = ops.relu_of_sum(*ConvNorm(self.width, 3, self.stride, name="conv2")(y))
            branch = ConvNorm(features, 1, initial_scale=0.0, name="conv3")(y)
        else:
            y = ops.relu_of_sum(*ConvNorm(self.width, 3, self.stride, name="conv1")(x))
            branch = ConvNorm(features, 3, initial_scale=0.0, name="conv2")(y)
        if self.stride == 1 and x.shape[-1] == features:
            return ops.relu_of_sum(*branch, x)
        return ops.relu_of_sum(*branch, *ConvNorm(features, 1, self.stride, name="shortcut")(x))


class ResNet(nn.Module):
    """Normalised images `[N, H, W, C]` to globally averaged features `[N, F]`, in at least float32.

    Attributes:
        depths: The number of blocks in each stage.
        bottleneck: Whether the blocks are bottlenecks (F = 2048) or plain (F = 512).
        dtype: The type of the activations. With float32, wider images keep their type.
    """

    depths: tuple[int, ...]
    bottleneck: bool
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Array, after_stage: Callable[[int, Array], Array] | None = None) -> Array:
        """`after_stage(i, x)` replaces the output `[N, H, W, C]` of stage i = 0, …, 3."""
        x, shift = ConvNorm(64, 7, 2, name="stem")(as_activations(images, self.dtype))
        x = ops.relu_of_sum(ops.max_pool(x), shift)  # pooling commutes with both, and leaves a quarter of the work
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride = 2 if stage > 0 and block == 0 else 1
                x = Block(64 * 2**stage, stride, self.bottleneck, name=f"stage{stage}_block{block}")(x)
            if after_stage is not None:
                x = after_stage(stage, x).astype(x.dtype)
        return widen(x).mean((1, 2))
