"""Carries a calibrated head to a new site, as far as that site's labels or its class shares give evidence.

Unlabelled pictures alone give none. A site whose features have moved may look different, or may just have more of one
class. Before and after, the head treats all classes as equally important, so that a rare one is still found.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from con2em_jax.features.linear import Linear, descend
from con2em_jax.inference.cells import Cells

TO_LABEL = 20
_TRUST = 4  # in a label, as the inverse of the penalty on what it may change
_CONVINCING = 4  # the mistakes among the labelled pictures at which the whole correction is made
_UNSEEN = 0.25  # added to each class's count of labels, so that one without any stays possible
_MOST_CLUSTERED = 5000


class Adaptation(NamedTuple):
    """A site's model, and what it makes of the site's n pictures."""

    head: Linear
    cells: Cells  # moved to the site
    labels: Mapping[int, int]  # by row
    unknown: np.ndarray  # [n], the scores before
    before: np.ndarray  # [n], the answers
    after: np.ndarray


def adaptation(
    head: Linear,
    cells: Cells,
    features: np.ndarray,
    unknown: np.ndarray,
    labels: Mapping[int, int],
    shares: np.ndarray | None = None,
) -> Adaptation:
    """Adapts by the `labels` of some rows and by the class `shares` [K], if there are any.

    `features` [n, F] are the site's, and `unknown` [n] their scores.
    """
    adapted = head
    if shares is not None:
        typical = features[representative_rows(unknown)]
        look = _cautious_mean(typical - np.float32(shares) @ cells.class_means)
        adapted, cells = _without(look, adapted), cells.moved(look)
    if labels:
        rows, classes = np.array(list(labels)), np.array(list(labels.values()))
        # Each labelled picture is compared with its own class, so it doesn't matter which classes were labelled.
        look = _cautious_mean(features[rows] - cells.class_means[classes])
        corrected = _taught(_without(look, adapted), features, rows, classes)
        # Labels that the head gets right already are no reason to change it, and one mistake may be chance.
        mistakes = np.count_nonzero(adapted(features[rows]).argmax(axis=1) != classes)
        adapted, cells = adapted.towards(corrected, min(int(mistakes) / _CONVINCING, 1)), cells.moved(look)
    return Adaptation(adapted, cells, labels, unknown, head(features).argmax(axis=1), adapted(features).argmax(axis=1))


def representative_rows(unknown: np.ndarray) -> np.ndarray:
    """The pictures that may speak for a site, by their `unknown` scores [n]. Foreign ones don't, unless most are."""
    is_familiar = unknown <= 1
    if is_familiar.mean() < 0.5:
        return np.arange(len(unknown))
    return np.flatnonzero(is_familiar)


def _cautious_mean(differences: np.ndarray) -> np.ndarray:
    """The mean [F] of differences [n, F], drawn towards zero, since a few pictures tell little of a site."""
    return differences.sum(axis=0) / np.float32(len(differences) + 2)


def _without(look: np.ndarray, head: Linear) -> Linear:
    """The head that first subtracts a site's `look` [F] from the features."""
    return Linear(head.kernel, head.bias - look @ head.kernel)


def _taught(head: Linear, features: np.ndarray, rows: np.ndarray, classes: np.ndarray) -> Linear:
    """The head, corrected as little as the `classes` of these `rows` of the site allow.

    While the correction is solved, the logarithm of each class's count is added to the logits. That explains why some
    classes have more labels, so the correction need not, and a class without labels does not vanish. This is known
    as logit adjustment.
    """
    targets = np.eye(len(head.bias))[classes]
    given = head(features[rows]) + np.log(targets.sum(axis=0) + _UNSEEN)
    centre, length = features.mean(axis=0), np.sqrt(features.var(axis=0).sum() + 1e-8)
    correction = descend([(features[rows], targets / len(rows), given)], centre, length, 1 / (_TRUST * len(rows)))
    return jax.tree.map(np.add, head, jax.device_get(correction))


def worth_labelling(features: np.ndarray, rows: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """The `rows` that best stand for the site: those nearest to k-means' centres, beside the `labelled` ones."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(rows)[:_MOST_CLUSTERED]
    if len(rows) <= TO_LABEL:
        return np.sort(rows)
    points = features[rows]
    squares = np.sum(points**2, axis=1, keepdims=True)

    def distances(centres: np.ndarray) -> np.ndarray:
        return np.maximum(squares - 2 * points @ centres.T + np.sum(centres**2, axis=1), 1e-12)

    covered = distances(features[labelled]).min(axis=1, initial=1e9)
    centres, gaps = points[:0], covered.astype(float)
    for _ in range(TO_LABEL):  # Arthur and Vassilvitskii's k-means++
        centres = np.vstack([centres, points[rng.choice(len(points), p=gaps / gaps.sum())]])
        gaps = np.minimum(gaps, distances(centres[-1:])[:, 0])
    for _ in range(10):
        found = distances(centres)
        members = np.float32(found <= np.minimum(found.min(axis=1), covered)[:, None])
        sizes = members.sum(axis=0)[:, None]
        centres = np.where(sizes > 0, members.T @ points / np.maximum(sizes, 1), centres)
    return np.sort(rows[linear_sum_assignment(distances(centres))[0]])
