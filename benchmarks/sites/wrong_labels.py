"""How far `wrong_labels.csv` can be trusted, by planting errors. The publishers' labels count as right."""

import dataclasses

import numpy as np

from con2em_jax.sites.calibration import fit_temperature
from con2em_jax.sites.choice import Candidate, Solver
from con2em_jax.sites.nested import held_out_pictures
from con2em_jax.sites.suspects import probably_wrong
from con2em_jax.sites.table import Table

_MISLABELLED, _DRAWS = 0.05, 5
_RARE_ONE_IN = 5  # of the first class's pictures is kept, to make it rare


def measure(table: Table) -> list[list[str]]:
    """Rows of text. The counts with planted errors are summed over the draws."""
    candidate = Solver(table).solve(table.sites >= 0).candidate
    is_kept = (table.labels > 0) | (np.arange(len(table.labels)) % _RARE_ONE_IN == 0)
    rows = [["wrong labels", "pictures", "listed, none planted", "planted", "listed", "of those planted"]]
    for name, case in {"as it is": table, "with a rare class": table.take(np.flatnonzero(is_kept))}.items():
        size, counts = len(case.labels), np.zeros(3, int)
        for seed in range(_DRAWS):
            rng = np.random.default_rng(seed)
            planted = rng.random(size) < _MISLABELLED
            labels = (case.labels + planted * rng.integers(1, case.num_classes, size)) % case.num_classes
            listed = _listed(dataclasses.replace(case, labels=labels), candidate)
            counts += [planted.sum(), listed.sum(), (listed & planted).sum()]
        rows.append([name, *map(str, [size, _listed(case, candidate).sum(), *counts])])
    return rows


def _listed(table: Table, candidate: Candidate) -> np.ndarray:
    within = held_out_pictures(Solver(table), candidate)
    return np.concatenate(probably_wrong(within, [fit_temperature(within)] * len(within)))
