"""What `adapt` would bring, tried on each held-out site with the model that never saw it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from con2em_jax.sites.adaptation import TO_LABEL, adaptation, representative_rows, worth_labelling
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.choice import Solution

WORTH_IT = 0.02  # a gain in balanced accuracy
_PARTS = 4  # of a site's groups, each of which is scored in turn
_SCORES = ("as_it_is", "adapted", "labelled")

Rehearsal = dict[str, float]  # balanced accuracies


def rehearse(
    solution: Solution, features: np.ndarray, unknown: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> Rehearsal | None:
    """For one site's features [n, F], and `unknown` scores, labels and groups [n]. None if it can show nothing.

    Each part of the groups is answered by a model that was adapted on the other parts alone: once told their class
    shares ("adapted"), and once with the labels that it asked for ("labelled"). So all scores are over the same
    pictures, and no picture shares a group, such as its patient, with one that was labelled.
    """
    parts = _parts(groups)
    if len(labels) < 2 * TO_LABEL or len(np.unique(labels)) < 2 or len(np.unique(parts)) < 2:
        return None  # at a site of one class, always answering that class would score 100%
    head, cells = solution.calibrated, solution.cells
    logits = {score: head(features) for score in _SCORES}
    for part in np.unique(parts):
        scored, given = parts == part, parts != part
        shares = np.bincount(labels[given], minlength=len(head.bias)) / given.sum()
        asked = worth_labelling(features[given], representative_rows(unknown[given]), np.empty(0, int))
        answered = dict(zip(asked, labels[given][asked], strict=True))
        adapt = functools.partial(adaptation, head, cells, features[given], unknown[given])
        logits["adapted"][scored] = adapt({}, shares).head(features[scored])
        logits["labelled"][scored] = adapt(answered).head(features[scored])
    return {score: Answers(logits[score], labels).balanced_accuracy for score in _SCORES}


def summarise(by_site: Mapping[str, Rehearsal | None]) -> dict[str, Any] | None:
    sites = {name: scores for name, scores in by_site.items() if scores}
    if not sites:
        return None
    means = {score: float(np.mean([scores[score] for scores in sites.values()])) for score in _SCORES}
    return means | {"labels": TO_LABEL, "sites": sites}


def _parts(groups: np.ndarray) -> np.ndarray:
    """The part [n] of each picture. Groups are dealt out whole, in a seeded order."""
    names, group_of = np.unique(groups, return_inverse=True)
    return np.random.default_rng(0).permutation(len(names))[group_of] % _PARTS
