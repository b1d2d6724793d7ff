"""`fit --finetune`: a tuned model and a solved one meet the same held-out sites, and the tuned one must clearly win."""

from typing import Any, NamedTuple

import numpy as np

from con2em_jax.sites.held_out import HeldOutSite
from con2em_jax.sites.solver import clearly_best

Sites = dict[int, HeldOutSite]  # by their numbers


class Contest(NamedTuple):
    """What the two learners made of the sites that they had not seen."""

    solved: Sites
    tuned: Sites

    def tuning_wins(self, without: int | None = None) -> bool:
        """Tells whether tuning's mean balanced accuracy is clearly the higher, if one site has no say."""
        judges = sorted((self.solved.keys() & self.tuned.keys()) - {without})
        if not judges:
            return False
        correct, weights = zip(*(_side_by_side(self.solved[site], self.tuned[site]) for site in judges), strict=True)
        return clearly_best(np.concatenate(correct, axis=1), np.concatenate(weights)) == 1

    def fairly_scored(self) -> Sites:
        """Returns each site as found by the learner that won at the other sites, so that a win flatters none."""
        sites = sorted(self.solved.keys() & self.tuned.keys())
        return {site: (self.tuned if self.tuning_wins(without=site) else self.solved)[site] for site in sites}

    def summary(self) -> dict[str, Any]:
        """Returns "tuning" of `summary.json`."""
        return {"solved": _score(self.solved), "tuned": _score(self.tuned), "won": self.tuning_wins()}


def _side_by_side(solved: HeldOutSite, tuned: HeldOutSite) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of a site's pictures each got right [2, m], and their weights [m] in its balanced accuracy."""
    _, of_solved, of_tuned = np.intersect1d(solved.rows, tuned.rows, return_indices=True)
    labels = solved.answers.labels[of_solved]
    weights = 1 / np.bincount(labels)[labels]
    return np.stack([solved.answers.correct[of_solved], tuned.answers.correct[of_tuned]]), weights / weights.sum()


def _score(sites: Sites) -> float | None:
    return float(np.mean([site.answers.balanced_accuracy for site in sites.values()])) if sites else None
