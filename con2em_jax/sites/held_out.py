"""The loop that holds out each site in turn, and what it asks of a learner. `solved.py` and `trained.py` have those.

All that `fit` says of a new site comes from this loop.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.inference.model import Cells, Model, Outputs
from con2em_jax.runtime import console
from con2em_jax.sites.adaptation import Unadapted
from con2em_jax.sites.calibration import Answers, Calibration
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.rehearsal import Rehearsal, rehearse


class Unseen(NamedTuple):
    """What a model makes of m pictures that it did not learn from."""

    rows: np.ndarray  # [m], their indices among the learner's examples
    logits: np.ndarray  # [m, K], uncalibrated, with −∞ for a class that the model never saw
    features: np.ndarray  # [m, F]
    distances: np.ndarray  # [m], from the nearest of the `cells`
    kernel: np.ndarray  # [F, K], how the logits follow the features
    cells: Cells
    choice: dict[str, Any]  # the model's "encoder", "head" and "weight_of_names", for the summary
    calibration: Calibration | None = None  # found among the training sites, if the learner holds those out itself

    def where(self, mask: np.ndarray) -> "Unseen":
        """Keeps the pictures of a mask [m]."""
        columns = ("rows", "logits", "features", "distances")
        return self._replace(**{name: getattr(self, name)[mask] for name in columns})

    def calibrated(self, calibration: Calibration, groups: np.ndarray) -> Unadapted:
        """Returns what the model makes of them with this calibration, given their groups [m]."""
        temperature, limit = calibration
        outputs = Outputs(self.logits / temperature, self.features, self.distances / limit)
        return Unadapted(outputs, self.kernel / temperature, self.cells, groups)


class FinalModel(NamedTuple):
    """The model of all sites, before `fit` gives it its calibration and its cells."""

    model: Model
    config: ConfigDict
    validation: Unseen  # pictures of the sites that it learned from
    summary: dict[str, Any]  # at least its "steps" and "selected_step"
    num_candidates: int = 1  # the kinds of model that it was chosen among


class Learner(Protocol):
    """Takes examples, and gives a model."""

    examples: Examples

    def folds(self) -> list[np.ndarray]:
        """Returns masks [n] of whole sites, which are held out in turn."""

    def hold_out(self, fold: np.ndarray) -> Unseen:
        """Learns from the pictures outside a fold alone, and answers for those in it."""

    def learn(self) -> FinalModel:
        """Learns from all sites."""


class HeldOutSite(NamedTuple):
    """One site's m scored pictures, as a model that never saw the site found them."""

    rows: np.ndarray  # [m], their indices among the examples
    answers: Answers
    distances: np.ndarray  # [m], from the model's nearest cell
    calibration: Calibration  # which was found without these answers
    choice: dict[str, Any]
    rehearsal: Rehearsal | None
    kernel: np.ndarray  # [F, K], how the model's logits follow the features

    @property
    def unknown_share(self) -> float:
        """The share of the pictures that the model would have called foreign."""
        return float(np.mean(self.distances > self.calibration.limit))


def hold_out_sites(learner: Learner) -> dict[int, HeldOutSite]:
    """Returns the sites that have scored pictures, by their numbers. It takes two such sites to have any."""
    examples, unseen = learner.examples, dict[int, Unseen]()
    if len(np.unique(examples.sites[examples.is_scored])) < 2:
        return {}
    folds = [fold for fold in learner.folds() if examples.is_scored[fold].any()]
    for fold in console.progress(folds, "Holding out sites", unit="fold"):
        found = learner.hold_out(fold)
        found = found.where(examples.is_scored[found.rows])
        for site in np.unique(examples.sites[found.rows]).tolist():
            unseen[site] = found.where(examples.sites[found.rows] == site)

    held_out, answers = {}, {site: Answers(found.logits, examples.labels[found.rows]) for site, found in unseen.items()}
    for site in console.progress(sorted(unseen), "Rehearsing", unit="site"):
        found, others = unseen[site], [other for other in unseen if other != site]
        calibration = found.calibration or Calibration.of(
            [answers[other] for other in others], [unseen[other].distances for other in others]
        )
        labels, groups = examples.labels[found.rows], examples.groups[found.rows]
        rehearsal = rehearse(found.calibrated(calibration, groups), labels)
        held_out[site] = HeldOutSite(
            found.rows, answers[site], found.distances, calibration, found.choice, rehearsal, found.kernel
        )
    return held_out


def final_calibration(validation: Unseen, sites: Sequence[HeldOutSite]) -> Calibration:
    """Returns the calibration of the model of all sites.

    It never rests on that model's training pictures, which a trained encoder draws closer together than new ones.
    """
    if validation.calibration:
        return validation.calibration
    if not sites:  # the validation pictures have chosen the step, so they would flatter a temperature
        return Calibration.of([], [validation.distances])
    return Calibration.of([site.answers for site in sites], [site.distances for site in sites])


def unseen_answers(
    examples: Examples, sites: Sequence[HeldOutSite], validation: Unseen, temperature: float
) -> tuple[np.ndarray, Answers]:
    """Returns the rows and calibrated answers of the held-out sites, or with one site those of the validation."""
    parts = [(site.rows, site.answers.logits / site.calibration.temperature) for site in sites]
    rows, logits = map(np.concatenate, zip(*parts or [(validation.rows, validation.logits / temperature)], strict=True))
    return rows, Answers(logits, examples.labels[rows])
