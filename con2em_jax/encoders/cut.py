"""An encoder in two halves: its frozen stages, which give activations, and the rest, which goes on from those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from con2em_jax.encoders.description import Encoder
from con2em_jax.encoders.precision import widen


@dataclass(frozen=True)
class Cut:
    """Cuts an encoder after its first `stages`. To a trainer or a predictor, it is an encoder of activations.

    The activations are the output of the last submodule of those stages: a map [n, H, W, C], or a transformer's
    tokens [n, T, C]. The later layers must depend on the image through that output alone.
    """

    encoder: Encoder
    stages: int

    @property
    def layers(self) -> list[str]:
        """The names of the submodules and parameters before the cut, in the order in which they are made."""
        return list(
            dict.fromkeys(path[0] for path, stage in self.encoder.outline.stages.items() if stage < self.stages)
        )

    def first_variables(self, variables: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
        """Returns the variables before the cut, by their paths."""
        layers = self.layers
        return {path: value for path, value in traverse_util.flatten_dict(variables).items() if path[1] in layers}

    def activations(self, variables: Mapping[str, Any], images: jax.Array) -> jax.Array:
        """Passes preprocessed images [n, H, W, C] through the first stages."""
        found = []

        def keep(output: jax.Array) -> jax.Array:
            found.append(output)
            return output

        self._apply_changing_the_cut(keep, variables, images)
        return widen(found[-1])

    def apply(self, variables: Mapping[str, Any], activations: jax.Array, **arguments: Any) -> Any:
        """Passes activations through the rest, to features [n, F].

        The module runs on blank images, and the activations replace what it makes of them. Nothing then needs its
        first stages, so they are left out of the compiled program.
        """
        blank = jnp.zeros((len(activations), *self.encoder.blank_image().shape[1:]))
        return self._apply_changing_the_cut(lambda made: activations.astype(made.dtype), variables, blank, **arguments)

    features = apply

    def preprocessing(self, activations: jax.Array) -> jax.Array:
        """Returns the activations, which need none."""
        return activations

    def with_compiler_options(self, program: Callable[..., Any]) -> Callable[..., Any]:
        """Does as the whole encoder does."""
        return self.encoder.with_compiler_options(program)

    def _apply_changing_the_cut(
        self,
        change: Callable[[jax.Array], jax.Array],
        variables: Mapping[str, Any],
        images: jax.Array,
        **arguments: Any,
    ) -> Any:
        last_layer = tuple(self.layers[-1:])

        def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            output = method(*args, **kwargs)
            return change(output) if context.method_name == "__call__" and context.module.path == last_layer else output

        with nn.intercept_methods(intercept):
            return self.encoder.module.apply(variables, images, **arguments)
