"""The simple moving average of the weights. It predicts in their place, and never feeds back into training.

Arpit, Wang, Zhou and Xiong, Ensemble of Averages, arXiv 2110.10832.
"""

import jax
import jax.numpy as jnp

from con2em_jax.methods.contract import Params


def update_average(average: Params, params: Params, updates: jax.Array, start: jax.Array) -> Params:
    """After n `updates`: θ̄ = θ⁽ⁿ⁾ for n < n₀, and from then on the mean of θ⁽ⁿ⁰⁻¹⁾, …, θ⁽ⁿ⁾."""
    count = jnp.maximum(updates - start + 2, 1)

    def include(mean: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(count > 1, mean + (new - mean) / count.astype(new.dtype), new).astype(new.dtype)

    # Without the barrier, XLA runs less of ERM's step in parallel on a CPU, which makes it a sixth slower.
    return jax.tree.map(include, average, jax.lax.optimization_barrier(params))
