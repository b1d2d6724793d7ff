"""The layers that every transformer shares, for images or for text, and the patches and stages of those for images.

Vaswani et al., *Attention Is All You Need*, arXiv 1706.03762, with each norm before its branch.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from con2em_jax.base.errors import UserError
from con2em_jax.encoders import ops
from con2em_jax.encoders.attention import attend
from con2em_jax.encoders.outline import AfterStage
from con2em_jax.encoders.precision import as_activations

NORMAL = nn.initializers.truncated_normal(0.02)
# By their names in transformers, but for "swiglu", which halves the width.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": ops.gelu,
    "gelu_pytorch_tanh": ops.tanh_gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "swiglu": lambda x: nn.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
}


def dense(x: Array, width: int, name: str, use_bias: bool = True) -> Array:
    """Applies a new dense layer of the calling module, from `[..., C]` to `[..., width]` in the type of `x`."""
    product = (lambda x, kernel, *_, **__: ops.bfloat16_matmul(x, kernel)) if x.dtype == "bfloat16" else None
    return nn.Dense(width, use_bias, kernel_init=NORMAL, dtype=x.dtype, dot_general=product, name=name)(x)


class LayerNorm(nn.Module):
    """Normalises the last axis, in the type of its input."""

    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        return ops.layer_norm(x, scale, bias, self.epsilon)


def layer_norm(x: Array, epsilon: float, name: str) -> Array:
    """Applies a new layer norm of the calling module."""
    return LayerNorm(epsilon, name=name)(x)


def attention(queries: Array, x: Array, head_width: int, qkv_bias: bool = True, causal: bool = False) -> Array:
    """Lets the `queries` `[n, Q, C]` attend to the tokens `x` `[n, T, C]`, and returns `[n, Q, C]`."""
    width = x.shape[-1]

    def heads(tokens: Array, name: str) -> Array:
        return dense(tokens, width, name, qkv_bias).reshape(*tokens.shape[:2], -1, head_width)

    gathered = attend(heads(queries, "query"), heads(x, "key"), heads(x, "value"), causal)
    return dense(gathered.reshape(queries.shape), width, "output")


def mlp(x: Array, ratio: float, activation: str) -> Array:
    """Maps `[..., C]` to the same shape, through `ratio`·C hidden units."""
    hidden = round(ratio * x.shape[-1]) * (2 if activation == "swiglu" else 1)
    return dense(ACTIVATIONS[activation](dense(x, hidden, "fc1")), x.shape[-1], "fc2")


class TransformerBlock(nn.Module):
    """Computes x ← x + γ₁·attention(norm(x)), then x ← x + γ₂·MLP(norm(x)), on tokens `[n, T, C]`."""

    head_width: int
    mlp_ratio: float
    activation: str
    epsilon: float
    layer_scale: bool
    qkv_bias: bool
    causal: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def scaled(y: Array, name: str) -> Array:
            return self.param(name, nn.initializers.ones, y.shape[-1:]).astype(y.dtype) * y if self.layer_scale else y

        y = layer_norm(x, self.epsilon, "norm1")
        x = x + scaled(attention(y, y, self.head_width, self.qkv_bias, self.causal), "scale1")
        y = layer_norm(x, self.epsilon, "norm2")
        return x + scaled(mlp(y, self.mlp_ratio, self.activation), "scale2")


class Transformer(nn.Module):
    """The base of a tower, whose compact `__call__` embeds its input, runs `blocks`, and pools.

    Exports store these fields, and older ones lack some. So their defaults must stay.
    """

    width: int
    depth: int = 12
    head_width: int = 64
    mlp_ratio: float = 4
    activation: str = "gelu"
    epsilon: float = 1e-6
    layer_scale: bool = False  # whether the blocks learn γ₁ and γ₂
    qkv_bias: bool = True
    dtype: str = "float32"  # of the activations

    @property
    def wants_plain_products(self) -> bool:
        """Whether a CPU runs it faster without XLA's YNNPACK fusions, which slow wide float32 products by a fifth."""
        return self.dtype == "float32"

    def blocks(self, x: Array, indices: Iterable[int], causal: bool = False) -> Array:
        """Passes tokens `[n, T, width]` through these blocks. If `causal`, no token sees a later one."""
        options = (self.head_width, self.mlp_ratio, self.activation, self.epsilon, self.layer_scale, self.qkv_bias)
        for index in indices:
            x = TransformerBlock(*options, causal, name=f"block{index}")(x)
        return x


class VisionTransformer(Transformer):
    """The base of ViT, DINOv2, CLIP and SigLIP. Pixels beyond the last whole patch are left out."""

    patch: int = 16  # its side, in pixels
    grid: int = 14  # the patches along a side for which positions are stored. Other sizes interpolate them
    antialias: bool = False  # whether they do so as Pillow does, rather than as PyTorch does by default

    @property
    def smallest_size(self) -> int:
        """The side of the smallest image, which is one patch."""
        return self.patch

    def embed(self, images: Array, leading: tuple[str, ...] = (), use_bias: bool = True) -> Array:
        """Turns images into tokens `[n, T, width]` with their positions: the `leading` learned ones, then patches."""
        kernel = self.param("patch_kernel", NORMAL, (self.patch, self.patch, images.shape[3], self.width))
        bias = self.param("patch_bias", nn.initializers.zeros, (self.width,)) if use_bias else 0
        tokens = [self.param(name, NORMAL, (1, 1, self.width)) for name in leading]
        positions = self.param("positions", NORMAL, (1, len(leading) + self.grid**2, self.width))

        x = ops.patch_conv(as_activations(images, self.dtype), kernel)
        count, rows, columns, _ = x.shape
        stored_grid = positions[0, len(leading) :].reshape(self.grid, self.grid, self.width)
        x += (bias + self._resized(stored_grid, rows, columns)).astype(x.dtype)
        first = [
            jnp.broadcast_to(token + positions[:, index], (count, 1, self.width)).astype(x.dtype)
            for index, token in enumerate(tokens)
        ]
        return jnp.concatenate([*first, x.reshape(count, rows * columns, self.width)], axis=1)

    def stages(self, x: Array, images: Array, after_stage: AfterStage | None) -> Array:
        """Runs all blocks. After quarter i, `after_stage(i, x)` replaces the patches `[n, rows, columns, width]`."""
        count, rows, columns = images.shape[0], images.shape[1] // self.patch, images.shape[2] // self.patch
        first_patch = x.shape[1] - rows * columns
        bounds = [math.ceil(quarter * self.depth / 4) for quarter in range(5)]
        for stage in range(4):
            x = self.blocks(x, range(bounds[stage], bounds[stage + 1]))
            if after_stage is not None:
                changed = after_stage(stage, x[:, first_patch:].reshape(count, rows, columns, self.width))
                x = jnp.concatenate([x[:, :first_patch], changed.reshape(count, -1, self.width).astype(x.dtype)], 1)
        return x

    def _resized(self, grid: Array, rows: int, columns: int) -> Array:
        if self.antialias:
            return jax.image.resize(grid, (rows, columns, self.width), "bicubic")
        down, across = bicubic(self.grid, rows), bicubic(self.grid, columns)
        return jnp.einsum("hi,wj,ijc->hwc", down, across, grid, precision="highest")


def bicubic(old: int, new: int) -> np.ndarray:
    """Makes the matrix `[new, old]` of PyTorch's bicubic resizing: Keys's kernel with a = −¾, where JAX's has −½."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    d = np.abs(centres - taps)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[np.clip(taps, 0, old - 1).astype(int)]).astype(np.float32)


def transformer_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the fields of `Transformer` from a tower's config, with what transformers assumes where that is silent."""
    width, activation = config.get("hidden_size", 768), config.get("hidden_act", "gelu")
    if activation not in ACTIVATIONS:
        raise UserError(f"The weights need the activation {activation!r}. Choose some with {', '.join(ACTIVATIONS)}.")
    return {
        "width": width,
        "depth": config.get("num_hidden_layers", 12),
        "head_width": width // config.get("num_attention_heads", 12),
        "mlp_ratio": config.get("intermediate_size", 3072) / width,
        "activation": activation,
        "epsilon": config.get("layer_norm_eps", 1e-6),
        "qkv_bias": config.get("qkv_bias", True),
    }


def vision_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the fields of `VisionTransformer` from a tower's config in transformers."""
    patch = config.get("patch_size", 16)
    return transformer_fields(config) | {"patch": patch, "grid": config.get("image_size", 224) // patch}


def vision_config(module: VisionTransformer) -> dict[str, Any]:
    """Writes a module's config for transformers, without the MLP's width, which each family names differently."""
    return {
        "hidden_size": module.width,
        "num_hidden_layers": module.depth,
        "num_attention_heads": module.width // module.head_width,
        "hidden_act": module.activation,
        "layer_norm_eps": module.epsilon,
        "qkv_bias": module.qkv_bias,
        "patch_size": module.patch,
        "image_size": module.patch * module.grid,
    }
