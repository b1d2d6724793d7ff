"""A JAX function of a batch as a flat list of primitives, with all that the weights alone decide worked out."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

# Primitives that only call a function, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_HINTS = ("copy", "optimization_barrier", "stop_gradient")  # which change no value
_MARK = "con2em_"  # begins the name of a function that stays one step

Function = Callable[[jax.Array], Mapping[str, jax.Array]]
Shape = Sequence[Any]  # of integers, and expressions in the batch size


@dataclass(eq=False)
class Value:
    """An array of the program. It is `known` if the weights alone decide it."""

    shape: Shape
    dtype: np.dtype
    known: np.ndarray | None = None


class Step(NamedTuple):
    """One use of a primitive, or of a function that is marked `as_one_operator`."""

    name: str
    primitive: core.Primitive
    params: Mapping[str, Any]
    inputs: list[Value]
    outputs: list[Value]


class Program(NamedTuple):
    """The steps from a batch to the named outputs."""

    batch: Value
    steps: list[Step]
    outputs: dict[str, Value]


def as_one_operator(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Keeps a function of arrays whole when it is traced. `layers.py` needs a rule of the same name for it."""

    @functools.wraps(function)
    def marked(*arrays: Any) -> jax.Array:
        return function(*arrays)

    marked.__name__ = _MARK + function.__name__.lstrip("_")
    return jax.jit(marked)


def trace(function: Function, example: np.ndarray) -> Program:
    """Traces `function` for a batch of any number n of arrays like `example`. The outputs keep their order."""
    batch = Value((*jax.export.symbolic_shape("n"), *example.shape), example.dtype)
    traced = jax.make_jaxpr(lambda x: OrderedDict(function(x)), return_shape=True)  # JAX sorts a plain dict
    with jax.default_matmul_precision(None):  # so that a product's precision is what the function itself asks for
        closed, names = traced(jax.ShapeDtypeStruct(batch.shape, batch.dtype))
    steps: list[Step] = []
    outputs = _inline(closed, [batch], steps)
    return Program(batch, _without_constants(_needed(steps, outputs), outputs), dict(zip(names, outputs, strict=True)))


def is_fixed(shape: Shape) -> bool:
    """Tells whether a shape is the same for every batch size."""
    return not any(map(jax.export.is_symbolic_dim, shape))


def _known(array: Any, aval: Any) -> Value:
    return Value(aval.shape, aval.dtype, np.asarray(array, aval.dtype))


def _inline(closed: Any, arguments: Sequence[Value], steps: list[Step]) -> list[Value]:
    """Appends the steps of a jaxpr and of those that it calls, and returns its results."""
    jaxpr = closed.jaxpr
    values = {var: _known(array, var.aval) for var, array in zip(jaxpr.constvars, closed.consts, strict=True)}
    values |= dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        return _known(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, list(map(read, equation.invars))
        if name == "jit" and params["name"].startswith(_MARK):
            name = params["name"].removeprefix(_MARK)
        if name in _CALLS:
            outputs = _inline(params[_CALLS[name]], inputs, steps)
        elif name in _HINTS:
            outputs = inputs
        elif name == "cond" and None in (platforms := params.get("branches_platforms") or ()):
            # Of `lax.platform_dependent`, whose default is the plain mathematics.
            outputs = _inline(params["branches"][platforms.index(None)], inputs[1:], steps)
        else:
            outputs = [Value(var.aval.shape, var.aval.dtype) for var in equation.outvars]
            steps.append(Step(name, equation.primitive, params, inputs, outputs))
        values |= dict(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _needed(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _without_constants(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """Runs the steps that need no batch, makes their results known, and returns the others.

    So a runtime finds a batch norm folded into its kernel, and what is done to weights needs no ONNX operator.
    """
    given = {value: value.known for step in steps for value in step.inputs if value.known is not None}
    decided, constant, remaining = set(given), [], []
    for step in steps:
        has_fixed_shapes = all(is_fixed(value.shape) for value in step.outputs)
        if decided.issuperset(step.inputs) and has_fixed_shapes and step.name != "dim_as_value":
            decided.update(step.outputs)
            constant.append(step)
        else:
            remaining.append(step)
    used = {value for step in remaining for value in step.inputs}.union(outputs)
    wanted = [value for step in constant for value in step.outputs if value in used]

    @jax.jit  # as one program, since JAX would compile each step on its own
    def run(arrays: Sequence[Any]) -> list[jax.Array]:
        found = dict(zip(given, arrays, strict=True))
        for step in constant:
            result = step.primitive.bind(*(found[value] for value in step.inputs), **step.params)
            found |= dict(zip(step.outputs, result if step.primitive.multiple_results else [result], strict=True))
        return [found[value] for value in wanted]

    for value, array in zip(wanted, run(list(given.values())), strict=True):
        value.known = np.asarray(array)
    return remaining
