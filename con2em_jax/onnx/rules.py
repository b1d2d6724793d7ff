"""JAX's primitives as ONNX operators. A rule takes the graph, the step and its inputs, and returns its result."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.onnx import int8, layers
from con2em_jax.onnx.graph import INPUT, Graph, Tensor
from con2em_jax.onnx.tracing import Program, Step, Value, is_fixed

Rule = Callable[..., Tensor]


def translate(program: Program, metadata: Mapping[str, str], in_int8: bool = False) -> bytes:
    """Returns the ONNX file of a program. With `in_int8`, its dense layers multiply integers."""
    graph = Graph(program.batch)
    tensors: dict[Value, Tensor] = {program.batch: INPUT}
    rules = _RULES | {"dot_general": functools.partial(_product, in_int8=in_int8)}

    def read(value: Value) -> Tensor:
        return tensors[value] if value.known is None else value.known

    for step in program.steps:
        _require(step.name in rules, f"`{step.name}`")
        _require(all(value.dtype.name != "bfloat16" for value in step.outputs), "bfloat16")
        (result,) = step.outputs
        tensors[result] = rules[step.name](graph, step, *map(read, step.inputs))
    return graph.finish({name: (read(value), value) for name, value in program.outputs.items()}, metadata)


def _require(is_possible: bool, what: str) -> None:
    if not is_possible:
        raise UserError(f"This model computes with {what}, which we can't write as ONNX. Export it without --onnx.")


def _number(step: Step, number: float) -> np.ndarray:
    """Returns a constant in the type of the step's first input."""
    return np.array(number, step.inputs[0].dtype)


def _same(kind: str) -> Rule:
    return lambda graph, step, *inputs: graph.op(kind, *inputs)


def _logical(kind: str) -> Rule:
    """Returns the rule for a primitive that JAX uses both for truth values and for bits."""
    return lambda graph, step, *inputs: graph.op(kind if step.outputs[0].dtype == bool else f"Bitwise{kind}", *inputs)


def _add(graph: Graph, step: Step, x: Tensor, y: Tensor) -> Tensor:
    is_bias = isinstance(y, np.ndarray) and y.ndim > 1 and y.size == y.shape[-1] and len(step.inputs[0].shape) == y.ndim
    return graph.op("Add", x, np.ravel(y) if is_bias else y)  # runtimes fuse a bias only if it is a vector


def _maximum(graph: Graph, step: Step, x: Tensor, y: Tensor) -> Tensor:
    is_relu = isinstance(y, np.ndarray) and y.shape == () and y.dtype == np.float32 and y == 0
    return graph.op("Relu", x) if is_relu else graph.op("Max", x, y)  # runtimes fuse a Relu into its convolution


def _power(graph: Graph, step: Step, x: Tensor) -> Tensor:
    if (exponent := step.params["y"]) > 0:  # Pow is far slower than a few products
        return functools.reduce(functools.partial(graph.op, "Mul"), [x] * exponent)
    return graph.op("Pow", x, _number(step, exponent))


def _select(graph: Graph, step: Step, which: Tensor, *cases: Tensor) -> Tensor:
    _require(step.inputs[0].dtype == bool, "`select_n` by number")
    if step.outputs[0].dtype == bool:  # which onnxruntime's Where lacks
        return graph.cast(graph.op("Where", which, *(graph.cast(case, np.int32) for case in cases[::-1])), bool)
    return graph.op("Where", which, *cases[::-1])


def _reduction(kind: str) -> Rule:
    def rule(graph: Graph, step: Step, x: Tensor) -> Tensor:
        is_logical, axes = step.inputs[0].dtype == bool, graph.integers(step.params["axes"])
        result = graph.op(kind, graph.cast(x, np.int32) if is_logical else x, axes, keepdims=0, noop_with_empty_axes=1)
        return graph.cast(result, bool) if is_logical else result

    return rule


def _position_of(kind: str) -> Rule:
    def rule(graph: Graph, step: Step, x: Tensor) -> Tensor:
        return graph.cast(graph.op(kind, x, axis=step.params["axes"][0], keepdims=0), step.outputs[0].dtype)

    return rule


def _reshape(graph: Graph, step: Step, x: Tensor) -> Tensor:
    _require(step.name == "squeeze" or step.params["dimensions"] is None, "a transposing `reshape`")
    return graph.reshape(x, step.inputs[0].shape, step.outputs[0].shape)


def _broadcast(graph: Graph, step: Step, x: Tensor) -> Tensor:
    old, new = step.inputs[0].shape, step.outputs[0].shape
    sizes = dict(zip(step.params["broadcast_dimensions"], old, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(new)))
    x = graph.reshape(x, old, aligned)
    return x if aligned == new else graph.op("Expand", x, graph.integers(new))


def _iota(graph: Graph, step: Step) -> Tensor:
    (result,), axis = step.outputs, step.params["dimension"]
    count = graph.reshape(graph.integers([result.shape[axis]]), [1], [])
    numbers = graph.cast(graph.op("Range", np.array(0, np.int64), count, np.array(1, np.int64)), result.dtype)
    aligned = [size if index == axis else 1 for index, size in enumerate(result.shape)]
    return graph.op("Expand", graph.reshape(numbers, [result.shape[axis]], aligned), graph.integers(result.shape))


def _dimension(graph: Graph, step: Step) -> Tensor:
    return graph.cast(graph.reshape(graph.integers([step.params["dim"]]), [1], []), step.outputs[0].dtype)


def _slice(graph: Graph, step: Step, x: Tensor) -> Tensor:
    starts, ends = step.params["start_indices"], step.params["limit_indices"]
    strides = step.params["strides"] or [1] * len(starts)
    return graph.op("Slice", x, *map(graph.integers, (starts, ends, range(len(starts)), strides)))


def _reverse(graph: Graph, step: Step, x: Tensor) -> Tensor:
    axes = step.params["dimensions"]
    backwards, past_the_start = [-1] * len(axes), [np.iinfo(np.int64).min] * len(axes)
    return graph.op("Slice", x, *map(graph.integers, (backwards, past_the_start, axes, backwards)))


def _pad(graph: Graph, step: Step, x: Tensor, filling: Tensor) -> Tensor:
    before, after, between = zip(*step.params["padding_config"], strict=True)
    _require(not any(between), "`pad` between elements")
    return graph.op("Pad", x, graph.integers(before + after), filling)


def _gather(graph: Graph, step: Step, x: Tensor, starts: Tensor) -> Tensor:
    """Takes blocks of `x`. It is also how JAX slices an array with a free batch size."""
    numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
    indexed = numbers.start_index_map
    others = [axis for axis in range(len(sizes)) if axis not in (*numbers.operand_batching_dims, *indexed)]
    if cut := [axis for axis in others if sizes[axis] != step.inputs[0].shape[axis]]:
        x = graph.op("Slice", x, *map(graph.integers, ([0] * len(cut), [sizes[axis] for axis in cut], cut)))
    starts = graph.cast(starts, np.int64)
    if len(step.inputs[1].shape) > 1:
        return _many_blocks(graph, step, x, starts, others)
    ends = graph.op("Add", starts, graph.integers([sizes[axis] for axis in indexed]))
    return graph.reshape(graph.op("Slice", x, starts, ends, graph.integers(indexed)), sizes, step.outputs[0].shape)


def _many_blocks(graph: Graph, step: Step, x: Tensor, starts: Tensor, others: Sequence[int]) -> Tensor:
    """GatherND takes an index for each element along the indexed axes, and wants first the axes that both share."""
    numbers, sizes, shape = step.params["dimension_numbers"], step.params["slice_sizes"], step.inputs[1].shape
    indexed, shared = numbers.start_index_map, numbers.start_indices_batching_dims
    block = [sizes[axis] for axis in indexed]
    _require(is_fixed(block), "blocks as long as the batch")
    order = [*shared, *(axis for axis in range(len(shape) - 1) if axis not in shared)]
    counts = [shape[axis] for axis in order]
    starts = graph.transpose(starts, [*order, len(order)])
    starts = graph.reshape(starts, [*counts, len(block)], [*counts, *[1] * len(block), len(block)])
    indices = graph.op("Add", starts, np.stack(list(np.indices(block, np.int64)), axis=-1))
    x = graph.transpose(x, [*numbers.operand_batching_dims, *indexed, *others])
    found = graph.op("GatherND", x, indices, batch_dims=len(shared))  # [counts..., block..., others...]

    rank, inner = len(step.outputs[0].shape), [*indexed, *others]
    outer_places = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    inner_places = dict(zip(sorted({*inner} - {*numbers.collapsed_slice_dims}), numbers.offset_dims, strict=True))
    # The collapsed axes, of size one, go last and are dropped.
    moved = np.argsort([*(outer_places[axis] for axis in order), *(inner_places.get(axis, rank) for axis in inner)])
    found_shape = [*counts, *(sizes[axis] for axis in inner)]
    return graph.reshape(graph.transpose(found, moved.tolist()), [found_shape[i] for i in moved], step.outputs[0].shape)


def _product(graph: Graph, step: Step, x: Tensor, y: Tensor, in_int8: bool) -> Tensor:
    """Any `dot_general` is [batch..., rows, inner] @ [batch..., inner, columns]."""
    (x_inner, y_inner), (x_batch, y_batch) = step.params["dimension_numbers"]
    (left, right), (result,) = step.inputs, step.outputs
    rows = [axis for axis in range(len(left.shape)) if axis not in (*x_inner, *x_batch)]
    columns = [axis for axis in range(len(right.shape)) if axis not in (*y_inner, *y_batch)]

    def grouped(tensor: Tensor, value: Value, groups: Sequence[Sequence[int]]) -> tuple[Tensor, list[Any]]:
        """Returns the tensor with one axis for each group of its axes, and that shape."""
        order = [axis for group in groups for axis in group]
        shape = [math.prod(value.shape[axis] for axis in group) for group in groups]
        tensor = graph.transpose(tensor if value.dtype == result.dtype else graph.cast(tensor, result.dtype), order)
        return graph.reshape(tensor, [value.shape[axis] for axis in order], shape), shape

    x, x_shape = grouped(x, left, [*([axis] for axis in x_batch), rows, x_inner])
    y, y_shape = grouped(y, right, [*([axis] for axis in y_batch), y_inner, columns])
    # That leaves out the patches' embedding, and every head, since those ask for the highest precision.
    is_dense = len(right.shape) == 2 and not y_batch and step.params["precision"] is None
    if in_int8 and is_dense and isinstance(y, np.ndarray) and len(y) % int8.BLOCK == 0:
        product = int8.product(graph, x, x_shape[0], y)
    else:
        product = graph.op("MatMul", x, y)
    return graph.reshape(product, [*x_shape[:-1], y_shape[-1]], result.shape)


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Lists the padding as ONNX does: what comes before each axis, then what comes after."""
    return [int(pair[side]) for side in (0, 1) for pair in padding]


def _convolution(graph: Graph, step: Step, x: Tensor, kernel: Tensor) -> Tensor:
    params = step.params
    _require(set(params["lhs_dilation"]) == {1} and params["batch_group_count"] == 1, "a transposed convolution")
    x_order, kernel_order, result_order = params["dimension_numbers"]  # each lists its axes in ONNX's order
    result = graph.op(
        "Conv",
        graph.transpose(x, x_order),
        graph.transpose(kernel, kernel_order),
        strides=params["window_strides"],
        pads=_pads(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(result_order).tolist())


def _pool(graph: Graph, step: Step, x: Tensor, kind: str, **attributes: int) -> Tensor:
    window, strides, padding = (step.params[name] for name in ("window_dimensions", "window_strides", "padding"))
    is_dilated = set(step.params["base_dilation"] + step.params["window_dilation"]) != {1}
    is_spatial = len(window) == 4 and all((window[i], strides[i], *padding[i]) == (1, 1, 0, 0) for i in (0, 3))
    _require(is_spatial and not is_dilated, "pooling other than over the rows and columns of [n, H, W, C]")
    x = graph.transpose(x, (0, 3, 1, 2))
    result = graph.op(kind, x, kernel_shape=window[1:3], strides=strides[1:3], pads=_pads(padding[1:3]), **attributes)
    return graph.transpose(result, (0, 2, 3, 1))


def _sum_pool(graph: Graph, step: Step, x: Tensor) -> Tensor:
    means = _pool(graph, step, x, "AveragePool", count_include_pad=1)
    return graph.op("Mul", means, _number(step, math.prod(step.params["window_dimensions"])))


_RULES: dict[str, Rule] = {
    **{name: _same(name.title()) for name in ("abs", "div", "erf", "exp", "log", "min", "mul", "neg")},
    **{name: _same(name.title()) for name in ("pow", "sign", "sqrt", "sub", "tanh")},
    **{name: _logical(name.title()) for name in ("and", "not", "or")},
    "eq": _same("Equal"),
    "ge": _same("GreaterOrEqual"),
    "gt": _same("Greater"),
    "le": _same("LessOrEqual"),
    "lt": _same("Less"),
    "ne": lambda graph, step, x, y: graph.op("Not", graph.op("Equal", x, y)),
    "logistic": _same("Sigmoid"),
    "erfc": lambda graph, step, x: graph.op("Sub", _number(step, 1), graph.op("Erf", x)),
    "is_finite": lambda graph, step, x: graph.op("Less", graph.op("Abs", x), _number(step, np.inf)),
    "log1p": lambda graph, step, x: graph.op("Log", graph.op("Add", x, _number(step, 1))),
    "rem": lambda graph, step, x, y: graph.op("Mod", x, y, fmod=1),
    "rsqrt": lambda graph, step, x: graph.op("Reciprocal", graph.op("Sqrt", x)),
    "square": lambda graph, step, x: graph.op("Mul", x, x),
    "integer_pow": _power,
    "add": _add,
    "max": _maximum,
    "select_n": _select,
    "convert_element_type": lambda graph, step, x: graph.cast(x, step.outputs[0].dtype),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_and": _reduction("ReduceMin"),
    "argmax": _position_of("ArgMax"),
    "argmin": _position_of("ArgMin"),
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda graph, step, x: graph.transpose(x, step.params["permutation"]),
    "concatenate": lambda graph, step, *parts: graph.op("Concat", *parts, axis=step.params["dimension"]),
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "dim_as_value": _dimension,
    "slice": _slice,
    "rev": _reverse,
    "pad": _pad,
    "gather": _gather,
    "conv_general_dilated": _convolution,
    "reduce_window_max": functools.partial(_pool, kind="MaxPool"),
    "reduce_window_sum": _sum_pool,
    **{layer.__name__: layer for layer in (layers.attention, layers.gelu, layers.layer_norm, layers.tanh_gelu)},
}
