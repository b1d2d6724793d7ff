"""The momentum bank: a running Gaussian for every (domain, class) cell. Eq. 8."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from con2em_jax.con2em.statistics import Cells, Gaussian


class Bank(NamedTuple):
    """`mean` and `std` are [N, K, F], and zero where `seen` [N, K] is false."""

    mean: jax.Array
    std: jax.Array
    seen: jax.Array


def empty_bank(num_domains: int, num_classes: int, num_features: int) -> Bank:
    shape = (num_domains, num_classes, num_features)
    return Bank(jnp.zeros(shape, float), jnp.zeros(shape, float), jnp.zeros(shape[:2], bool))


def update_bank(bank: Bank, observed: Gaussian, cells: Cells, rho: float) -> Bank:
    """Eq. 8: bank_c ← ρ·bank_c + (1−ρ)·P_c for the present cells, without a gradient.

    A cell's first sighting sets it: from zeros, a rare cell would stay biased for thousands of steps.
    """
    where = jnp.divmod(cells.ids, bank.seen.shape[1])  # padding lies out of range, and is dropped
    seen = bank.seen[where][:, None]

    def blend(stored: jax.Array, new: jax.Array) -> jax.Array:
        new = jax.lax.stop_gradient(new)
        return stored.at[where].set(jnp.where(seen, rho * stored[where] + (1 - rho) * new, new), mode="drop")

    return Bank(
        blend(bank.mean, observed.mean), blend(bank.std, observed.std), bank.seen.at[where].set(True, mode="drop")
    )
