"""From the answers of the held-out sites to the figures of `summary.json`, with how far each can be trusted."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.base import text
from con2em_jax.data.checks.findings import Finding
from con2em_jax.data.pipeline.groups import is_named
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.evaluation.scores import score
from con2em_jax.evaluation.summary import METRICS, describe
from con2em_jax.sites.calibration import Answers, Pooled
from con2em_jax.sites.examples import Examples, groups_at
from con2em_jax.sites.held_out import FinalModel, HeldOutSite
from con2em_jax.sites.intervals import LEVEL, effective_size, new_site_range, wilson
from con2em_jax.sites.rehearsal import summarise_rehearsals

_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class Evidence(NamedTuple):
    """What a fit has found out. The estimate, the verdict and the page are made from it."""

    splits: Splits
    examples: Examples
    sites: Mapping[str, HeldOutSite]  # by name, and empty unless two or more could be scored
    findings: Sequence[Finding]

    @property
    def answers(self) -> list[Answers]:
        """Each held-out site's answers."""
        return [site.answers for site in self.sites.values()]

    def pooled(self, calibrated: bool = True) -> Pooled:
        """Pools the answers, each site's with the temperature that was fitted without them."""
        temperatures = [site.calibration.temperature if calibrated else 1 for site in self.sites.values()]
        return Pooled.of(self.answers, temperatures)


def estimate(evidence: Evidence, final: FinalModel, temperature: float) -> dict[str, Any]:
    """Returns all of the summary but the verdict. `temperature` is the final model's."""
    sites, domains, examples = evidence.sites, evidence.splits.dataset.domains, evidence.examples
    accuracies = {name: float(site.answers.correct.mean()) for name, site in sites.items()}
    balanced = {name: site.answers.balanced_accuracy for name, site in sites.items()}
    described = {name: _describe_site(evidence, site) for name, site in sites.items()}
    return _scores(evidence, final) | {
        "held_out_accuracy": accuracies,
        "held_out_balanced_accuracy": balanced,
        "per_group": {name: found for name, site in sites.items() if (found := _per_group(evidence, site))},
        "new_site": _new_site(list(balanced.values()), list(described.values())) if sites else None,
        "sites": described,
        "copies": dict(collections.Counter(domains[site] for site in examples.sites[~examples.is_scored])),
        "calibration": _calibration(evidence, final, temperature) if sites else None,
        "cautions": _cautions(evidence) if sites else [],
        "choice": final.validation.choice | {"candidates": final.num_candidates},
        "held_out_choice": {name: site.choice for name, site in sites.items()},
        "held_out_unknown": {name: site.unknown_share for name, site in sites.items()},
        "rehearsal": summarise_rehearsals({name: site.rehearsal for name, site in sites.items()}),
    }


def _scores(evidence: Evidence, final: FinalModel) -> dict[str, Any]:
    """The keys that a run's summary has, and those that `eval` adds."""
    dataset, classes = evidence.splits.dataset, evidence.splits.classes
    logits, rows = final.validation.logits, final.validation.rows
    sites, labels = evidence.examples.sites[rows], evidence.examples.labels[rows]
    validation = {
        name: score(logits[sites == site], labels[sites == site], len(classes))
        for site, name in enumerate(dataset.domains)
    }
    held_out = {name: score(*site.answers, len(classes)) for name, site in evidence.sites.items()}
    role = "held out" if held_out else "validation"
    return {
        "domains": dataset.domains,
        "classes": classes,
        **{f"val_{name}": float(np.mean([getattr(site, name) for site in validation.values()])) for name in METRICS},
        **{f"test_{name}": {} for name in (*METRICS, "images")},
        "unreadable_images": len(dataset.unreadable),
        **final.summary,
        "by_domain": {name: describe(site, role, classes) for name, site in (held_out or validation).items()},
    }


def _describe_site(evidence: Evidence, held_out: HeldOutSite) -> dict[str, Any]:
    answers, places = held_out.answers, [evidence.examples.places[row] for row in held_out.rows]
    groups, counts = groups_at(evidence.splits.dataset, places), np.bincount(answers.labels)
    size = effective_size(groups, 1 / counts[answers.labels])  # as balanced accuracy weighs the pictures
    return {
        "images": len(places),
        "groups": int(groups.max()) + 1,
        "effective_size": size,
        "interval": list(wilson(answers.balanced_accuracy, size)),
        "majority_baseline": int(counts.max()) / len(places),
    }


def _per_group(evidence: Evidence, held_out: HeldOutSite) -> dict[str, Any] | None:
    """Scores the mean logits of each group against its commonest label, if the user has named any groups."""
    dataset, places = evidence.splits.dataset, [evidence.examples.places[row] for row in held_out.rows]
    if not any(is_named(dataset.groups[site][row]) for site, row in places):
        return None
    (logits, labels), groups = held_out.answers, groups_at(dataset, places)
    sums, votes = np.zeros((2, groups.max() + 1, logits.shape[1]))
    np.add.at(sums, groups, logits)
    np.add.at(votes, (groups, labels), 1)
    answers = Answers(sums, votes.argmax(axis=1))
    return {
        "groups": len(sums),
        "accuracy": float(answers.correct.mean()),
        "balanced_accuracy": answers.balanced_accuracy,
    }


def _new_site(accuracies: Sequence[float], described: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    low, high = new_site_range(accuracies, [site["effective_size"] for site in described])
    return {"low": low, "high": high, "level": LEVEL, "mean": float(np.mean(accuracies))}


def _calibration(evidence: Evidence, final: FinalModel, temperature: float) -> dict[str, Any]:
    calibrated, thresholds = evidence.pooled(), []
    for threshold in _THRESHOLDS:
        share, accuracy = calibrated.answered(threshold)
        thresholds.append({"threshold": threshold, "answered": share, "accuracy": accuracy})
    # A solved head's logits mean nothing without the temperature that comes with them.
    are_alike = all(site.choice == final.validation.choice for site in evidence.sites.values())
    are_all_trained = are_alike and not final.validation.calibration
    return {
        "temperature": temperature,
        "error_before": evidence.pooled(calibrated=False).error() if are_all_trained else None,
        "error_after": calibrated.error(),
        "thresholds": thresholds,
    }


def _cautions(evidence: Evidence) -> list[str]:
    cautions = []
    if any(finding.kind == "group_sites" for finding in evidence.findings):
        cautions.append("Groups span sites, which flatters this estimate.")
    lone: set[str] = set()
    for site in evidence.answers:
        is_unlearned = np.isinf(site.logits[0])
        lone |= {evidence.splits.classes[label] for label in np.unique(site.labels) if is_unlearned[label]}
    if lone:
        cautions.append(
            f"Only one site has {text.some(sorted(lone))}. Those images count as mistakes when it is held out."
        )
    return cautions
