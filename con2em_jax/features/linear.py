"""A linear head on stored features, and the solver of logistic ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BIAS = 0.4  # the constant feature that carries a logistic head's bias, beside features of about unit length


class Linear(NamedTuple):
    kernel: Any  # [F, K]
    bias: Any  # [K], −∞ for a class that it never saw

    def __call__(self, features: Any) -> Any:
        return features @ self.kernel + self.bias

    def scaled(self, factor: Any) -> "Linear":
        return Linear(self.kernel * factor, self.bias * factor)

    def towards(self, other: "Linear", share: float) -> "Linear":
        """The head that lies this `share` of the way to `other`, which lacks the same classes."""
        change = np.subtract(other.bias, self.bias, out=np.zeros_like(self.bias), where=np.isfinite(self.bias))
        return Linear(self.kernel + share * (other.kernel - self.kernel), self.bias + share * change)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """At full precision, which a GPU's products lack by default."""
    return jax.jit(jax.default_matmul_precision("highest")(function))


@compiled
def descend(
    batches: Sequence[tuple[jax.Array, jax.Array, jax.Array]],
    centre: jax.Array,
    length: jax.Array,
    penalty: jax.Array,
    iterations: int = 60,
) -> Linear:
    """Logistic regression by Nesterov's method, for a head whose logits are added to given ones.

    Args:
      batches: each has features [n, F], targets [n, K] that sum to 1 over all batches, and the given logits.
      centre: [F], where the head answers with its bias.
      length: a feature's typical distance from there, which is the unit for the penalty.
      penalty: the weight of ½‖head‖².
    """
    # The classes run along the first axis here, where a CPU's products are three times as fast.
    by_class = [(features, targets.T, jnp.atleast_2d(given).T) for features, targets, given in batches]

    def gradient(kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        of_kernel, of_bias = penalty * kernel, penalty * bias
        for features, targets, given in by_class:
            logits = given + (kernel @ features.T - (kernel @ centre)[:, None]) / length + _BIAS * bias[:, None]
            errors = jax.nn.softmax(logits, axis=0) * targets.sum(axis=0) - targets
            of_kernel += (errors @ features - jnp.outer(errors.sum(axis=1), centre)) / length
            of_bias += _BIAS * errors.sum(axis=1)
        return of_kernel, of_bias

    squares = sum(targets.sum(axis=1) @ jnp.sum((x - centre) ** 2, axis=1) for x, targets, _ in batches)
    curvature = (squares / length**2 + _BIAS**2) / 2 + penalty  # a bound, so the steps are safe
    momentum = 2 / (1 + jnp.sqrt(penalty / curvature)) - 1

    def step(_: int, last_two: tuple[Any, Any]) -> tuple[Any, Any]:
        ahead = jax.tree.map(lambda now, before: now + momentum * (now - before), *last_two)
        return jax.tree.map(lambda own, slope: own - slope / curvature, ahead, gradient(*ahead)), last_two[0]

    num_classes = batches[0][1].shape[1]
    zero = jnp.zeros((num_classes, len(centre))), jnp.zeros(num_classes)
    (kernel, bias), _ = jax.lax.fori_loop(0, iterations, step, (zero, zero))
    return Linear(kernel.T / length, _BIAS * bias - kernel @ centre / length)
