"""Chooses a head by holding out its training sites in turn, and solves the winner.

`Solver.solve` sees only the pictures that it is given. So scoring its solutions on other sites covers all its choices.

Where the plain heads are weak, some pictures are encoded again in a shaken view. The directions in which that moves the
features are added to the Gaussians' covariance, so that a head learns to ignore them. Predicting costs no more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from con2em_jax.features.linear import Linear
from con2em_jax.inference.model import Cells
from con2em_jax.runtime import console
from con2em_jax.sites import heads
from con2em_jax.sites.calibration import Answers, Calibration
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.heads import HEADS, LabelledFeatures, Moments
from con2em_jax.sites.held_out import Unseen

_NAME_WEIGHTS = (0.0, 0.3, 1.0, 3.0)  # of the class names' logits, beside a head's
_SAMPLE_SIZE = 2000  # the pictures that candidates are tried on
_MARGIN = 2  # the standard errors by which a candidate must beat the first
_STRONG = 0.9  # the balanced accuracy at held-out sites from which no picture is shaken
_MOST_SHAKEN = 800  # pictures
_SHAKEN_WEIGHT = 0.5  # of their covariance, beside that within the cells


class Encoding(NamedTuple):
    """What one encoder makes of the n examples, and of the class names if it can read."""

    weights: str
    features: np.ndarray  # [n, F]
    last_width: int  # the features of its last layer come first
    names: np.ndarray | None = None  # [K, F]
    shaken: Callable[[np.ndarray], np.ndarray] | None = None  # encodes a shaken view of these m rows, to [m, F]


class Candidate(NamedTuple):
    """One kind of model."""

    encoding: int  # an index
    head: str  # a key of `HEADS`
    weight_of_names: float = 0.0
    is_shaken: bool = False  # whether it learns from shaken views too


class Solution(NamedTuple):
    """The candidate that won, solved on all the pictures that were given."""

    candidate: Candidate
    head: Linear
    cells: Cells
    calibration: Calibration


class _Trial(NamedTuple):
    """What the candidates say of the m sampled pictures, having learned from some of them."""

    logits: dict[Candidate, np.ndarray]  # [m, K]
    distances: list[np.ndarray]  # [m], for each encoding


class Solver:
    """Solves heads on the encodings of some examples."""

    def __init__(self, examples: Examples, encodings: Sequence[Encoding]) -> None:
        self.examples, self.encodings = examples, encodings
        self.candidates = [
            Candidate(index, head, weight)
            for index, encoding in enumerate(encodings)
            for weight in (_NAME_WEIGHTS if encoding.names is not None else [0.0])
            for head in HEADS
        ]
        self._shaken_candidates = [
            candidate._replace(is_shaken=True)
            for candidate in self.candidates
            if encodings[candidate.encoding].shaken and candidate.head.startswith("Gaussian")
        ]
        self._sampled_rows = rows = examples.sample(_SAMPLE_SIZE)
        self._sample = examples.take(rows)
        self._data = [LabelledFeatures.of(examples, features, width) for _, features, width, *_ in encodings]
        self._sample_data = [
            LabelledFeatures.of(self._sample, features[rows], width) for _, features, width, *_ in encodings
        ]
        self._trials: dict[tuple[bytes, bool], _Trial] = {}  # two folds share the trial that leaves out both

    def solve(self, training: np.ndarray) -> Solution:
        """Chooses, calibrates and solves on the pictures of the mask `training` [n]."""
        sample, among = self._sample, training[self._sampled_rows]
        scored, (logits, distances) = self._cross_validate(among, is_shaken=False)
        labels, sites, weights = sample.labels[scored], sample.sites[scored], sample.balanced_weights(scored)

        def best_of(candidates: Sequence[Candidate]) -> Candidate:
            correct = np.array([logits[candidate].argmax(axis=1) == labels for candidate in candidates])
            return candidates[clearly_best(correct, weights)]

        winner = best_of(self.candidates)
        accuracy = np.average(logits[winner].argmax(axis=1) == labels, weights=weights)
        is_shown_strong = accuracy >= _STRONG and len(np.unique(sites)) > 1
        if self._shaken_candidates and not is_shown_strong:
            logits |= self._cross_validate(among, is_shaken=True)[1].logits
            winner = best_of(self._shaken_candidates + self.candidates)

        by_site = [sites == site for site in np.unique(sites)]
        calibration = Calibration.of(
            [Answers(logits[winner][here], labels[here]) for here in by_site],
            [distances[winner.encoding][here] for here in by_site],
        )
        moments = heads.moments_of(self._data[winner.encoding], training)
        cells = heads.cells_of(moments, self.encodings[winner.encoding].last_width)
        return Solution(winner, self.head(winner, training), cells, calibration)

    def head(self, candidate: Candidate, training: np.ndarray) -> Linear:
        """Solves one candidate on the pictures of the mask `training` [n]."""
        data = self._data[candidate.encoding]
        moments = heads.moments_of(data, training)
        if candidate.is_shaken:
            moments = self._with_shaken(moments, candidate.encoding, training[self._sampled_rows])
        return self._heads(data, moments, [candidate])[candidate]

    def answer(self, solution: Solution, asked: np.ndarray) -> Unseen:
        """Returns what a solution makes of the pictures of the mask `asked` [n]."""
        candidate, head, cells, calibration = solution
        encoding = self.encodings[candidate.encoding]
        rows, features = np.flatnonzero(asked), encoding.features[asked]
        choice = {"encoder": encoding.weights, "head": candidate.head, "weight_of_names": candidate.weight_of_names}
        choice["shaken_views"] = candidate.is_shaken
        distances = np.asarray(cells.distance(features))
        return Unseen(rows, head(features), features, distances, head.kernel, cells, choice, calibration)

    def logits_by_groups(self, candidate: Candidate) -> np.ndarray:
        """Returns each picture's logits [n, K] from a head that saw every site, but not the picture's group."""
        features = self.encodings[candidate.encoding].features
        logits = np.zeros((len(self.examples), self.examples.num_classes), np.float32)
        for fold in console.progress(self.examples.group_folds(), "Checking labels", unit="fold"):
            logits[fold] = self.head(candidate, ~fold)(features[fold])
        return logits

    def _cross_validate(self, among: np.ndarray, is_shaken: bool) -> tuple[np.ndarray, _Trial]:
        """Returns the mask of the scored pictures `among` the sample, and what the other folds say of each."""
        folds, scored = self._sample.site_folds(among), among & self._sample.is_scored
        if len(folds) == 1 or not scored.any():  # there is one site, or copies of one, which groups keep together
            folds, scored = self._sample.group_folds(among), scored if scored.any() else among
        # With a single group among the pictures, nothing can be held out.
        trainings = [among & ~fold for fold in folds] if len(folds) > 1 else folds
        trials = [self._trial(training, is_shaken) for training in console.progress(trainings, "Choosing", unit="fold")]
        fold_of, rows = np.argmax(folds, axis=0)[scored], np.flatnonzero(scored)
        return scored, jax.tree.map(lambda *by_fold: np.stack(by_fold)[fold_of, rows], *trials)

    def _trial(self, training: np.ndarray, is_shaken: bool) -> _Trial:
        """Tries either the plain candidates or the shaken ones, which need no distances of their own."""
        if (key := (training.tobytes(), is_shaken)) in self._trials:
            return self._trials[key]
        trial = self._trials[key] = _Trial({}, [])
        for index, data in enumerate(self._sample_data):
            moments, features = heads.moments_of(data, training), np.asarray(data.features)
            if is_shaken:
                moments = self._with_shaken(moments, index, training)
            else:
                distances = np.zeros(len(training), np.float32)
                cells = heads.cells_of(moments, self.encodings[index].last_width)
                distances[~training] = cells.distance(features[~training])
                trial.distances.append(distances)
            tried = self._shaken_candidates if is_shaken else self.candidates
            for candidate, head in self._heads(
                data, moments, [each for each in tried if each.encoding == index]
            ).items():
                trial.logits[candidate] = head(features)
        return trial

    def _with_shaken(self, moments: Moments, encoding: int, training: np.ndarray) -> Moments:
        """Widens the covariance by how shaking moves the sample's pictures in the mask `training`."""
        rows, moves = self._shaken
        kept = moves[encoding][training[rows]]
        return moments._replace(covariance=moments.covariance + _SHAKEN_WEIGHT * kept.T @ kept / max(len(kept), 1))

    @functools.cached_property
    def _shaken(self) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Some m rows of the sample, and by encoding how far shaking moves their features, [m, F]."""
        in_sample = self._sample.sample(_MOST_SHAKEN)
        rows, encodings = self._sampled_rows[in_sample], enumerate(self.encodings)
        return in_sample, {index: each.shaken(rows) - each.features[rows] for index, each in encodings if each.shaken}

    def _heads(
        self, data: LabelledFeatures, moments: Moments, candidates: Sequence[Candidate]
    ) -> dict[Candidate, Linear]:
        """Solves candidates of one encoding. Those that differ only in the weight of the names share the work."""
        needed = {candidate.head for candidate in candidates}
        solved: dict[str, Any] = jax.device_get({name: HEADS[name](data, moments) for name in needed})
        found = {candidate: solved[candidate.head] for candidate in candidates}
        if with_names := [candidate for candidate in candidates if candidate.weight_of_names]:
            named = jax.device_get(heads.by_names(self.encodings[candidates[0].encoding].names, moments))
            for candidate in with_names:
                found[candidate] = found[candidate].plus(named.scaled(candidate.weight_of_names))
        return found


def clearly_best(correct: np.ndarray, weights: np.ndarray) -> int:
    """Picks a row of `correct` [candidates, m]. The first stays unless another beats it by more than chance would."""
    gains, weights = correct.astype(float) - correct[0], weights / weights.sum()
    mean_gains = gains @ weights
    standard_errors = np.sqrt((gains - mean_gains[:, None]) ** 2 @ weights**2)
    return int(np.argmax(mean_gains - _MARGIN * standard_errors))
