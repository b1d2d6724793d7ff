"""A dense layer's product in 8-bit integers, which a CPU computes about four times as fast as floats.

Each token and each column of the kernel is rounded on a scale of its own. A transformer has a few channels of outsize
values, which would leave the others only a step or two. So both operands are first mixed by a Hadamard matrix H, which
spreads those values and keeps the product, since H Hᵀ = 32·I:

    x W = (x H)(Hᵀ W) / 32.

This is the rotation of Ashkboos et al., *QuaRot*, arXiv 2404.00456, in blocks. It needs no pictures to calibrate on.
"""

from typing import Any

import numpy as np

from con2em_jax.onnx.graph import Graph, Tensor

BLOCK = 32  # the channels that are mixed. More would round a little less, and take longer
_SYLVESTER = (-1.0) ** np.bitwise_count(np.arange(BLOCK)[:, None] & np.arange(BLOCK))
# The signs are random so that an offset that all channels share is spread too. NumPy keeps this stream for good.
_HADAMARD = _SYLVESTER * np.random.RandomState(0).choice([-1.0, 1.0], (BLOCK, 1))
# The steps on either side of zero. A CPU without VNNI adds two products in 16 bits, and 2 · 180 · 90 just fits there.
_STEPS = 90
_ZERO = np.array(_STEPS, np.uint8)  # of the tokens, which are unsigned
_LEAST_SCALE = np.array(1e-30, np.float32)  # for a token or a column of zeros


def product(graph: Graph, x: Tensor, rows: Any, kernel: np.ndarray) -> Tensor:
    """Returns about `x @ kernel`, for `x` [rows, C] and a kernel [C, O]. C is a multiple of `BLOCK`."""
    integers, row_scales = _rounded_tokens(graph, x, rows, len(kernel))
    kernel_integers, column_scales = _rounded_kernel(kernel)
    sums = graph.cast(graph.op("MatMulInteger", integers, kernel_integers, _ZERO), np.float32)
    # onnxruntime scales the sums while they are in the cache if it finds a product of two scales, of which it can't
    # know the first in advance. That can't be the rows' scales, since 1.32 would then scale a later bias by them too.
    one = graph.op("Sign", graph.op("ReduceMax", row_scales, keepdims=0))
    return graph.op("Mul", graph.op("Mul", sums, graph.op("Mul", one, column_scales)), row_scales)


def _rounded_tokens(graph: Graph, x: Tensor, rows: Any, channels: int) -> tuple[Tensor, Tensor]:
    """Returns x H as uint8 [rows, C], and the size [rows, 1] of a step in each row."""
    shape, blocks_shape = [rows, channels], [rows * (channels // BLOCK), BLOCK]
    blocks = graph.op("MatMul", graph.reshape(x, shape, blocks_shape), _HADAMARD.astype(np.float32))
    mixed = graph.reshape(blocks, blocks_shape, shape)

    # Two reductions take less time than an array of absolute values.
    highest, lowest = (graph.op(kind, mixed, graph.integers([1]), keepdims=0) for kind in ("ReduceMax", "ReduceMin"))
    largest = graph.op("Max", highest, graph.op("Neg", lowest), _LEAST_SCALE)
    scales = graph.op("Div", largest, np.array(_STEPS, np.float32))
    zeros = graph.op("Expand", _ZERO, graph.integers([rows]))
    return graph.op("QuantizeLinear", mixed, scales, zeros, axis=0), graph.reshape(scales, [rows], [rows, 1])


def _rounded_kernel(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns Hᵀ W / 32 as int8 [C, O], and the size [O] of a step in each column.

    The sums are taken in float64, where their order makes no difference. So every machine gets the same integers.
    """
    mixed = (_HADAMARD.T @ kernel.reshape(-1, BLOCK, kernel.shape[1])).astype(np.float32).reshape(kernel.shape)
    scales = np.maximum(np.abs(mixed).max(axis=0), _LEAST_SCALE) / _STEPS
    return np.rint(mixed / scales).astype(np.int8), scales / BLOCK
