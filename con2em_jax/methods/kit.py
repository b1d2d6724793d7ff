"""The public tools for writing a method, beside the contract that `con2em_jax` offers. docs/api.md lists them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from con2em_jax.con2em.beta import draw_beta
from con2em_jax.config.setting import FRACTION, Range, Search, above, at_least, between
from con2em_jax.encoders.affine import affine, fan_in_uniform, init_affine
from con2em_jax.encoders.description import unit
from con2em_jax.encoders.ops import native_conv
from con2em_jax.encoders.precision import widen
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import DIGITS, PHOTOS, Batch, Learned, Metrics, Params
from con2em_jax.methods.kernels import gaussians, gram, mean_discrepancy, squared_distances
from con2em_jax.methods.parts import Parts, cross_entropy
from con2em_jax.runtime import devices

__all__ = [
    "DIGITS",
    "FRACTION",
    "PHOTOS",
    "Metrics",
    "Params",
    "Range",
    "Search",
    "above",
    "affine",
    "at_least",
    "between",
    "cross_entropy",
    "domain_gradients",
    "draw_beta",
    "entropy",
    "fan_in_uniform",
    "find_method",
    "gaussians",
    "gram",
    "init_affine",
    "init_mlp",
    "mean_discrepancy",
    "mlp",
    "native_conv",
    "squared_distances",
    "squared_slope",
    "take_turns",
    "unit",
    "widen",
]


def entropy(logits: jax.Array) -> jax.Array:
    """Computes the entropy of each softmax: [..., K] → [...]."""
    return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(axis=-1)


def init_mlp(key: jax.Array, widths: Sequence[int]) -> Params:
    """Makes the affine layers "0", "1", … of a perceptron, from each of the `widths` to the next."""
    return {str(i): init_affine(jax.random.fold_in(key, i), *widths[i : i + 2]) for i in range(len(widths) - 1)}


def mlp(
    layers: Params, x: jax.Array, between: Callable[[int, jax.Array], jax.Array] = lambda i, x: jax.nn.relu(x)
) -> jax.Array:
    """Applies the layers to x [..., widths[0]]. `between(i, x)` follows each layer i but the last."""
    last = len(layers) - 1
    for i in range(last):
        x = between(i, affine(layers[str(i)], x))
    return affine(layers[str(last)], x)


def domain_gradients(parts: Parts, params: Params, batch: Batch) -> tuple[jax.Array, Params]:
    """Computes the risks R_d [N], and their gradients ∇R_d with a first axis of N on each parameter.

    Both can be differentiated again, so a loss may be made of them.
    """

    def risk(params: Params, domain: jax.Array) -> jax.Array:
        domain_batch = batch.domain(domain)
        # The features may come by `gather_for_loss`, which is right to first order only. Their mean over the devices
        # has the same value, and is right to any order.
        z = devices.average(parts.encode(params, domain_batch, repeat=domain))
        return parts.cross_entropy(parts.classify(params, z), domain_batch.labels).mean()

    return jax.lax.map(lambda domain: parts.grad(risk)(params, domain), jnp.arange(parts.num_domains))


def squared_slope(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Computes IRM's penalty from logits o and targets [N, B, K]: the mean over domains of (∂R_d(w·o)/∂w)² at w = 1.

    A domain's even examples give one factor of the square and its odd ones the other, so the estimate is unbiased.
    """
    slopes = ((jax.nn.softmax(logits) - targets) * logits).sum(axis=-1)  # [N, B]
    even, odd = slopes[:, 0::2].mean(axis=1), slopes[:, 1::2].mean(axis=1)
    return (even * odd).mean()


def take_turns(
    parts: Parts,
    losses: Callable[[Params, Batch, Any], Metrics],
    adversary: Collection[str],
    steps: int,
    beta1: jax.Array,
    **adversary_options: Any,
) -> Callable[[Learned, Batch, Any], tuple[Learned, Metrics]]:
    """Makes a rule's `update`, in which two players take turns. Adam has β = (`beta1`, 0.9) for both.

    Args:
      parts: what the method was handed.
      losses: `(params, batch, draws) → metrics`, with the network's "loss" and the adversary's "domain_loss".
      adversary: the adversary's entries of the parameters. All others are the network's.
      steps: how many steps the adversary takes for each of the network's.
      beta1: the decay of Adam's first moment.
      adversary_options: passed to `parts.descend` in the adversary's steps.
    """

    def update(learned: Learned, batch: Batch, draws: Any) -> tuple[Learned, Metrics]:
        def move(player: Collection[str], loss_name: str, **options: Any) -> tuple[Learned, Metrics]:
            def objective(params: Params) -> tuple[jax.Array, Metrics]:
                metrics = losses(params, batch, draws)
                return metrics[loss_name], metrics

            (_, metrics), gradients = parts.grad(objective, of=player, has_aux=True)(learned.params)
            return parts.descend(learned, gradients, b1=beta1, b2=0.9, **options), metrics

        network = [name for name in learned.params if name not in adversary]
        is_adversarys_turn = (batch.step + 1) % (steps + 1) < steps
        return jax.lax.cond(
            is_adversarys_turn,
            lambda: move(adversary, "domain_loss", **adversary_options),
            lambda: move(network, "loss"),
        )

    return update
