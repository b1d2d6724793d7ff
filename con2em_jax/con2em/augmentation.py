"""New distributions from the observed ones, and examples from those: Eqs. 9 to 12."""

import jax
import jax.numpy as jnp

from con2em_jax.con2em.statistics import Cells, Gaussian


def universum(observed: Gaussian, cells: Cells) -> Gaussian:
    """Eq. 9: P_u, the mean of the present cells, which belongs to no class. [Q, F] → [F]."""
    return jax.tree.map(cells.mean, observed)


def generate(observed: Gaussian, centre: Gaussian, lam: float) -> Gaussian:
    """Eq. 10: G_c = (1−λ)·P_u + λ·P_c, which keeps the label of c. [Q, F]."""
    return jax.tree.map(lambda p_u, p_c: (1 - lam) * p_u + lam * p_c, centre, observed)


def resample(generated: Gaussian, cells: Cells, noise: jax.Array) -> jax.Array:
    """Eq. 11: x = μ(G_c) + σ(G_c)·ε for each real example, from its own cell. [N·B, F]."""
    own = generated.take(cells.of_example)
    return own.mean + own.std * noise


def mix(values: jax.Array, partner: jax.Array, gamma: jax.Array) -> jax.Array:
    """Eq. 12: γ·v_c + (1−γ)·v_π(c), for values [Q, ...] and the partners' slots [Q]."""
    mixed = gamma * values + (1 - gamma) * values[partner]
    # A cell mixed with itself must stay itself to the last bit: the narrowest kernel would magnify the rounding.
    return jnp.where((partner == jnp.arange(len(partner)))[:, None], values, mixed)


def draw_partners(key: jax.Array, cells: Cells) -> jax.Array:
    """π of Eq. 12: a uniform permutation of the present cells, indexed by cell, −1 for an absent one. [N·K]."""
    ranks = jax.random.permutation(key, len(cells.ids))
    shuffled = jnp.argsort(jnp.where(cells.present, ranks, len(ranks)))  # padding stays last
    return jnp.full_like(cells.slot, -1).at[cells.ids].set(cells.ids[shuffled], mode="drop")
