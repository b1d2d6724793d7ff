"""A linear head on stored features, and logistic regression to find one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from con2em_jax.runtime import console

_BIAS_FEATURE = 0.4  # the constant feature that carries the bias, beside features of about unit length
_TOLERANCE = 1e-5  # the gradient's norm at which a head has converged
_MOST_ITERATIONS = 1000


class Linear(NamedTuple):
    """An affine map from features [n, F] to logits [n, K]."""

    kernel: Any  # [F, K]
    bias: Any  # [K], −∞ for a class that the head never saw

    def __call__(self, features: Any) -> Any:
        return features @ self.kernel + self.bias

    def scaled(self, factor: Any) -> "Linear":
        """Returns the head whose logits are `factor` times as large."""
        return Linear(self.kernel * factor, self.bias * factor)

    def plus(self, other: "Linear") -> "Linear":
        """Returns the head whose logits are the sum of the two."""
        return Linear(self.kernel + other.kernel, self.bias + other.bias)

    def widened(self, num_classes: int) -> "Linear":
        """Returns the head with a logit of zero for each further class."""
        return Linear(widened(self.kernel, num_classes), widened(self.bias, num_classes))


def widened(array: Any, width: int) -> Any:
    """Pads the last axis of a NumPy or JAX array with zeros, up to `width`."""
    padding = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
    return (jnp if isinstance(array, jax.Array) else np).pad(array, padding)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function at full precision, which a GPU's matrix products lack by default."""
    return jax.jit(jax.default_matmul_precision("highest")(function))


def solve_logistic(features: Any, targets: Any, centre: Any, length: Any, penalty: Any, offsets: Any = 0) -> Linear:
    """Returns the head that minimises the cross-entropy plus `penalty` · ½‖head‖². Warns if L-BFGS doesn't converge.

    Args:
      features: [n, F].
      targets: [n, K], each example's weight in the column of its class. All the weights sum to 1.
      centre: [F], the features at which the head answers with its bias.
      length: the features' typical distance from the centre, which is the unit for the penalty.
      penalty: the weight of the head's squared norm.
      offsets: fixed logits, [K] or [n, K], to which the head's are added.
    """
    offsets = np.broadcast_to(np.float32(offsets), targets.shape)
    numbers = np.float32(length), np.float32(penalty)
    head, gradient_norm = jax.device_get(_minimise(features, targets, offsets, centre, *numbers))
    if not gradient_norm <= _TOLERANCE:
        console.warn(f"logistic regression did not converge in {_MOST_ITERATIONS:,} steps, so its head may be poor.")
    return head


@compiled
def _minimise(
    features: jax.Array,
    targets: jax.Array,
    offsets: jax.Array,
    centre: jax.Array,
    length: jax.Array,
    penalty: jax.Array,
) -> tuple[Linear, jax.Array]:
    """Returns the head, and the norm of the gradient there."""
    # The classes run along the first axis here, where a CPU's products are three times as fast.
    targets, offsets = targets.T, offsets.T

    def unpack(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        kernel = weights[:, :-1] / length
        return kernel, _BIAS_FEATURE * weights[:, -1] - kernel @ centre

    def loss(weights: jax.Array) -> jax.Array:
        kernel, bias = unpack(weights)
        log_probabilities = jax.nn.log_softmax(offsets + kernel @ features.T + bias[:, None], axis=0)
        cross_entropy = -jnp.sum(targets * jnp.where(targets > 0, log_probabilities, 0))
        return cross_entropy + penalty * jnp.sum(weights**2) / 2

    # Backtracking is enough for a strongly convex loss, and compiles faster than the default line search. Its `rtol`
    # lets steps pass whose gain is lost in float32's rounding.
    linesearch = optax.scale_by_backtracking_linesearch(20, decrease_factor=0.5, increase_factor=100, rtol=1e-5)
    optimizer = optax.lbfgs(linesearch=linesearch)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        iteration, weights, state, _ = carry
        value, gradient = jax.value_and_grad(loss)(weights)
        updates, state = optimizer.update(gradient, state, weights, value=value, grad=gradient, value_fn=loss)
        gradient_norm = jnp.linalg.norm(gradient)
        return iteration + 1, jnp.where(gradient_norm > _TOLERANCE, weights + updates, weights), state, gradient_norm

    def goes_on(carry: tuple[Any, ...]) -> jax.Array:
        iteration, *_, gradient_norm = carry
        return (gradient_norm > _TOLERANCE) & (iteration < _MOST_ITERATIONS)

    zero = jnp.zeros((len(targets), len(centre) + 1))
    start = 0, zero, optimizer.init(zero), jnp.array(jnp.inf)
    _, weights, _, gradient_norm = jax.lax.while_loop(goes_on, step, start)
    kernel, bias = unpack(weights)
    return Linear(kernel.T, bias), gradient_norm
