"""From the held-out sites' answers to the estimate in `summary.json`, and the words that it is given in."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from con2em_jax.base import text
from con2em_jax.data.checks.findings import Finding
from con2em_jax.sites import calibration, intervals
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.calibration import Pooled
from con2em_jax.sites.evidence import Evidence
from con2em_jax.sites.verdict import is_too_wide, one_site_in_words

THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_ROWS = 20  # in the terminal


def estimate(evidence: Evidence, temperature: float | None = None) -> dict[str, Any]:
    """`temperature` is that of a model that has one already, and whose logits mean nothing without it."""
    sites, dataset = evidence.answers, evidence.splits.dataset
    by_name = dict(zip(evidence.scored_names, sites, strict=True))
    accuracies = {name: float(site.correct.mean()) for name, site in by_name.items()}
    described = {
        name: _describe(answers, [dataset.groups[site][row] for row in evidence.rows[site]])
        for site, (name, answers) in zip(evidence.scored_sites, by_name.items(), strict=True)
    }
    return {
        "held_out_accuracy": accuracies,
        "held_out_balanced_accuracy": {name: site.balanced_accuracy for name, site in by_name.items()},
        "new_site": _new_site(list(accuracies.values()), list(described.values())) if sites else None,
        "sites": described,
        "copies": {name: count for name, count in zip(dataset.domains, evidence.copies, strict=False) if count},
        "calibration": _calibration(evidence, temperature) if sites else None,
        "cautions": _cautions(evidence.splits.classes, sites, evidence.findings) if sites else [],
    }


def _new_site(accuracies: Sequence[float], described: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    low, high = intervals.new_site_range(accuracies, [site["effective_size"] for site in described])
    return {"low": low, "high": high, "level": intervals.LEVEL, "mean": float(np.mean(accuracies))}


def _describe(site: Answers, groups: Sequence[str]) -> dict[str, Any]:
    size = intervals.effective_size(groups)
    return {
        "images": len(groups),
        "groups": len(intervals.group_sizes(groups)),
        "effective_size": size,
        "interval": list(intervals.site_interval(float(site.correct.mean()), size)),
        "majority_baseline": int(np.bincount(site.labels).max()) / len(groups),
    }


def _calibration(evidence: Evidence, temperature: float | None) -> dict[str, Any]:
    sites = evidence.answers
    raw, fair = Pooled.of(sites, [1] * len(sites)), Pooled.of(sites, evidence.temperatures)
    thresholds = []
    for threshold in THRESHOLDS:
        share, accuracy = fair.answered(threshold)
        thresholds.append({"threshold": threshold, "answered": share, "accuracy": accuracy})
    return {
        "temperature": temperature or calibration.fit_temperature(sites),
        "error_before": None if temperature else raw.error(),
        "error_after": fair.error(),
        "thresholds": thresholds,
    }


def _cautions(classes: Sequence[str], sites: Sequence[Answers], findings: Sequence[Finding]) -> list[str]:
    cautions = []
    if any(finding.kind == "group_sites" for finding in findings):
        cautions.append("Groups span sites, which flatters this estimate.")
    lone: set[str] = set()
    for site in sites:
        is_unlearned = np.isinf(site.logits[0])
        lone |= {classes[label] for label in np.unique(site.labels) if is_unlearned[label]}
    if lone:
        cautions.append(
            f"Only one site has {text.some(sorted(lone))}. Those images count as mistakes when it is held out."
        )
    return cautions


def range_in_words(summary: Mapping[str, Any]) -> list[str]:
    """The claim, and then what it rests on."""
    if not (new := summary["new_site"]):
        return [
            f"With {one_site_in_words(summary)}, there can be no estimate for a new site. Validation on the training"
            " site usually overstates it, and so do the probabilities.",
            *_copies_in_words(summary),
        ]
    count, span = len(summary["sites"]), f"{np.floor(100 * new['low']):.0f}% to {np.ceil(100 * new['high']):.0f}%"
    if is_too_wide(new):
        cause = f"{count} sites tell too little" if count < 6 else "your sites differ too much"
        claim = f"The range for a new site's accuracy, {span}, is too wide to mean anything: {cause}."
    else:
        claim = (
            f"Expect an accuracy of {span} at a new site. This should hold for {new['level']:.0%} of sites that differ"
            f" from your {count} as these differ from each other."
        )
    return [claim, *_copies_in_words(summary), *summary["cautions"]]


def _copies_in_words(summary: Mapping[str, Any]) -> list[str]:
    if not (copies := summary.get("copies")):  # which an older fit lacks
        return []
    counts = text.some([f"{count:,} at {name}" for name, count in copies.items()])
    emptied = [name for name in copies if name not in summary["sites"]] if summary["sites"] else []
    rest = f" That leaves none to score at {text.some(emptied)}." if emptied else ""
    return [f"Pictures that another site has too are not scored: {counts}.{rest}"]


def choice_in_words(choice: Mapping[str, Any]) -> str:
    names = f", plus the class names at weight {choice['weight_of_names']:g}" if choice["weight_of_names"] else ""
    return f"{choice['head']}{names}"


def site_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    balanced = summary.get("held_out_balanced_accuracy", {})  # which a fit of release 0.1 lacks
    rows = [
        [
            "held-out site",
            "balanced",
            "accuracy",
            f"{intervals.LEVEL:.0%} interval",
            "majority baseline",
            "images",
            "groups",
        ]
    ]
    for name, own in summary["sites"].items():
        scores = [f"{balanced[name]:.1%}" if balanced else "-", f"{summary['held_out_accuracy'][name]:.1%}"]
        interval, baseline = "{:.1%} to {:.1%}".format(*own["interval"]), f"{own['majority_baseline']:.1%}"
        rows.append([name, *scores, interval, baseline, f"{own['images']:,}", f"{own['groups']:,}"])
    return rows


def rehearsal_rows(rehearsal: Mapping[str, Any]) -> list[list[str]]:
    rows = [["balanced accuracy", "as it is", "told the shares", f"with {rehearsal['labels']} labels"]]
    for name, own in [*rehearsal["sites"].items(), ("mean", rehearsal)]:
        rows.append([name, *(f"{own[key]:.1%}" for key in ("as_it_is", "adapted", "labelled"))])
    return rows


def format_estimate(summary: Mapping[str, Any]) -> str:
    """For the terminal."""
    paragraphs = [summary.get("verdict", "").split("\n"), range_in_words(summary)]
    blocks = ["\n".join(map(text.printable, lines)) for lines in paragraphs if any(lines)]
    if summary["sites"]:
        header, *rows = site_rows(summary)
        if len(rows) > _MOST_ROWS:
            rows = sorted(rows, key=lambda row: summary["held_out_accuracy"][row[0]])[:_MOST_ROWS]
            header[0] = f"the worst {_MOST_ROWS} sites"
        blocks.append(text.table([header, *rows]))
    if rehearsal := summary.get("rehearsal"):
        header, *rows = rehearsal_rows(rehearsal)
        blocks.append(text.table([header, *(rows if len(rows) <= _MOST_ROWS else rows[-1:])]))
    last = [f"Validation accuracy, on sites that the model learned from: {summary['val_accuracy']:.1%}"]
    if choice := summary.get("choice"):
        last.insert(0, text.printable(f"The model: {choice_in_words(choice)}, on {choice['encoder']}"))
    return "\n\n".join([*blocks, "\n".join(last)])
