"""Temperature scaling on held-out sites. Guo, Pleiss, Sun and Weinberger, arXiv 1706.04599.

Throughout, each site weighs the same, however many images it has: the next site is like any of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from con2em_jax.sites.folds import Answers

_BOUNDS = (0.05, 50)


def fit_temperature(sites: Sequence[Answers]) -> float:
    """The T for which softmax(logits / T) has the least cross-entropy.

    Of n images, each target gives 1/(n + 2) to the runner-up, as in Platt scaling. Otherwise answers that are all
    right would call for certainty. An image of a class that its model lacks tells nothing of T, and is left out.
    """
    usable = [Answers(*(x[np.isfinite(own.logits[np.arange(len(x)), own.labels])] for x in own)) for own in sites]
    usable = [own for own in usable if len(own.labels)]
    doubt = 1 / (sum(len(own.labels) for own in usable) + 2)

    def loss(log_temperature: float) -> float:
        total = 0.0
        for logits, labels in usable:
            log_p, rows = log_softmax(logits.astype(float) / np.exp(log_temperature), axis=1), np.arange(len(labels))
            true = log_p[rows, labels].copy()
            log_p[rows, labels] = -np.inf
            total -= np.mean((1 - doubt) * true + doubt * log_p.max(axis=1))
        return total

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_BOUNDS), method="bounded").x)) if usable else 1.0


def fair_temperatures(sites: Sequence[Answers]) -> list[float]:
    """For each site, the T of the others alone, so that calibration too is judged on a site that it never saw."""
    return [fit_temperature([*sites[:index], *sites[index + 1 :]]) for index in range(len(sites))]


class Pooled(NamedTuple):
    """All sites' answers. The weights sum to 1."""

    confidence: np.ndarray
    correct: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, sites: Sequence[Answers], temperatures: Sequence[float]) -> "Pooled":
        return cls(
            np.concatenate([own.confidence(t) for own, t in zip(sites, temperatures, strict=True)]),
            np.concatenate([own.correct for own in sites]),
            np.concatenate([np.full(len(own.labels), 1 / len(own.labels) / len(sites)) for own in sites]),
        )

    def reliability(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weight, the mean confidence and the accuracy of each tenth of the confidence scale that has answers."""
        bins = np.minimum(10 * self.confidence, 9).astype(int)
        weight, stated, right = (np.bincount(bins, self.weights * x, 10) for x in (1, self.confidence, self.correct))
        used = weight > 0
        return weight[used], stated[used] / weight[used], right[used] / weight[used]

    def error(self) -> float:
        """The expected calibration error."""
        weight, stated, right = self.reliability()
        return float(weight @ np.abs(stated - right))

    def answered(self, threshold: float) -> tuple[float, float | None]:
        """The share of images at or above a threshold, and the accuracy among them."""
        weights = self.weights * (self.confidence >= threshold)
        return float(weights.sum()), float(weights @ self.correct / weights.sum()) if weights.any() else None
