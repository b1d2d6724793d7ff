"""Empirical risk minimisation: R̄, the mean cross-entropy over all source domains.

Vapnik, Statistical Learning Theory, 1998.
"""

from con2em_jax.methods.contract import Method, Rule
from con2em_jax.methods.parts import Parts, minimise


def erm(parts: Parts) -> Rule:
    return minimise(parts, lambda params, state, batch, draws: (parts.risk(params, batch), (state, {})))


METHOD = Method("ERM", erm)
