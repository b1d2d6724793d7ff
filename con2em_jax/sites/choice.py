"""From some sites to a model: chooses among the candidates by holding those sites out in turn, and solves the winner.

`Solver.solve` sees only the pictures that it is given. So scoring its solutions on other sites covers all its choices.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from con2em_jax.features.linear import Linear
from con2em_jax.inference.cells import Cells
from con2em_jax.runtime import console
from con2em_jax.sites import heads
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.calibration import fit_temperature
from con2em_jax.sites.heads import HEADS, Moments
from con2em_jax.sites.table import Encoding, Table

NAME_WEIGHTS = (0.0, 0.3, 1.0, 3.0)  # of the class names' logits, beside a head's
_TRIAL_SIZE = 2000  # the pictures that candidates are tried on
_MARGIN = 2  # the standard errors by which a candidate must beat the first
_ONE_SITE_MARGIN = 1.5  # on the distance at which a picture is unknown, where no site could be held out


class Candidate(NamedTuple):
    encoding: int
    head: str
    names: float


class Solution(NamedTuple):
    candidate: Candidate
    head: Linear
    temperature: float
    cells: Cells

    @property
    def calibrated(self) -> Linear:
        return self.head.scaled(1 / self.temperature)


class _Trial(NamedTuple):
    """What the heads of some pictures say of all."""

    logits: dict[Candidate, np.ndarray]  # [n, K]
    distances: list[np.ndarray]  # [n], for each encoding


class Solver:
    def __init__(self, table: Table) -> None:
        self.table, self._tried_rows = table, table.thinned(_TRIAL_SIZE)
        self._small = table if len(self._tried_rows) == len(table.labels) else table.take(self._tried_rows)
        self._trials: dict[bytes, _Trial] = {}  # two folds share the trial that leaves out both
        self.candidates = [
            Candidate(index, head, weight)
            for index, encoding in enumerate(table.encodings)
            for weight in (NAME_WEIGHTS if encoding.names is not None else [0.0])
            for head in HEADS
        ]

    def solve(self, chosen: np.ndarray) -> Solution:
        """On the pictures of this mask [n]."""
        small, among = self._small, chosen[self._tried_rows]
        folds, scored = self._folds(among)
        logits, distances = self._held_out(among, folds, scored)
        labels, sites = small.labels[scored], small.sites[scored]
        correct = [logits[candidate].argmax(axis=1) == labels for candidate in self.candidates]
        winner = self.candidates[_clearly_best(np.array(correct), small.balanced_weights(scored))]

        by_site = [sites == site for site in np.unique(sites)]
        temperature = fit_temperature([Answers(logits[winner][own], labels[own]) for own in by_site])
        limit = _limit([distances[winner.encoding][own] for own in by_site])
        moments = heads.moments_of(self.table.examples[winner.encoding], chosen)
        (head,) = _heads(self.table, moments, [winner])
        return Solution(winner, head, temperature, cells_of(self.table.encodings[winner.encoding], moments, limit))

    def head(self, candidate: Candidate, chosen: np.ndarray) -> Linear:
        return _heads(self.table, heads.moments_of(self.table.examples[candidate.encoding], chosen), [candidate])[0]

    def _folds(self, among: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Masks: the folds of these pictures, and the pictures that are scored. A lone site is divided by groups."""
        folds, scored = self._small.site_folds(among), among & self._small.is_scored
        if not scored.any():  # the sites are copies of each other, and groups keep those together
            return self._small.group_folds(among), among
        return folds if len(folds) > 1 else self._small.group_folds(among), scored

    def _held_out(self, among: np.ndarray, folds: Sequence[np.ndarray], scored: np.ndarray) -> _Trial:
        """For each `scored` picture, from the pictures `among` the other folds."""
        # With a single group among the pictures tried, nothing can be held out.
        training = [among & ~fold for fold in folds] if len(folds) > 1 else folds
        trials = [self._trial(own) for own in console.progress(training, "Choosing", unit="fold")]
        fold_of, rows = np.argmax(folds, axis=0)[scored], np.flatnonzero(scored)
        return jax.tree.map(lambda *by_fold: np.stack(by_fold)[fold_of, rows], *trials)

    def _trial(self, chosen: np.ndarray) -> _Trial:
        if chosen.tobytes() not in self._trials:
            trial = self._trials[chosen.tobytes()] = _Trial({}, [])
            for index, examples in enumerate(self._small.examples):
                moments, features = heads.moments_of(examples, chosen), np.asarray(examples.features)
                own = [candidate for candidate in self.candidates if candidate.encoding == index]
                for candidate, head in zip(own, _heads(self._small, moments, own), strict=True):
                    trial.logits[candidate] = head(features)
                distances = np.zeros(len(chosen), np.float32)
                distances[~chosen] = cells_of(self._small.encodings[index], moments, 1).distance(features[~chosen])
                trial.distances.append(distances)
        return self._trials[chosen.tobytes()]

    def describe(self, candidate: Candidate) -> dict[str, Any]:
        weights = self.table.encodings[candidate.encoding].weights
        return {"encoder": weights, "head": candidate.head, "weight_of_names": candidate.names}


def _heads(table: Table, moments: Moments, candidates: Sequence[Candidate]) -> list[Linear]:
    """For candidates of one encoding."""
    examples, names = table.examples[candidates[0].encoding], table.encodings[candidates[0].encoding].names
    solved = jax.device_get({name: HEADS[name](examples, moments) for name in {own.head for own in candidates}})
    named = None if names is None else jax.device_get(heads.by_names(names, moments))
    return [
        jax.tree.map(np.add, solved[own.head], named.scaled(own.names)) if named and own.names else solved[own.head]
        for own in candidates
    ]


def cells_of(encoding: Encoding, moments: Moments, limit: float) -> Cells:
    whitening = heads.whitening(moments, encoding.last_width)
    own = jax.device_get(moments)
    return Cells(own.cell_means[own.counts > 0], own.centre + own.means, np.asarray(whitening), np.float32(limit))


def _clearly_best(correct: np.ndarray, weights: np.ndarray) -> int:
    """Of answers [candidates, n]. The first stays unless another beats it by more than chance would."""
    gains, weights = correct.astype(float) - correct[0], weights / weights.sum()
    means = gains @ weights
    return int(np.argmax(means - _MARGIN * np.sqrt((gains - means[:, None]) ** 2 @ weights**2)))


def _limit(distances: Iterable[np.ndarray]) -> float:
    """Beyond nearly all the pictures of nearly every held-out site, since the next site may be stranger yet."""
    by_site = [np.quantile(own, 0.95) for own in distances]
    return max(float(np.quantile(by_site, 0.9)) * (1 if len(by_site) > 1 else _ONE_SITE_MARGIN), 1e-6)
