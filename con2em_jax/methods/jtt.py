"""Just train twice: train briefly, then start again with more weight on the examples that were misclassified.

Liu et al., Just Train Twice: Improving Group Robustness without Training Group Information, arXiv 2107.09044.

After the warm-up, which is plain ERM, the weights and the optimizer return to their start. The loss is then

    L = Σ w_i·ℓ_i / Σ w_i,  with w_i = λ for an example of the error set, and 1 for any other.

The paper finds the error set by a pass over the training images, and draws its examples λ times as often. Ours holds
those that were misclassified when the warm-up last drew them. An evaluation in the warm-up can be the selected one.
"""

from typing import Any

import jax
import jax.numpy as jnp

from con2em_jax import Batch, Learned, Method, Parts, Rule, Setting, minimise
from con2em_jax.methods.kit import Metrics, Params, at_least


def jtt(parts: Parts, lam: jax.Array, warmup: jax.Array) -> Rule:
    """Builds the rule. The state marks the error set, among all training examples."""

    def loss(params: Params, errors: jax.Array, batch: Batch, draws: Any) -> Any:
        logits, is_first_stage = parts.classify(params, parts.encode(params, batch)), batch.step < warmup
        weights = jnp.where(errors[batch.ids] & ~is_first_stage, lam, 1)  # [N, B]
        risk = (weights * parts.cross_entropy(logits, batch.labels)).sum() / weights.sum()
        # An example may be drawn twice into one batch, and then either mistake counts.
        marked = errors.at[batch.ids].set(False).at[batch.ids].max(logits.argmax(axis=-1) != batch.labels)
        errors = jnp.where(is_first_stage, marked, errors)
        return risk, (errors, {"error_set": errors.mean()})

    rule = minimise(parts, loss, init=lambda key: ({}, jnp.zeros(parts.num_examples, bool)), restart=warmup)

    def update(learned: Learned, batch: Batch, draws: Any) -> tuple[Learned, Metrics]:
        params = jax.tree.map(lambda *both: jnp.where(batch.step == warmup, *both), parts.pretrained, learned.params)
        return rule.update(learned._replace(params=params), batch, draws)

    return rule._replace(update=update)


METHOD = Method(
    "JTT",
    jtt,
    {
        "lam": Setting(20.0, at_least(1), search=lambda rng: rng.choice([5, 20, 50, 100])),
        "warmup": Setting(200, at_least(0), search=lambda rng: int(10 ** rng.uniform(2, 3))),
    },
    keeps_pretrained=True,
    needs_ids=True,
)
