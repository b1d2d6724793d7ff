"""Live batch norm: each pass through the encoder normalises with the moments of its whole batch, on all devices.

Ioffe and Szegedy, *Batch Normalization*, arXiv 1502.03167. As in PyTorch, each pass also moves the stored statistics
a tenth of the way to its mean and unbiased variance.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from con2em_jax.encoders.live_norm import STATISTICS, Path, with_moments
from con2em_jax.encoders.precision import widen
from con2em_jax.methods.contract import Metrics
from con2em_jax.training.options.option import Option, around_encoder
from con2em_jax.training.passes import Forward, Pass
from con2em_jax.training.step import Share, TrainState

MOMENTUM = 0.1


@dataclass(frozen=True)
class LiveNorm(Option):
    """A layer with parameters among the `frozen` paths goes on using its stored statistics."""

    frozen: frozenset[Path] = frozenset()

    def step(self, state: TrainState, share: Share) -> tuple[TrainState, Metrics]:
        """Makes an update with live moments, and keeps the statistics that its passes have moved."""
        # Mutable arrays let the statistics out of a method's gradients, loops and branches without its knowing.
        running = jax.tree.map(jax.new_ref, traverse_util.flatten_dict(state.stats[STATISTICS]))

        def with_live_norm(forward: Forward, pass_: Pass, images: jax.Array, **arguments: Any) -> Any:
            with with_moments(functools.partial(_moments, pass_, running), self.frozen):
                features, _ = forward(pass_, images, mutable=STATISTICS, **arguments)
            return features

        state, metrics = around_encoder(self.inner, with_live_norm).step(state, share)
        moved = traverse_util.unflatten_dict({path: statistic[...] for path, statistic in running.items()})
        return state._replace(stats=state.stats | {STATISTICS: moved}), metrics


def _moments(pass_: Pass, running: Mapping[Path, Any], layer: Path, maps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the whole batch's mean and variance [C] from this device's maps [N·b, ..., C], and moves `running`."""
    pixels = widen(maps).reshape(*pass_.batch.images.shape[:2], -1, maps.shape[-1])

    # Each image's moments are gathered, which drops the padding. The variances within and between images add up.
    per_image = pass_.batch.whole(jnp.stack([pixels.mean(axis=2), pixels.var(axis=2)], axis=2))
    means, variances = per_image[:, :, 0], per_image[:, :, 1]
    mean, variance = means.mean(axis=(0, 1)), variances.mean(axis=(0, 1)) + means.var(axis=(0, 1))

    count = math.prod(means.shape[:2]) * pixels.shape[2]
    for name, seen in (("mean", mean), ("var", variance * count / max(count - 1, 1))):
        statistic = running.get((*layer, name))
        if statistic is not None and not pass_.is_reference:
            statistic[...] += MOMENTUM * (jax.lax.stop_gradient(seen).astype(statistic.dtype) - statistic[...])
    return mean, variance
