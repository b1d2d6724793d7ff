"""What labels and shares bring where they might harm: at a site with uneven classes, and at a familiar one."""

import collections

import numpy as np

from con2em_jax.sites.adaptation import TO_LABEL, adaptation, representative_rows, worth_labelling
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.choice import Solution, Solver
from con2em_jax.sites.rehearsal import rehearse

_DOMINANT_SHARES, _DRAWS = (0.8, 0.95), 3
_KEPT_BACK = 5  # pictures of the dominant class, so that some are left to score


def if_uneven(solution: Solution, features: np.ndarray, labels: np.ndarray, kind: str) -> dict[str, float]:
    """Mean gains when the site is cut down so that one class dominates. Each class that is large enough does in turn.

    Every picture that got no label is scored. For plain accuracy, each class's recall weighs as much as its share.
    """
    rng, head, counts = (
        np.random.default_rng(0),
        solution.calibrated,
        np.bincount(labels, minlength=len(solution.head.bias)),
    )
    unknown, gains = np.asarray(solution.cells.unknown(features)), collections.defaultdict(list)
    for dominant in np.flatnonzero(counts >= TO_LABEL + _KEPT_BACK):
        for share in _DOMINANT_SHARES * _DRAWS:
            common = rng.permutation(np.flatnonzero(labels == dominant))[_KEPT_BACK:]
            rare = rng.permutation(np.flatnonzero(labels != dominant))[: round(len(common) * (1 - share) / share)]
            site = np.union1d(common, rare)
            shares = np.where(counts > 0, (1 - share) / (np.count_nonzero(counts) - 1), 0)
            shares[dominant] = share
            asked = worth_labelling(features[site], representative_rows(unknown[site]), np.empty(0, int))
            answered = dict(zip(asked, labels[site][asked], strict=True))
            rest = np.setdiff1d(np.arange(len(labels)), site[asked])
            before = Answers(head(features[rest]), labels[rest]).recalls
            for name, evidence in {"labels": (answered, None), "shares": ({}, shares)}.items():
                adapted = adaptation(head, solution.cells, features[site], unknown[site], *evidence).head
                change = Answers(adapted(features[rest]), labels[rest]).recalls - before
                gains[f"{kind}, uneven: plain gain by {name}"].append(np.nansum(change * shares))
                gains[f"{kind}, uneven: balanced gain by {name}"].append(np.nanmean(change))
    return {name: float(np.mean(values)) for name, values in gains.items()}


def if_familiar(solver: Solver, features: np.ndarray, here: np.ndarray) -> dict[str, float]:
    """Gains at the site of the mask `here`, for a model that has learned from a third of its pictures too."""
    table = solver.table
    unseen = here & ~table.group_folds(here)[0]
    solution, features, labels = solver.solve(~unseen), features[unseen], table.labels[unseen]
    scores = rehearse(solution, features, np.asarray(solution.cells.unknown(features)), labels, table.groups[unseen])
    if not scores:
        return {}
    return {
        "familiar: gain by labels": scores["labelled"] - scores["as_it_is"],
        "familiar: gain by shares": scores["adapted"] - scores["as_it_is"],
        **if_uneven(solution, features, labels, "familiar"),
    }
