"""An ONNX graph under construction, whose shapes may depend on the batch size."""

import ast
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from con2em_jax.base.errors import UserError
from con2em_jax.onnx.tracing import Shape, Value, is_fixed

Tensor = str | np.ndarray  # a result's name, or a constant

INPUT = "pixels"
_OPSET, _IR_VERSION = 18, 8  # both of ONNX 1.13, so that older runtimes load the file
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
# What JAX writes a dimension with. Dimensions are not negative, so Div rounds as floordiv does.
_SIGNS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"floordiv": "Div", "mod": "Mod", "max": "Max", "min": "Min"}


class Graph:
    """A graph whose one input is the batch. An operation on constants alone is done at once, where that is easy."""

    def __init__(self, batch: Value) -> None:
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[helper.make_opsetid("", _OPSET)])
        self._graph = self._model.graph
        self._graph.name = "model"
        self._graph.input.append(_declared(INPUT, batch))
        self._bytes = 0
        self._constants: dict[tuple[Any, ...], str] = {}

    def op(self, kind: str, *inputs: Tensor, **attributes: Any) -> str:
        """Adds an operator, and returns the name of its result."""
        name = f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, list(map(self._name, inputs)), [name], name, **attributes))
        return name

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        """Returns `x` in another type."""
        if isinstance(x, np.ndarray):
            return x.astype(dtype)
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Returns `x` with its axes in this order."""
        axes = list(map(int, order))
        if axes == sorted(axes):
            return x
        return x.transpose(axes) if isinstance(x, np.ndarray) else self.op("Transpose", x, perm=axes)

    def reshape(self, x: Tensor, old: Shape, new: Shape) -> Tensor:
        """Returns `x`, whose shape is `old`, in the shape `new`."""
        if tuple(old) == tuple(new):
            return x
        if isinstance(x, np.ndarray):
            return x.reshape(new)
        inferred = [-1 if jax.export.is_symbolic_dim(size) else size for size in new]
        return self.op("Reshape", x, self.integers(inferred if inferred.count(-1) < 2 else new), allowzero=1)

    def integers(self, sizes: Shape) -> Tensor:
        """Returns these sizes as an int64 vector, which is computed from the input's shape where need be."""
        if is_fixed(sizes):
            return np.array(sizes, np.int64)
        formulas = [ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes]
        return self.op("Concat", *map(self._computed, formulas), axis=0)

    def finish(self, outputs: Mapping[str, tuple[Tensor, Value]], metadata: Mapping[str, str]) -> bytes:
        """Declares the outputs, and returns the file's content."""
        for name, (tensor, value) in outputs.items():
            self._graph.node.append(helper.make_node("Identity", [self._name(tensor)], [name], name))
            self._graph.output.append(_declared(name, value))
        self._model.producer_name = "con2em-jax"
        helper.set_model_props(self._model, dict(metadata))
        return self._model.SerializeToString()

    def _computed(self, formula: ast.expr) -> Tensor:
        match formula:
            case ast.Name():
                return self.op("Shape", INPUT, end=1)
            case ast.UnaryOp(ast.USub(), operand):
                return self.op("Neg", self._computed(operand))
            case ast.BinOp(left, sign, right):
                return self.op(_SIGNS[type(sign)], self._computed(left), self._computed(right))
            case ast.Call(ast.Name(function), arguments):
                return self.op(_FUNCTIONS[function], *map(self._computed, arguments))
        return np.array([ast.literal_eval(formula)], np.int64)

    def _name(self, x: Tensor) -> str:
        """Names a tensor. Equal constants are stored once, so an encoder that runs twice costs no more space."""
        if isinstance(x, str):
            return x
        key = (x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest())
        if key not in self._constants:
            self._bytes += x.nbytes
            if self._bytes > _MOST_BYTES:
                raise UserError("One ONNX file holds 2 GB, and this model is larger. Export it without --onnx.")
            self._constants[key] = f"constant_{len(self._constants)}"
            self._graph.initializer.append(numpy_helper.from_array(x, self._constants[key]))
        return self._constants[key]


def _declared(name: str, value: Value) -> onnx.ValueInfoProto:
    shape = [str(size) if jax.export.is_symbolic_dim(size) else size for size in value.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
