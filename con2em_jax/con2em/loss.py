"""One step of Algorithm 1, from features to the loss: Eqs. 13 to 15."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from con2em_jax.con2em import augmentation
from con2em_jax.con2em.bank import Bank, empty_bank, update_bank
from con2em_jax.con2em.classifier import DistributionClassifier
from con2em_jax.con2em.statistics import Gaussian, StatisticsHeads, cell_means, find_cells, tied_statistics


class Draws(NamedTuple):
    """All that is random in one step."""

    noise: jax.Array  # [N, B, F], ε of Eq. 11
    gamma: jax.Array  # γ of Eq. 12
    partner: jax.Array  # [N·K], π of Eq. 12: each present cell's partner, and −1 for an absent cell


@dataclass(frozen=True)
class Con2EM:
    """Con2EM on features, as pure functions, for use with any encoder and head.

    Attributes:
      num_domains: N, the source domains.
      num_classes: K.
      num_features: F.
      alpha: γ is drawn from Beta(α, α).
      beta: the weight of the distribution loss. 0 is Table III's "w/o L_dis".
      lam: λ, the share of a cell in its blend with the Universum.
      rho: the bank's momentum.
      mixup: whether the distribution loss has its mixed term. False is Table III's "w/o P̂^aug".
      tied: whether `tied_statistics` replaces the statistics heads. This is not in the paper.
    """

    num_domains: int
    num_classes: int
    num_features: int
    _: KW_ONLY
    alpha: float = 0.2
    beta: float = 0.01
    lam: float = 0.5
    rho: float = 0.95
    mixup: bool = True
    tied: bool = False

    def init(self, key: jax.Array) -> tuple[Any, Bank]:
        """The parameters of the statistics heads and the distribution classifier, and an empty bank."""
        heads_key, classifier_key = jax.random.split(key)
        bank = empty_bank(self.num_domains, self.num_classes, self.num_features)
        example = jnp.zeros((1, self.num_features))
        heads = {} if self.tied else {"statistics": StatisticsHeads().init(heads_key, example)["params"]}
        classifier = DistributionClassifier(self.num_classes).init(classifier_key, Gaussian(example, example), bank)
        return heads | {"classifier": classifier["params"]}, bank

    def draw(self, key: jax.Array, labels: jax.Array) -> Draws:
        """The draws for a batch with labels [N, B]."""
        noise_key, gamma_key, partner_key = jax.random.split(key, 3)
        return Draws(
            noise=jax.random.normal(noise_key, (*labels.shape, self.num_features)),
            gamma=jax.random.beta(gamma_key, self.alpha, self.alpha),
            partner=augmentation.draw_partners(partner_key, find_cells(labels, self.num_classes)),
        )

    def loss(
        self,
        params: Any,
        bank: Bank,
        head: Callable[[jax.Array], jax.Array],
        features: jax.Array,
        labels: jax.Array,
        draws: Draws,
    ) -> tuple[jax.Array, tuple[Bank, dict[str, jax.Array]]]:
        """Eq. 15: L = CE(head(z), y) + CE(head(x), y) + β·L_dis.

        Args:
          params: as `init` made them.
          bank: the bank before this batch.
          head: the instance classifier, [..., F] → [..., K].
          features: z, [N, B, F].
          labels: y, [N, B].
          draws: from `draw`.

        Returns:
          The loss, then the updated bank and the metrics, as `jax.grad` wants them with `has_aux`.
        """
        if features.shape != draws.noise.shape or len(features) != self.num_domains:
            expected = f"[{self.num_domains}, B, {self.num_features}]"
            raise ValueError(f"Features must be {expected} and labels [N, B], not {features.shape} and {labels.shape}.")
        z = features.reshape(-1, self.num_features).astype(jnp.promote_types(features.dtype, jnp.float32))
        cells = find_cells(labels, self.num_classes)

        examples: Any = (
            tied_statistics(z, labels.ravel(), self.num_classes)
            if self.tied
            else StatisticsHeads().apply({"params": params["statistics"]}, z)
        )
        observed = cell_means(examples, cells)
        bank = update_bank(bank, observed, cells, self.rho)
        generated = augmentation.generate(observed, augmentation.universum(observed, cells), self.lam)
        x = augmentation.resample(generated, cells, draws.noise.reshape(z.shape))

        # Eq. 13.
        terms = {
            name: optax.softmax_cross_entropy_with_integer_labels(head(inputs), labels.ravel()).mean()
            for name, inputs in [("real", z), ("resampled", x)]
        }

        # Eq. 14. A row holds the queries, their targets, and the cells that they were made from.
        targets = jax.nn.one_hot(cells.ids % self.num_classes, self.num_classes, dtype=z.dtype)
        queries = {"observed": (observed, targets, [cells.ids]), "generated": (generated, targets, [cells.ids])}
        if self.mixup:
            partner = cells.slot[draws.partner[cells.ids]]
            mixed, mixed_targets = jax.tree.map(
                lambda v: augmentation.mix(v, partner, draws.gamma), (observed, targets)
            )
            queries["mixed"] = (mixed, mixed_targets, [cells.ids, cells.ids[partner]])

        classifier, variables = DistributionClassifier(self.num_classes), {"params": params["classifier"]}
        logits: dict[str, Any] = {}
        for name, (query, target, near) in queries.items():
            logits[name] = classifier.apply(variables, query, bank, tuple(near))
            terms[name] = cells.mean(optax.softmax_cross_entropy(logits[name], target))

        total = terms["real"] + terms["resampled"] + self.beta * sum(terms[name] for name in queries)
        metrics = {f"loss_{name}": term for name, term in terms.items()} | {
            "distribution_accuracy": cells.mean(logits["observed"].argmax(axis=1) == targets.argmax(axis=1)),
            "mean_to_feature_norm": jnp.linalg.norm(examples.mean) / jnp.maximum(jnp.linalg.norm(z), 1e-12),
            "cells_seen": bank.seen.mean(),
        }
        return total, (bank, metrics)
