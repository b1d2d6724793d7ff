"""Con2EM with the remedies that `remedies.py` compares, as a method's file. With none of them on, it is Con2EM."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from con2em_jax import Bank, Batch, Con2EM, Method, Parts, Rule, Setting, minimise
from con2em_jax.con2em.classifier import SMALLEST_SQUARED_DISTANCE, DistributionClassifier, squared_distances
from con2em_jax.con2em.statistics import Gaussian, StatisticsHeads
from con2em_jax.methods.con2em import con2em
from con2em_jax.models.affine import Affine

RELATIVE_BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)


def relative_logits(classifier: Any, queries: Gaussian, bank: Bank, near: tuple[jax.Array, ...]) -> Any:
    """Eqs. 4 to 6, with bandwidths in units of the root of the mean D² between two seen cells."""
    variance = sum(jnp.var(x, axis=(0, 1), where=bank.seen[..., None]).sum() for x in (bank.mean, bank.std))
    unit = jnp.sqrt(jnp.maximum(2 * variance, SMALLEST_SQUARED_DISTANCE))
    distances = jnp.sqrt(jnp.maximum(squared_distances(queries, bank, near), SMALLEST_SQUARED_DISTANCE))
    embedding = sum(jnp.exp(-distances / (h * unit)) for h in RELATIVE_BANDWIDTHS)
    head = Affine(classifier.num_classes, parent=None)
    return head.apply({"params": classifier.variables["params"]["head"]}, jnp.where(bank.seen.ravel(), embedding, 0))


def spread_within_classes(features: jax.Array, labels: jax.Array, num_classes: int) -> jax.Array:
    """The standard deviation of features [n, F] about their class's mean over all domains. [F], without a gradient."""
    member = jax.nn.one_hot(labels, num_classes, dtype=features.dtype)
    same = jnp.matmul(member / jnp.maximum(member.sum(axis=0), 1), member.T, precision="highest")
    squares = jnp.sum((features - jnp.matmul(same, features, precision="highest")) ** 2, axis=0)
    return jax.lax.stop_gradient(jnp.sqrt(squares / jnp.maximum(len(features) - member.any(axis=0).sum(), 1)))


def remedied(parts: Parts, beta: float, relative_bandwidths: bool, tie_mean: bool, tie_std: bool) -> Rule:
    module = Con2EM(parts.num_domains, parts.num_classes, parts.num_features, beta=beta)

    def replace(labels: jax.Array, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, DistributionClassifier) and relative_bandwidths:
            return relative_logits(context.module, *args)
        result = call(*args, **kwargs)
        if isinstance(context.module, StatisticsHeads):
            (z,) = args
            spread = jnp.broadcast_to(spread_within_classes(z, labels.ravel(), parts.num_classes), z.shape)
            return Gaussian(z if tie_mean else result.mean, spread if tie_std else result.std)
        return result

    def loss(params: Any, bank: Bank, batch: Batch, draws: Any) -> Any:
        head, z = functools.partial(parts.classify, params), parts.encode(params, batch)
        with nn.intercept_methods(functools.partial(replace, batch.labels)):
            return module.loss(params["con2em"], bank, head, z, batch.labels, draws)

    return con2em(parts, beta=beta)._replace(update=minimise(parts, loss).update)


METHOD = Method(
    "Con2EM",
    remedied,
    {"beta": Setting(Con2EM.beta)} | dict.fromkeys(["relative_bandwidths", "tie_mean", "tie_std"], Setting(False)),
)
