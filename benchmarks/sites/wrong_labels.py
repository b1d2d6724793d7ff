"""How far `wrong_labels.csv` can be trusted, by planting errors. The publishers' labels count as right."""

import dataclasses
import functools

import numpy as np

from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.solver import Candidate, Encoding, Solver
from con2em_jax.sites.suspects import calibrated_by_site, probably_wrong

_MISLABELLED, _DRAWS = 0.05, 5
_RARE_ONE_IN = 5  # of the first class's pictures is kept, to make it rare


def measure(solver: Solver) -> list[list[str]]:
    """Returns rows of text. The counts with planted errors are summed over the draws."""
    every_row, (encoding,) = np.arange(len(solver.examples)), solver.encodings
    candidate = solver.solve(every_row >= 0).candidate
    with_rare_class = np.flatnonzero((solver.examples.labels > 0) | (every_row % _RARE_ONE_IN == 0))
    table = [["wrong labels", "pictures", "listed, none planted", "planted", "listed", "of those planted"]]
    for name, rows in {"as it is": every_row, "with a rare class": with_rare_class}.items():
        examples, kept = solver.examples.take(rows), encoding._replace(features=encoding.features[rows])
        kept = kept._replace(shaken=functools.partial(_shaken_among, encoding, rows))
        counts = np.zeros(3, int)
        for seed in range(_DRAWS):
            rng = np.random.default_rng(seed)
            planted = rng.random(len(rows)) < _MISLABELLED
            labels = (
                examples.labels + planted * rng.integers(1, examples.num_classes, len(rows))
            ) % examples.num_classes
            listed = _listed(dataclasses.replace(examples, labels=labels), kept, candidate)
            counts += [planted.sum(), listed.sum(), (listed & planted).sum()]
        table.append([name, *map(str, [len(rows), _listed(examples, kept, candidate).sum(), *counts])])
    return table


def _shaken_among(encoding: Encoding, kept: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return encoding.shaken(kept[rows])


def _listed(examples: Examples, encoding: Encoding, candidate: Candidate) -> np.ndarray:
    logits = calibrated_by_site(Solver(examples, [encoding]).logits_by_groups(candidate), examples)
    return probably_wrong(Answers(logits, examples.labels), examples.sites)
