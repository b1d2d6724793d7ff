"""Rules for the layers that are marked `as_one_operator`. They are written in the forms that onnxruntime fuses."""

import math

import numpy as np

from con2em_jax.onnx.graph import Graph, Tensor
from con2em_jax.onnx.tracing import Step


def _float(number: float) -> np.ndarray:
    return np.array(number, np.float32)


def layer_norm(graph: Graph, step: Step, x: Tensor, scale: Tensor, bias: Tensor, epsilon: np.ndarray) -> Tensor:
    """Normalises the last axis."""
    return graph.op("LayerNormalization", x, scale, bias, epsilon=float(epsilon))


def gelu(graph: Graph, step: Step, x: Tensor) -> Tensor:
    """Computes x·Φ(x). The operator of that name would need a later opset, and onnxruntime finds it in these steps."""
    return _gated(graph, x, graph.op("Erf", graph.op("Div", x, _float(math.sqrt(2)))))


def tanh_gelu(graph: Graph, step: Step, x: Tensor) -> Tensor:
    """Computes GELU's approximation by tanh."""
    cubic = graph.op("Add", x, graph.op("Mul", graph.op("Pow", x, _float(3)), _float(0.044715)))
    return _gated(graph, x, graph.op("Tanh", graph.op("Mul", cubic, _float(math.sqrt(2 / math.pi)))))


def _gated(graph: Graph, x: Tensor, gate: Tensor) -> Tensor:
    """Computes x/2 · (1 + gate)."""
    return graph.op("Mul", graph.op("Mul", x, _float(0.5)), graph.op("Add", gate, _float(1)))


def attention(graph: Graph, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Computes softmax(q·kᵀ/√d)·v for each head. All three and the result are [n, tokens, heads, d].

    The softmax is written out, since onnxruntime's sums in an order that depends on the CPU. In int8, a change in the
    last bit moves a later rounding, and soon the features differ by as much as int8 differs from float32.
    """
    by_head, keys, width = (0, 2, 1, 3), graph.integers([3]), step.inputs[0].shape[-1]
    scores = graph.op("MatMul", graph.transpose(q, by_head), graph.transpose(k, (0, 2, 3, 1)))
    scores = graph.op("Mul", scores, _float(width**-0.5))
    weights = graph.op("Exp", graph.op("Sub", scores, graph.op("ReduceMax", scores, keys)))
    gathered = graph.op("MatMul", weights, graph.transpose(v, by_head))
    return graph.transpose(graph.op("Div", gathered, graph.op("ReduceSum", weights, keys)), by_head)
