"""Attention: cuDNN's fused kernel where it applies, and plain products elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from con2em_jax.encoders.ops import laid_out
from con2em_jax.encoders.precision import widen
from con2em_jax.onnx.tracing import as_one_operator
from con2em_jax.runtime import determinism


def attend(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    """Computes softmax(q·kᵀ/√d)·v for each head. All three and the result are `[n, tokens, heads, d]`.

    If `causal`, query i sees only the keys up to i.
    """
    if causal:
        return _by_products(q, k, v, causal=True)
    is_export = jax.export.is_symbolic_dim(q.shape[0])  # which must run on any platform
    # The fused kernel never stores the [T, T] weights. It takes no float32, and its gradient sums in any order.
    suits_kernel = q.dtype == "bfloat16" and q.shape == k.shape and q.shape[-1] % 8 == 0
    if suits_kernel and not is_export and not determinism.is_on() and has_fused_kernel():
        return _fused(q, k, v)
    return _attention(q, k, v)


@as_one_operator
def _attention(q: Array, k: Array, v: Array) -> Array:
    return _by_products(q, k, v, causal=False)


def _by_products(q: Array, k: Array, v: Array, causal: bool) -> Array:
    """Attends as suits a CPU: the softmax runs down the columns of `[keys, queries]`, and divides only the result."""
    q, k, v = (laid_out(x).swapaxes(1, 2) for x in (q, k, v))
    scores = widen(k @ (q * q.shape[-1] ** -0.5).mT)
    if causal:
        scores = jnp.where(jnp.tri(q.shape[2], dtype=bool).T, scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=2, keepdims=True)))
    gathered = (v.mT @ weights.astype(v.dtype)) / weights.sum(axis=2, keepdims=True)
    return laid_out(gathered.astype(v.dtype).transpose(0, 3, 1, 2))


@jax.custom_vjp
def _fused(q: Array, k: Array, v: Array) -> Array:
    """Attends with cuDNN, which has no second derivative. A method that needs one, as IGA does, gets the products'."""
    return _by_cudnn(q, k, v)


def _fused_forward(*inputs: Array) -> tuple[Array, Any]:
    output, pull_back = jax.vjp(_by_cudnn, *jax.lax.stop_gradient(inputs))
    return _with_derivative_of(_attention, output, inputs), (pull_back, inputs)


def _fused_backward(saved: Any, cotangent: Array) -> tuple[Array, ...]:
    def by_products(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        return jax.vjp(_attention, *inputs)[1](cotangent)

    pull_back, inputs = saved
    return _with_derivative_of(by_products, pull_back(jax.lax.stop_gradient(cotangent)), (cotangent, *inputs))


_fused.defvjp(_fused_forward, _fused_backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative_of(function: Callable[..., Any], value: Any, inputs: tuple[Array, ...]) -> Any:
    """Returns `value`, which equals `function(*inputs)`. That is computed only if it is differentiated."""
    return value


@_with_derivative_of.defjvp
def _derivative(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[0], jax.jvp(function, primals[1], tangents[1])[1]


def _by_cudnn(q: Array, k: Array, v: Array) -> Array:
    """JAX refuses cuDNN's gradient for an odd T, which is usual, so a masked token is added."""
    count, tokens = q.shape[:2]
    q, k, v = (jnp.pad(x, [(0, 0), (0, tokens % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    lengths = jnp.full(count, tokens, jnp.int32) if tokens % 2 else None
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation="cudnn")[:, :tokens]


def has_fused_kernel() -> bool:
    """Tells whether this is an NVIDIA GPU from Ampere on. JAX asks cuDNN as it traces, which is before lowering."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
