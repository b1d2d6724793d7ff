"""Products, pooling and activations: XLA's own on accelerators, and faster equivalents on a CPU.

The choice is made when a program is lowered, for values and gradients alike, so a GPU's program holds nothing of the
`cpu` package. Only reverse-mode derivatives are defined.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from con2em_jax.encoders.cpu import convolution, depthwise, kernels
from con2em_jax.encoders.precision import widen
from con2em_jax.onnx.tracing import as_one_operator
from con2em_jax.runtime.fusion import unfused


def laid_out(x: Array) -> Array:
    """Returns `x`, but has a GPU put it and its gradient in memory as they are shaped.

    XLA would otherwise fuse a transpose on one side into the product on the other, and fail to tile that.
    """

    def behind_barrier(x: Array) -> Array:
        return lax.optimization_barrier(x.ravel()).reshape(x.shape)

    return lax.platform_dependent(x, cuda=behind_barrier, default=lambda x: x)


def native_conv(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves `[n, H, W, C]` with `[k, k, C, O]` as `conv` does, but always with XLA's convolution."""
    padding = [(len(kernel) // 2,) * 2] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def native_depthwise_conv(x: Array, kernel: Array) -> Array:
    """Convolves as `depthwise_conv` does, but always with XLA's convolution."""
    numbers, channels = ("NHWC", "HWIO", "NHWC"), x.shape[-1]
    x = laid_out(x)  # in float32 a GPU may convolve with the channels first, so there is a transpose on either side
    y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=channels)
    return laid_out(y)


def patch_conv(x: Array, kernel: Array) -> Array:
    """Convolves `[n, H, W, C]` with `[p, p, C, O]` at stride p. Pixels beyond the last whole patch are left out."""
    count, side = x.shape[0], len(kernel)
    rows, columns = x.shape[1] // side, x.shape[2] // side
    patches = x[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side, x.shape[3])
    return jnp.einsum("nhpwqc,pqco->nhwo", patches, kernel.astype(x.dtype))


@as_one_operator
def gelu(x: Array) -> Array:
    """Computes x·Φ(x) by erf, as in PyTorch. JAX's takes erfc, which costs a CPU four times as much."""
    return (0.5 * widen(x) * (1 + lax.erf(widen(x) * 0.5**0.5))).astype(x.dtype)


@as_one_operator
def tanh_gelu(x: Array) -> Array:
    """Computes GELU's approximation by tanh."""
    return nn.gelu(x, approximate=True)


@as_one_operator
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Any:
    """Normalises the last axis, in the type of `x`."""
    return nn.LayerNorm(epsilon, dtype=x.dtype).apply({"params": {"scale": scale, "bias": bias}}, x)


# Each function below is under `jit` so that layers of the same shape are traced once.


@partial(jax.custom_vjp, nondiff_argnums=(2,))
@partial(jax.jit, static_argnums=2)
def conv(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves `[n, H, W, C]` with `[k, k, C, O]` to `[n, ⌈H/stride⌉, ⌈W/stride⌉, O]`.

    k is odd, and each side is padded with ⌊k/2⌋ zeros, as in PyTorch's ResNets. Both arrays have the same type.
    """
    if jax.export.is_symbolic_dim(x.shape[0]):  # an export, for which the CPU's index tables can't be made
        return native_conv(x, kernel, stride)
    return lax.platform_dependent(
        x, kernel, cpu=partial(convolution.conv, stride=stride), default=partial(native_conv, stride=stride)
    )


def _conv_forward(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return conv(x, kernel, stride), (x, kernel)  # the inputs alone, since patches would take many times the memory


@partial(jax.jit, static_argnums=0)
def _conv_backward(stride: int, inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    native = partial(_native_gradients, partial(native_conv, stride=stride))
    return lax.platform_dependent(*inputs, dy, cpu=partial(convolution.gradients, stride=stride), default=native)


def _native_gradients(convolve: Callable[[Array, Array], Array], x: Array, kernel: Array, dy: Array) -> Any:
    return jax.vjp(convolve, x, kernel)[1](dy)


conv.defvjp(_conv_forward, _conv_backward)


@jax.custom_vjp
@jax.jit
def depthwise_conv(x: Array, kernel: Array) -> Array:
    """Convolves each channel of `[n, H, W, C]` with its own kernel of `[k, k, 1, C]`, and keeps the shape."""
    if jax.export.is_symbolic_dim(x.shape[0]):  # an export, which holds the plain mathematics alone
        return native_depthwise_conv(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=depthwise.conv, default=native_depthwise_conv)


@jax.jit
def _depthwise_backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    native = partial(_native_gradients, native_depthwise_conv)
    return lax.platform_dependent(*inputs, dy, cpu=depthwise.gradients, default=native)


depthwise_conv.defvjp(lambda x, kernel: (depthwise_conv(x, kernel), (x, kernel)), _depthwise_backward)


@jax.custom_jvp
@jax.jit
def bfloat16_matmul(x: Array, kernel: Array) -> Array:
    """Computes `x @ kernel` in bfloat16. XLA uses a CPU's units for that only if it is asked for a float32 result."""

    def on_cpu(x: Array, kernel: Array) -> Array:
        return kernels.product("...i,io->...o", x, kernel).astype(x.dtype)

    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=jnp.matmul)


bfloat16_matmul.defjvps(lambda dx, _, x, kernel: dx @ kernel, lambda dkernel, _, x, kernel: x @ dkernel)


@jax.custom_jvp
@jax.jit
def relu_of_sum(first: Array, *others: Array) -> Array:
    """Computes max(first + Σ others, 0), in the shape and type of `first`.

    The gradient needs only the result, which the next layer keeps anyway. Left to itself, XLA's CPU compiler keeps the
    terms as well, and adds them up again wherever the result is used.
    """

    def rectify(first: Array, *others: Array) -> Array:
        return jnp.maximum(sum(others, first), 0).astype(first.dtype)

    return lax.platform_dependent(first, *others, cpu=partial(unfused, rectify), default=rectify)


@relu_of_sum.defjvp
def _relu_of_sum_derivative(terms: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    y = relu_of_sum(*terms)
    # XLA would turn y > 0 into a test of the sum, and so keep that in memory too.
    return y, jnp.where(y != 0, sum(tangents[1:], tangents[0]), 0).astype(y.dtype)
