"""Corrects a model's logits for a new site, as far as that site's labels or its class shares give evidence.

Unlabelled pictures alone give none. A site whose features have moved may look different, or may just have more of one
class. With labels, the site gets Gaussian cells of its own, like one more row of Con2EM's bank, and their logits join
the model's. Before and after, the model treats all classes as equally important, so that a rare one is still found.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from con2em_jax.features.linear import Linear, widened
from con2em_jax.inference.model import Cells, Model, Outputs

_PRIOR_PICTURES = 3  # that a class's mean at the training sites counts as, beside its labelled pictures here
_PRIOR_SPREAD = 20  # and that the training sites' covariance counts as
_UNLABELLED = 0.2  # the weight of a picture that the cells have claimed, beside one with a label
_ROUNDS = 4  # of claiming
_SAY = 2.5  # how much further the logits of the site's cells spread than the model's
_LEAST_SPREAD = 4
_MOST_CLAIMED = 2000
_CONVINCING = 4  # the mistakes among the labelled pictures at which the whole correction is made
_RIDGE = 1e-3  # of the regression of logits on features, as a share of a feature's mean variance

Labels = Mapping[int, int]  # classes by row. Those from K on are new to the model


@dataclasses.dataclass(frozen=True)
class Unadapted:
    """What a model of K classes makes of a site's n pictures."""

    outputs: Outputs  # calibrated
    kernel: np.ndarray  # [F, K], how the logits follow the features
    cells: Cells
    groups: np.ndarray  # [n], numbered

    @functools.cached_property
    def origin(self) -> np.ndarray:
        """The features [F] from which `points` are measured."""
        return self.cells.class_means.mean(axis=0)

    @functools.cached_property
    def points(self) -> np.ndarray:
        """The pictures [n, F] in the space where the training sites' cells are round."""
        return (self.outputs.features - self.origin) @ self.cells.whitening

    def logits_with(self, correction: Linear, rows: np.ndarray) -> np.ndarray:
        """Returns the corrected logits [m, K or more] of these rows [m]."""
        return widened(self.outputs.logits[rows], len(correction.bias)) + correction(self.outputs.features[rows])


class Adaptation(NamedTuple):
    """What a model needs at a new site."""

    correction: Linear  # of the features, to be added to the calibrated logits. It has a column for each new class too
    look: np.ndarray  # [F], what the site adds to the features


def adaptation(
    site: Unadapted, labels: Labels, shares: np.ndarray | None = None, among: np.ndarray | None = None
) -> Adaptation:
    """Adapts a model to a site. Without labels and shares, the correction is zero.

    Args:
      site: what the model makes of it.
      labels: the classes of some of its pictures.
      shares: [K], how common each of the model's classes is among the pictures.
      among: the mask [n] of the pictures that it may look at, with or without their labels. By default it is all.
    """
    (logits, features, unknown), class_means = site.outputs, site.cells.class_means
    among = np.ones(len(features), bool) if among is None else among
    num_classes = max([len(class_means) - 1, *labels.values()]) + 1
    speaking = np.flatnonzero(among)[representative_rows(unknown[among])]
    look = np.zeros(features.shape[1], np.float32)
    if shares is not None:
        look = _cautious_mean(features[speaking] - np.float32(shares) @ class_means)
    rows = np.array([row for row in labels if among[row]], int)
    classes = np.array([labels[row] for row in rows], int)

    # Each labelled picture is compared with its own class, so it doesn't matter which classes were labelled.
    is_known = classes < len(class_means)
    further_look = _cautious_mean(features[rows[is_known]] - (class_means[classes[is_known]] + look))
    # Labels that the model gets right already are no reason to change it, and one mistake may be chance.
    mistakes = np.count_nonzero((logits[rows] - look @ site.kernel).argmax(axis=1) != classes)
    strength = min(mistakes / _CONVINCING, 1) if is_known.all() else 1

    correction = _without_look(site, look + strength * further_look, rows, classes, num_classes)
    if strength:
        unlabelled = np.random.default_rng(0).permutation(np.setdiff1d(speaking, rows))[:_MOST_CLAIMED]
        by_model = site.logits_with(correction, unlabelled)
        by_cells = _by_own_cells(site, class_means + look + further_look, rows, classes, unlabelled, by_model)
        correction = correction.plus(by_cells.scaled(strength))
    return Adaptation(Linear(*map(np.float32, correction)), look + further_look)


def _without_look(site: Unadapted, look: np.ndarray, rows: np.ndarray, classes: np.ndarray, num_classes: int) -> Linear:
    """The correction that subtracts a site's `look` [F] from the features.

    It gives a new class the logit of the classes that its pictures are taken for, so that the site's cells decide
    between them.
    """
    (logits, features, _), shift = site.outputs, -look @ site.kernel
    kernel, bias = widened(np.zeros_like(site.kernel), num_classes), widened(shift, num_classes)
    for new in range(len(shift), num_classes):
        if not len(own := rows[classes == new]):
            bias[new] = -np.inf
            continue
        resemblance = softmax(logits[own] + shift, axis=1).mean(axis=0)
        kernel[:, new] = site.kernel @ resemblance
        bias[new] = np.mean((logits[own] + shift) @ resemblance - features[own] @ kernel[:, new])
    return Linear(kernel, bias)


def _by_own_cells(
    site: Unadapted,
    expected_means: np.ndarray,
    rows: np.ndarray,
    classes: np.ndarray,
    unlabelled: np.ndarray,
    by_model: np.ndarray,
) -> Linear:
    """Returns the head of a Gaussian for each class at this site, with one covariance.

    A class's mean starts at its `expected_means` [K, F], and moves towards its labelled `rows`. Then, in a few rounds,
    it claims the `unlabelled` pictures that it and the logits `by_model` together favour, and moves towards those too.
    """
    whitening, one_hot = site.cells.whitening, np.eye(by_model.shape[1], dtype=np.float32)
    labelled, others = site.points[rows], site.points[unlabelled]
    expected = (expected_means - site.origin) @ whitening
    prior_pictures = np.where(_are_contradicted(expected, labelled, classes), 0, np.float32(_PRIOR_PICTURES))
    priors = prior_pictures[:, None] * expected
    sums = widened(priors.T, len(one_hot)).T + one_hot[classes].T @ labelled
    counts = widened(prior_pictures, len(one_hot)) + one_hot[classes].sum(axis=0)
    counts = np.maximum(counts, 1)  # for a new class whose labels are all held out

    residuals = labelled - (sums / counts[:, None])[classes]
    rounded = _rounding(residuals / np.sqrt(np.float32(len(rows) + _PRIOR_SPREAD)))
    sums, others = rounded(sums), rounded(others)

    spread = max(_SAY * _spread(site.cells.class_means, site.kernel), _LEAST_SPREAD)
    claims = np.zeros_like(by_model, np.float32)
    for _ in range(_ROUNDS + 1):
        totals = counts + claims.sum(axis=0)
        means = (sums + claims.T @ others) / totals[:, None]
        scale = spread / _spread(means, means.T)
        squares = np.sum(others**2, axis=1, keepdims=True) - 2 * others @ means.T + np.sum(means**2, axis=1)
        # Each picture is measured from the mean without itself. In so many dimensions it would never leave its class.
        squares *= (totals / (totals - claims)) ** 2
        claims = _UNLABELLED * one_hot[np.argmax(by_model - scale * squares / 2, axis=1)]

    kernel = whitening @ rounded(means).T
    return Linear(kernel, -site.origin @ kernel - np.sum(means**2, axis=1) / 2).scaled(scale)


def _are_contradicted(means: np.ndarray, labelled: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Marks each of K classes whose several `labelled` points [m, F] all lie nearer to other `means` [K, F].

    Such a class is another thing at this site, and what it was elsewhere would only mislead.
    """
    nearest = np.argmax(labelled @ means.T - np.sum(means**2, axis=1) / 2, axis=1)
    is_of_class = classes == np.arange(len(means))[:, None]  # [K, m]
    return (is_of_class.sum(axis=1) >= _PRIOR_PICTURES) & ~(is_of_class & (nearest == classes)).any(axis=1)


def _spread(means: np.ndarray, kernel: np.ndarray) -> float:
    """Returns how far the logits differ that a kernel [F, K] gives to the classes' means [K, F]."""
    return float(np.sqrt(np.var((means - means.mean(axis=0)) @ kernel, axis=1).mean() + 1e-12))


def _rounding(residuals: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the map of points [m, F] by (I + RᵀR)^−½, which makes round the covariance that has these residuals R."""
    _, lengths, directions = np.linalg.svd(residuals, full_matrices=False)
    shortening = 1 - (1 + lengths**2) ** -0.5
    return lambda points: points - (points @ directions.T * shortening) @ directions


def kernel_of(model: Model, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Returns the kernel [F, K] by which a model's logits follow its features.

    Behind a method's own predictor they need not be linear, so there it is estimated from these pictures.
    """
    head = model.affine_head()
    return np.asarray(head.kernel) if head else regressed_kernel(logits, features)


def regressed_kernel(logits: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Returns the kernel [F, K] of the ridge regression of logits [n, K] on features [n, F]."""
    centred = features - features.mean(axis=0, dtype=float)
    scatter = centred.T @ centred
    ridge = (_RIDGE * scatter.diagonal().mean() + 1e-12) * np.eye(len(scatter))
    return np.linalg.solve(scatter + ridge, centred.T @ logits).astype(np.float32)


def representative_rows(unknown: np.ndarray) -> np.ndarray:
    """Returns the pictures that may speak for a site, by their scores [n]. Foreign ones don't, unless most are."""
    is_familiar = unknown <= 1
    if 2 * is_familiar.sum() < len(unknown):
        return np.arange(len(unknown))
    return np.flatnonzero(is_familiar)


def _cautious_mean(differences: np.ndarray) -> np.ndarray:
    """The mean [F] of differences [n, F], drawn towards zero, since a few pictures tell little of a site."""
    return differences.sum(axis=0) / np.float32(len(differences) + 2)
