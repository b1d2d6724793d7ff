"""T3A: replace the head by prototypes of the test pictures that it is surest of.

Iwasawa and Matsuo, Test-Time Classifier Adjustment Module for Model-Agnostic Domain Generalization, NeurIPS 2021.

Each class k keeps its M supports: of all features z that the trained head gave to k, those with the least entropy. The
head's own weight vectors are the first of them. A batch joins the supports before it is answered, with the logits

    o_k = z·c_k/‖c_k‖,  where  c_k = Σ_{s ∈ supports of k} s/‖s‖.
"""

from typing import Any

import jax
import jax.numpy as jnp

from con2em_jax import Adapter, Setting, Trained
from con2em_jax.methods.kit import at_least, entropy, unit


def t3a(trained: Trained, supports: int) -> Any:
    """Builds the step. The state is the supports [K, M, F] and their entropies [K, M], infinite in a vacant place."""
    weight_vectors = trained.params["head"]["kernel"].T
    num_classes, width = weight_vectors.shape

    def joined(state: Any, features: jax.Array) -> Any:
        kept, entropies = state
        logits = trained.classify(trained.params, features)
        is_given = logits.argmax(axis=1) == jnp.arange(num_classes)[:, None]  # [K, n]
        entropies = jnp.concatenate([entropies, jnp.where(is_given, entropy(logits), jnp.inf)], axis=1)
        candidates = jnp.concatenate([kept, is_given[..., None] * unit(features)], axis=1)  # [K, M + n, F]
        surest = jnp.argsort(entropies, axis=1)[:, :supports]
        return jnp.take_along_axis(candidates, surest[..., None], 1), jnp.take_along_axis(entropies, surest, 1)

    def step(state: Any, features: jax.Array, key: jax.Array) -> Any:
        kept, entropies = joined(state, features)
        return (kept, entropies), jnp.inner(features, unit(kept.sum(axis=1)), precision="highest")

    empty = jnp.zeros((num_classes, supports, width)), jnp.full((num_classes, supports), jnp.inf)
    return joined(empty, weight_vectors), step


ADAPTER = Adapter(
    "T3A",
    t3a,
    {"supports": Setting(100, at_least(1), search=lambda rng: rng.choice([1, 5, 20, 50, 100]))},
    needs_images=False,
)
