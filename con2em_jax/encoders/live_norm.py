"""Makes an encoder's batch norm use other moments than its stored ones, without the encoder's knowing."""

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax

STATISTICS = "batch_stats"
Path = tuple[str, ...]


def with_moments(
    moments: Callable[[Path, jax.Array], tuple[jax.Array, jax.Array]], frozen: Collection[Path] = ()
) -> AbstractContextManager[Any]:
    """In the block, each batch norm takes its mean and variance [C] from `moments(layer, maps)`.

    It reaches Flax's `BatchNorm`, if the module is applied with `mutable=STATISTICS`, and any layer that takes an
    argument `moments`. A layer with parameters among the `frozen` paths goes on using its stored statistics.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or any(path[:-1] == layer.path for path in frozen):
            return call(*args, **kwargs)
        of_layer = functools.partial(moments, layer.path)
        if isinstance(layer, nn.BatchNorm):  # it is to find the batch's moments where it looks for the stored ones
            for name, value in zip(("mean", "var"), of_layer(args[0]), strict=True):
                layer.put_variable(STATISTICS, name, value)
        elif "moments" in inspect.signature(context.orig_method).parameters:
            kwargs = kwargs | {"moments": of_layer}
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)
