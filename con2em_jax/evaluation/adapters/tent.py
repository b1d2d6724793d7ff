"""Tent: lower the entropy of the answers, by the scales and shifts of the normalisation layers alone.

Wang, Shelhamer, Liu, Olshausen and Darrell, Tent: Fully Test-Time Adaptation by Entropy Minimization, arXiv 2006.10726.

Each batch gets `steps` Adam steps on the mean entropy H(softmax o), and batch norm uses the batch's own moments. As in
the reference, the answers are the logits of the last pass, before its step. We also adapt layer and group norms, so
that it acts on an encoder without batch norm. The default and the search are those that T3A's authors gave it.
"""

from typing import Any

import jax
import optax
from flax import traverse_util

from con2em_jax import Adapter, Setting, Trained, UserError
from con2em_jax.methods.kit import above, at_least, entropy


def tent(trained: Trained, learning_rate: jax.Array, steps: int) -> Any:
    """Builds the step. The state holds the scales and shifts, and Adam's state for them."""
    weights, optimizer = traverse_util.flatten_dict(trained.params["encoder"]), optax.adam(learning_rate)
    layers = {path[:-1] for path in weights if path[-1] == "scale"}
    first = {path: value for path, value in weights.items() if path[:-1] in layers and path[-1] in ("scale", "bias")}
    if not first:
        raise UserError("Tent adapts normalisation layers, and this encoder has no parameter named scale. Try t3a.")

    def loss(norms: Any, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = trained.params | {"encoder": traverse_util.unflatten_dict(weights | norms)}
        logits = trained.classify(params, trained.encode(params, images, live_norm=True))
        return entropy(logits).mean(), logits

    def step(state: Any, images: jax.Array, key: jax.Array) -> Any:
        def descend(state: Any, _: None) -> Any:
            norms, opt_state = state
            gradients, logits = jax.grad(loss, has_aux=True)(norms, images)
            updates, opt_state = optimizer.update(gradients, opt_state)
            return (optax.apply_updates(norms, updates), opt_state), logits

        state, logits = jax.lax.scan(descend, state, length=steps)
        return state, logits[-1]

    return (first, optimizer.init(first)), step


ADAPTER = Adapter(
    "Tent",
    tent,
    {
        "learning_rate": Setting(5e-5, above(0), search=lambda rng: rng.choice([5e-6, 5e-5, 5e-4])),
        "steps": Setting(1, at_least(1), search=lambda rng: rng.choice([1, 3])),
    },
)
