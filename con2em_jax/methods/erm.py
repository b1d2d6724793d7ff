"""Empirical risk minimisation: the mean cross-entropy over all source domains.

Vapnik, Statistical Learning Theory, 1998.
"""

from typing import Any

import optax

from con2em_jax.methods.contract import Batch, Method, Params, Parts, Rule, minimise


def erm(parts: Parts) -> Rule:
    def loss(params: Params, state: Any, batch: Batch, draws: Any) -> Any:
        del draws
        logits = parts.classify(params, parts.encode(params, batch.images))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean(), (state, {})

    return minimise(parts, loss)


ERM = Method("ERM", erm)
