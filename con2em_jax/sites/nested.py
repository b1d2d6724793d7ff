"""Scores the whole procedure of `Solver` on sites that it was not given, and its model on pictures it was not given."""

from typing import NamedTuple

import numpy as np

from con2em_jax.runtime import console
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.choice import Candidate, Solver
from con2em_jax.sites.rehearsal import Rehearsal, rehearse


class HeldOut(NamedTuple):
    """One site, as a solution that never saw it found it."""

    answers: Answers
    temperature: float
    candidate: Candidate
    unknown: float  # the share of its pictures that were marked so
    rehearsal: Rehearsal | None


def held_out_sites(solver: Solver) -> dict[int, HeldOut]:
    """By the site's number, on its pictures that no other site has. Empty unless two sites or more have such."""
    table, found = solver.table, {}
    if len(np.unique(table.sites[table.is_scored])) < 2:
        return {}
    folds = [fold for fold in table.site_folds(np.ones(len(table.labels), bool)) if table.is_scored[fold].any()]
    for fold in console.progress(folds, "Holding out sites", unit="fold"):
        solution, rows = solver.solve(~fold), np.flatnonzero(fold & table.is_scored)
        features = np.asarray(table.encodings[solution.candidate.encoding].features)[rows]
        labels, sites, groups = table.labels[rows], table.sites[rows], table.groups[rows]
        unknown = np.asarray(solution.cells.unknown(features))
        for site in np.unique(sites).tolist():
            here = sites == site
            found[site] = HeldOut(
                Answers(solution.head(features[here]), labels[here]),
                solution.temperature,
                solution.candidate,
                unknown=float(np.mean(unknown[here] > 1)),
                rehearsal=rehearse(solution, features[here], unknown[here], labels[here], groups[here]),
            )
    return dict(sorted(found.items()))


def held_out_pictures(solver: Solver, candidate: Candidate) -> list[Answers]:
    """For each site, from heads that saw every site but not the picture's group."""
    table = solver.table
    features = np.asarray(table.encodings[candidate.encoding].features)
    logits = np.zeros((len(table.labels), table.num_classes), np.float32)
    for fold in console.progress(table.group_folds(np.ones(len(logits), bool)), "Checking labels", unit="fold"):
        logits[fold] = solver.head(candidate, ~fold)(features)[fold]
    return [Answers(logits[table.sites == site], table.labels[table.sites == site]) for site in np.unique(table.sites)]
