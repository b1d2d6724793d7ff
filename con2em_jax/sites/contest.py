"""`fit --finetune`: a tuned model and a solved one meet the same held-out sites, and the better one is kept."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.sites.held_out import HeldOutSite

Sites = Mapping[int, HeldOutSite]  # by their numbers


class Contest(NamedTuple):
    """What the two learners made of the sites that they had not seen."""

    solved: Sites
    tuned: Sites

    def tuning_wins(self, without: int | None = None) -> bool:
        """Tells whether tuning has the higher mean balanced accuracy, if one site has no say. A tie is no win."""
        judges = (self.solved.keys() & self.tuned.keys()) - {without}
        return bool(judges) and _score(self.tuned, judges) > _score(self.solved, judges)

    def fairly_scored(self) -> Sites:
        """Returns each site as found by the learner that won at the other sites, so that the choice flatters none."""
        sites = sorted(self.solved.keys() & self.tuned.keys())
        return {site: (self.tuned if self.tuning_wins(without=site) else self.solved)[site] for site in sites}

    def summary(self) -> dict[str, Any]:
        """Returns "tuning" of `summary.json`."""
        scores = {name: _score(sites, sites) if sites else None for name, sites in self._asdict().items()}
        return scores | {"won": self.tuning_wins()}


def _score(sites: Sites, judges: Collection[int]) -> float:
    return float(np.mean([sites[site].answers.balanced_accuracy for site in sorted(judges)]))
