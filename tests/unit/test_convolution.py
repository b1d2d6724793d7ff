"""The CPU's convolution and pooling against XLA's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from con2em_jax.encoders import ops, pooling
from con2em_jax.encoders.cpu import winograd

# height, width, channels in, channels out, kernel size, stride
WINOGRAD = [(8, 8, 32, 32, 3, 1), (7, 13, 48, 32, 3, 1), (3, 5, 32, 40, 3, 1)]
PATCHES = [
    (16, 13, 3, 8, 7, 2),
    (2, 1, 3, 8, 7, 2),
    (9, 8, 1, 32, 3, 1),
    (2, 1, 32, 32, 3, 1),
    (8, 7, 32, 40, 3, 2),
    (1, 1, 8, 4, 3, 2),
    (5, 4, 8, 4, 1, 1),
    (7, 8, 4, 8, 1, 2),
]


def normal(seed, shape, dtype):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def value_and_gradients(function, *inputs):
    @jax.jit
    def run(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, *pull_back(normal(0, y.shape, np.float32).astype(y.dtype))

    return run(*inputs)


def assert_conv_matches(case, dtype, tolerance):
    """The tolerance is relative to each result's largest entry."""
    height, width, channels, features, size, stride = case
    x, kernel = normal(1, (3, height, width, channels), dtype), normal(2, (size, size, channels, features), dtype)
    assert winograd.suits(x, kernel, stride) == (case in WINOGRAD)
    ours = value_and_gradients(lambda x, kernel: ops.conv(x, kernel, stride), x, kernel)
    native = value_and_gradients(partial(ops.native_conv, stride=stride), x, kernel)
    for actual, expected in zip(ours, native, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, dtype)
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("case", WINOGRAD + PATCHES, ids=str)
def test_conv_matches_native_in_float64(case):
    with jax.enable_x64():
        assert_conv_matches(case, np.float64, 1e-12)


@pytest.mark.parametrize("case", [WINOGRAD[1], PATCHES[4]], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
@pytest.mark.usefixtures("optimised")
def test_conv_matches_native_in_lower_precision(case, dtype, tolerance):
    assert_conv_matches(case, dtype, tolerance)


@pytest.mark.parametrize("size", [(8, 8), (7, 10), (2, 3), (1, 1)], ids=str)
def test_max_pool_matches_native_also_at_ties(size):
    x = jnp.round(normal(1, (3, *size, 5), np.float32)) - 1  # whole numbers tie, and negative ones expose the padding
    (y, dx), (native_y, native_dx) = (
        value_and_gradients(pooling.max_pool, x),
        value_and_gradients(pooling.native_max_pool, x),
    )
    np.testing.assert_array_equal(y, native_y)
    np.testing.assert_allclose(dx, native_dx, rtol=0, atol=1e-6)

    def as_on_a_gpu(x, y):
        winners = pooling._winners(pooling._pad(x), y)
        return pooling._route_by_padding(winners, normal(0, y.shape, np.float32), x.shape)

    np.testing.assert_allclose(jax.jit(as_on_a_gpu)(x, y), native_dx, rtol=0, atol=1e-6)


def test_gradients_pass_through_map_and_checkpoint():
    x, kernel = normal(1, (2, 2, 6, 6, 32), np.float32), normal(2, (3, 3, 32, 32), np.float32)

    def gradient(conv, pool):
        def loss(kernel):
            return jax.lax.map(jax.checkpoint(lambda x: pool(conv(x, kernel, 1))), x).mean()

        return jax.jit(jax.grad(loss))(kernel)

    expected = gradient(ops.native_conv, pooling.native_max_pool)
    np.testing.assert_allclose(gradient(ops.conv, pooling.max_pool), expected, rtol=0, atol=1e-6)


def test_relu_of_sum_matches_relu():
    terms = normal(1, (2, 3, 3, 4), np.float32), normal(2, (4,), np.float32), normal(3, (2, 3, 3, 4), np.float32)
    plain = value_and_gradients(lambda x, shift, shortcut: jax.nn.relu(x + shift + shortcut), *terms)
    for actual, expected in zip(value_and_gradients(ops.relu_of_sum, *terms), plain, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("size", "side"), [((4, 4), 7), ((9, 6), 7), ((1, 2), 7), ((5, 8), 3)], ids=str)
def test_depthwise_conv_matches_native(size, side):
    with jax.enable_x64():
        x, kernel = normal(1, (3, *size, 5), np.float64), normal(2, (side, side, 1, 5), np.float64)
        ours, native = (
            value_and_gradients(conv, x, kernel) for conv in (ops.depthwise_conv, ops.native_depthwise_conv)
        )
    for actual, expected in zip(ours, native, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12, strict=True)
