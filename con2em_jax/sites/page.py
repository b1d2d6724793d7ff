"""`report.html`: the verdict, the estimate, accuracy by class, doubtful labels, calibration and mistakes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from con2em_jax.data.checks.listing import count_rows
from con2em_jax.data.checks.page import illustrate
from con2em_jax.data.images.crops import resize
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.rendering import drawing, pages
from con2em_jax.rendering.drawing import Drawing
from con2em_jax.rendering.pages import Chart, Thumbnail
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.calibration import Pooled
from con2em_jax.sites.estimate import choice_in_words, range_in_words, rehearsal_rows, site_rows
from con2em_jax.sites.evidence import Disagreement, Evidence

_MISTAKES, _SUSPECTS, _SIDE, _MOST_LINES = 24, 48, 128, 10


def render(name: str, evidence: Evidence, summary: Mapping[str, Any]) -> str:
    dataset, (opening, *reasons) = evidence.splits.dataset, summary["verdict"].split("\n")
    claim, _, measured = opening.partition(". ")
    return pages.render(
        "model_report.html",
        name=name,
        fitness=summary["fitness"],
        claim=claim.rstrip(".") + ".",
        reasons=[measured, *reasons],
        grounds=range_in_words(summary),
        domains=evidence.scored_names,
        held_out=_held_out(evidence, summary) if evidence.answers else None,
        suspects=_with_pictures(dataset, evidence.suspects[:_SUSPECTS]),
        suspects_file=evidence.suspects_file,
        num_suspects=len(evidence.suspects),
        choice=(choice := summary.get("choice")) and choice | {"words": choice_in_words(choice)},
        counts=count_rows(dataset),
        findings=[illustrate(dataset, finding) for finding in evidence.findings],
    )


def _held_out(evidence: Evidence, summary: Mapping[str, Any]) -> dict[str, Any]:
    """What only a fit on several sites can show."""
    splits, sites, temperatures = evidence.splits, evidence.answers, evidence.temperatures
    with drawing.style():
        drawings = [
            _reliability(sites, temperatures, summary["calibration"]),
            _coverage(evidence.scored_names, sites, temperatures),
        ]
        charts = [Chart(own.title, own.caption, own.saved("svg")) for own in drawings]
    return {
        "sites": site_rows(summary),
        "classes": list(_class_rows(splits.classes, sites)),
        "rehearsal": summary.get("rehearsal") and rehearsal_rows(summary["rehearsal"]),
        "charts": charts,
        "thresholds": [_threshold_row(level) for level in summary["calibration"]["thresholds"]],
        "mistakes": _with_pictures(splits.dataset, _mistakes(evidence)),
        "choices": [
            [name, choice_in_words(own), own["encoder"], f"{summary['held_out_unknown'][name]:.1%}"]
            for name, own in summary.get("held_out_choice", {}).items()
        ],
    }


def _threshold_row(level: Mapping[str, float]) -> list[str]:
    accuracy = f"{level['accuracy']:.1%}" if level["answered"] else "-"
    return [f"{level['threshold']:g}", f"{level['answered']:.1%}", accuracy]


def _class_rows(classes: Sequence[str], sites: Sequence[Answers]) -> Iterator[list[str]]:
    def cell(correct: np.ndarray) -> str:
        return f"{correct.mean():.0%} of {len(correct):,}" if len(correct) else "-"

    answers = [(own.given, own.labels) for own in sites]
    for label, name in enumerate(classes):
        given = [own[labels == label] for own, labels in answers]
        every = np.concatenate(given)
        wrong = np.bincount(every[every != label], minlength=1)
        confused = f"{classes[int(wrong.argmax())]} ({wrong.max():,})" if wrong.any() else "-"
        yield [name, *(cell(own == label) for own in [*given, every]), confused]


def _reliability(sites: Sequence[Answers], temperatures: Sequence[float], found: Mapping[str, Any]) -> Drawing:
    figure, ((axis,),) = drawing.panels(1, 1, 4.6, 3.8)
    axis.plot([0, 100], [0, 100], color="0.7", lw=1)
    curves = {"before": [1.0] * len(sites), "after": temperatures}
    for (name, own), colour in zip(curves.items(), ["0.55", *drawing.colours(1)], strict=True):
        if found[f"error_{name}"] is None:
            continue
        weight, stated, right = Pooled.of(sites, own).reliability()
        label = f"{name} calibration: off by {100 * found[f'error_{name}']:.1f} points"
        axis.plot(100 * stated, 100 * right, color=colour, label=label)
        axis.scatter(100 * stated, 100 * right, s=8 + 250 * weight, color=colour, alpha=0.7, lw=0, clip_on=False)
    axis.set(xlabel="stated probability (%)", ylabel="accuracy (%)", xlim=(0, 100), ylim=(0, 100))
    figure.legend(loc="outside lower center", frameon=False)
    caption = (
        "On the diagonal, a probability means what it says. Larger dots hold more images. Here each site is calibrated"
        f" on the others alone. The final model divides its logits by {found['temperature']:.2f}, fitted on all."
    )
    return Drawing("calibration", "Calibration", caption, figure)


def _coverage(domains: Sequence[str], sites: Sequence[Answers], temperatures: Sequence[float]) -> Drawing:
    figure, ((axis,),) = drawing.panels(1, 1, 4.6, 3.2, extra_width=1.4)

    def line(pooled: Pooled, **style: Any) -> Any:
        order = np.argsort(-pooled.confidence, kind="stable")
        share, right = pooled.weights[order].cumsum(), (pooled.weights * pooled.correct)[order].cumsum()
        shown = np.unique(np.minimum(share.searchsorted(np.linspace(0.05, 1, 96)), len(share) - 1))
        return axis.plot(100 * share[shown], 100 * right[shown] / share[shown], **style)[0]

    is_named = len(sites) <= _MOST_LINES
    colours = drawing.colours(len(sites)) if is_named else ["0.75"] * len(sites)
    lines = [
        line(Pooled.of([site], [temperature]), color=colour, lw=1)
        for site, temperature, colour in zip(sites, temperatures, colours, strict=True)
    ]
    keys, names = [line(Pooled.of(sites, temperatures), color="k", lw=2.2)], ["all sites"]
    if is_named:
        keys += lines
        names += map(drawing.short, domains)
    axis.set(xlabel="share answered, most confident first (%)", ylabel="accuracy of those (%)", xlim=(0, 100))
    figure.legend(keys, names, loc="outside right upper", frameon=False)
    caption = "What you gain by leaving the least confident answers to a person. Each site weighs the same."
    return Drawing("coverage", "Accuracy against the share answered", caption, figure)


def _mistakes(evidence: Evidence) -> list[Disagreement]:
    """Each site's surest."""
    per_site, found = max(1, _MISTAKES // len(evidence.answers)), list[Disagreement]()
    for site, answers, temperature in zip(evidence.scored_sites, evidence.answers, evidence.temperatures, strict=True):
        found += evidence.disagreements(site, answers, temperature, ~answers.correct)[:per_site]
    return found if len(found) <= _MISTAKES else sorted(found, key=lambda own: -own.probability)[:_MISTAKES]


def _with_pictures(dataset: Dataset, cases: Iterable[Disagreement]) -> list[tuple[Thumbnail, Disagreement]]:
    return [
        (Thumbnail.of(dataset.paths[own.site][own.row], resize(dataset.image(own.site, own.row), _SIDE), _SIDE), own)
        for own in cases
    ]
