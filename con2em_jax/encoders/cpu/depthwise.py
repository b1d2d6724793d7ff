"""Depthwise convolution on a CPU as sums of shifted maps, which is many times faster than XLA's own.

With x padded by ⌊k/2⌋ zeros, y[h, w] = Σ_ab x[h + a, w + b]·K[a, b] in each channel.
"""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from con2em_jax.encoders.precision import widen
from con2em_jax.runtime.fusion import unfused


def conv(x: Array, kernel: Array) -> Array:
    """Computes `ops.depthwise_conv`."""
    _, height, width, _ = x.shape

    def sum_of_shifts(padded: Array, kernel: Array) -> Array:
        shifts = itertools.product(range(len(kernel)), repeat=2)
        terms = (padded[:, a : a + height, b : b + width] * kernel[a, b, 0] for a, b in shifts)
        return jnp.asarray(sum(terms), x.dtype)

    return unfused(sum_of_shifts, _padded(x, len(kernel)), widen(kernel))


def gradients(x: Array, kernel: Array, dy: Array) -> tuple[Array, Array]:
    """Computes the gradients for `x` and `kernel`, given the gradient `dy` for `conv(x, kernel)`."""
    (count, height, width, channels), size = x.shape, len(kernel)
    padded = _padded(x, size)

    def add_pixel(totals: Array, pixel: Array) -> tuple[Array, None]:
        """Adds one output pixel's patch, times its gradient. XLA vectorises that, but not a sum over the pixels."""
        corner = (jnp.zeros_like(pixel), *jnp.divmod(pixel, width), jnp.zeros_like(pixel))
        patch = lax.dynamic_slice(padded, corner, totals.shape)
        return totals + patch * lax.dynamic_slice(dy, corner, (count, 1, 1, channels)), None

    nothing = jnp.zeros((count, size, size, channels), padded.dtype)
    by_image, _ = lax.scan(add_pixel, nothing, jnp.arange(height * width))
    return conv(dy, kernel[::-1, ::-1]), by_image.sum(axis=0).reshape(kernel.shape).astype(kernel.dtype)


def _padded(x: Array, size: int) -> Array:
    margins = (size // 2, size // 2)
    return unfused(lambda x: jnp.pad(widen(x), ((0, 0), margins, margins, (0, 0))), x)
