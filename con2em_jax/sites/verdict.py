"""Whether a model is fit for a new site, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from con2em_jax.base.text import counted, some
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.evidence import Evidence
from con2em_jax.sites.rehearsal import WORTH_IT

GOOD = 0.9  # a balanced accuracy
POOR_CLASS = 0.6  # a class's accuracy
TOO_WIDE = 0.4  # a range of accuracies

Summary = Mapping[str, Any]


def verdict(evidence: Evidence, summary: Summary) -> dict[str, Any]:
    """What `summary.json` says of it. `summary` has the estimate, and any rehearsal."""
    sites, classes = _failing_sites(evidence), _failing_classes(evidence)
    fitness, opening = _fitness(summary, sites, classes)
    lines = [opening]
    if sites:
        lines.append(f"Sites where it fails, by balanced accuracy: {_scored(sites)}.")
    if classes:
        lines.append(f"Classes that it often gets wrong: {_scored(classes)}.")
    if evidence.answers:
        lines.append(_against_the_commonest_class(summary))
    best, *others = _remedies(evidence, summary, fitness, classes)
    lines += [f"What would help most: {best}.", *(f"Also: {other}." for other in others[:2])]
    if evidence.suspects:  # last, since even a good model is at times the one that is wrong
        suspects = counted(len(evidence.suspects), "label")
        lines.append(f"Also: check {suspects} that may be wrong, in {evidence.suspects_file}.")
    return {
        "verdict": "\n".join(lines),
        "fitness": fitness,
        "failing_sites": list(sites),
        "failing_classes": list(classes),
        "probably_wrong_labels": len(evidence.suspects),
        "wrong_labels": evidence.suspects_file,
    }


def is_too_wide(new_site: Summary) -> bool:
    return new_site["high"] - new_site["low"] > TOO_WIDE


def one_site_in_words(summary: Summary) -> str:
    """Why no site could be held out."""
    return "sites that are copies of one" if summary.get("copies") else "one site"


def _fitness(summary: Summary, sites: Mapping[str, float], classes: Mapping[str, float]) -> tuple[str, str]:
    if not (scores := list(summary["held_out_balanced_accuracy"].values())):
        return (
            "unknown",
            f"With {one_site_in_words(summary)}, there is no telling whether this model is fit for a new one.",
        )
    measured = f"Its balanced accuracy at sites that it had not seen was {np.mean(scores):.1%} on average."
    if len(sites) >= len(scores) / 10:  # as many as the range allows for
        return "unfit", f"This model is not fit for a new site as it is. {measured}"
    if classes or np.mean(scores) < GOOD:
        return "doubtful", f"This model is fit for a new site only if a person checks its answers. {measured}"
    if is_too_wide(summary["new_site"]) or summary["cautions"]:
        return "doubtful", f"This model may be fit for a new site, but the evidence is weak. {measured}"
    return "fit", f"This model is fit for a new site like yours. {measured}"


def _failing_sites(evidence: Evidence) -> dict[str, float]:
    def fails(site: Answers) -> bool:
        counts = np.bincount(site.labels)
        chance = 1 / max(len(np.unique(site.labels)), 2)
        is_no_use = site.correct.sum() <= counts.max() and site.balanced_accuracy < GOOD
        return is_no_use or site.balanced_accuracy < (1 + chance) / 2

    by_name = zip(evidence.scored_names, evidence.answers, strict=True)
    return _worst_first({name: site.balanced_accuracy for name, site in by_name if fails(site)})


def _failing_classes(evidence: Evidence) -> dict[str, float]:
    if not evidence.answers:
        return {}
    recalls = Answers(*map(np.concatenate, zip(*evidence.answers, strict=True))).recalls
    return _worst_first({evidence.splits.classes[label]: own for label, own in enumerate(recalls) if own < POOR_CLASS})


def _against_the_commonest_class(summary: Summary) -> str:
    accuracies = summary["held_out_accuracy"]
    baselines = {name: site["majority_baseline"] for name, site in summary["sites"].items()}
    beaten = [
        f"{name} ({own:.0%} against {baselines[name]:.0%})"
        for name, own in accuracies.items()
        if own <= baselines[name]
    ]
    ours, theirs = (np.mean(list(own.values())) for own in (accuracies, baselines))
    where = f"It is no better than that at {some(beaten)}." if beaten else "It beats that at every site."
    return f"It is right {ours:.1%} of the time, and always answering a site's commonest class {theirs:.1%}. {where}"


def _remedies(evidence: Evidence, summary: Summary, fitness: str, classes: Mapping[str, float]) -> Iterator[str]:
    """The best first."""
    if tried := summary.get("rehearsal"):
        before, adapted, labelled = tried["as_it_is"], tried["adapted"], tried["labelled"]
        if labelled - before >= WORTH_IT:
            yield (
                f"label the {tried['labels']} pictures that `con2em adapt` picks at the new site. Rehearsed on yours,"
                f" that took balanced accuracy from {before:.0%} to {labelled:.0%}"
            )
        if adapted - before >= WORTH_IT:
            yield (
                "give `con2em adapt` the new site's class shares with `--shares`, if you know them. Rehearsed on yours,"
                f" that took balanced accuracy from {before:.0%} to {adapted:.0%}"
            )
    if not evidence.answers:
        yield "add a second site's pictures, and better several"
    elif is_too_wide(summary["new_site"]):
        yield "add sites, which narrows the range"
    if classes:
        yield f"add pictures of {some(list(classes))} from more sites"
    elif fitness == "fit":
        yield "score a few labelled pictures of the new site with `con2em eval --data`, to be sure"
    elif evidence.answers:
        yield "add labelled pictures from sites like the next one"


def _worst_first(scores: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(scores.items(), key=lambda item: item[1]))


def _scored(scores: Mapping[str, float]) -> str:
    return some([f"{name} ({score:.0%})" for name, score in scores.items()])
