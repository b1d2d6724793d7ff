"""Tries what `adapt` would bring, on a held-out site and with the model that never saw it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from con2em_jax.sites.adaptation import Unadapted, adaptation
from con2em_jax.sites.asking import TO_LABEL, draw
from con2em_jax.sites.calibration import Answers

WORTH_IT = 0.02  # the gain in balanced accuracy from which adapting is advised
SCORES = ("as_it_is", "adapted", "labelled")
_PARTS = 4  # of a site's groups, each of which is scored in turn

Rehearsal = dict[str, float]  # a balanced accuracy for each of the `SCORES`


def rehearse(site: Unadapted, labels: np.ndarray) -> Rehearsal | None:
    """Scores `adaptation` on one site, whose pictures have these labels [n]. None if it can show nothing.

    Each part of the groups is answered by a model that was adapted on the other parts alone: once told their class
    shares ("adapted"), and once with the labels that it asked for ("labelled"). So all scores are over the same
    pictures, and no picture shares a group, such as its patient, with one that was labelled.
    """
    names, group_of = np.unique(site.groups, return_inverse=True)
    if len(labels) < 2 * TO_LABEL or len(np.unique(labels)) < 2 or len(names) < 2:
        return None  # at a site of one class, always answering that class would score 100%
    parts = np.random.default_rng(0).permutation(len(names))[group_of] % _PARTS
    logits = {score: site.outputs.logits.copy() for score in SCORES}
    for part in np.unique(parts):
        scored, given = np.flatnonzero(parts == part), parts != part
        shares = np.bincount(labels[given], minlength=site.kernel.shape[1]) / given.sum()
        answered = {row: labels[row] for row in draw(site.points, site.groups, np.flatnonzero(given))}
        logits["adapted"][scored] = site.logits_with(adaptation(site, {}, shares, given).correction, scored)
        logits["labelled"][scored] = site.logits_with(adaptation(site, answered, None, given).correction, scored)
    return {score: Answers(logits[score], labels).balanced_accuracy for score in SCORES}


def summarise_rehearsals(by_site: Mapping[str, Rehearsal | None]) -> dict[str, Any] | None:
    """Returns the summary's "rehearsal": the means over the sites that had one, and each site's."""
    sites = {name: scores for name, scores in by_site.items() if scores}
    if not sites:
        return None
    means = {score: float(np.mean([scores[score] for scores in sites.values()])) for score in SCORES}
    return means | {"labels": TO_LABEL, "sites": sites}
