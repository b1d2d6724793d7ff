"""A fit's `report.html`: the verdict, the estimate, accuracy by class, doubtful labels, calibration and mistakes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from con2em_jax.data.checks.listing import count_rows
from con2em_jax.data.checks.page import illustrate
from con2em_jax.data.pipeline.dataset import Place
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.data.sources.names import gathered
from con2em_jax.features.extraction import Extractor
from con2em_jax.rendering import drawing, pages
from con2em_jax.rendering.drawing import Drawing
from con2em_jax.rendering.pages import Chart, Thumbnail
from con2em_jax.sites import verdict
from con2em_jax.sites.calibration import Answers, Pooled
from con2em_jax.sites.catching import trade_rows
from con2em_jax.sites.estimate import Evidence
from con2em_jax.sites.explaining import Explainer
from con2em_jax.sites.suspects import Disagreement, disagreements
from con2em_jax.sites.verdict import Summary

_MOST_MISTAKES, _MOST_SUSPECTS, _MOST_NAMED_LINES = 24, 48, 10
_MOST_EXPLAINED = 6  # each takes as long as encoding 16 pictures
_SIDE = 128  # of a thumbnail, in pixels


def render(
    name: str, evidence: Evidence, summary: Summary, suspects: Sequence[Disagreement], extractor: Extractor | None
) -> str:
    """Returns the page of the data set that has this name. With the model's frozen encoder, it explains mistakes."""
    dataset, (opening, *reasons) = evidence.splits.dataset, summary["verdict"].split("\n")
    claim, _, measured = opening.partition(". ")
    return pages.render(
        "model_report.html",
        name=name,
        summary=summary,
        claim=claim.rstrip(".") + ".",
        reasons=[measured, *reasons],
        grounds=verdict.range_in_words(summary),
        trade=trade_rows(summary["catch"]),
        held_out=_held_out(evidence, summary, extractor) if evidence.sites else None,
        suspects=list(_illustrated(evidence.splits, suspects[:_MOST_SUSPECTS])),
        choice_in_words=verdict.choice_in_words,
        counts=count_rows(dataset),
        findings=[illustrate(dataset, finding) for finding in evidence.findings],
    )


def _held_out(evidence: Evidence, summary: Summary, extractor: Extractor | None) -> dict[str, Any]:
    """What only a fit on several sites can show."""
    with drawing.style():
        drawings = [_reliability(evidence, summary["calibration"]), _coverage(evidence)]
        charts = [Chart(drawn.title, drawn.caption, drawn.saved("svg")) for drawn in drawings]
    mistakes = _surest_mistakes(evidence)
    explained = _to_explain(evidence, summary, mistakes) if extractor else []
    return {
        "sites": verdict.site_rows(summary),
        "groups": summary["per_group"] and verdict.group_rows(summary),
        "classes": list(_class_rows(evidence.splits.classes, evidence.answers)),
        "rehearsal": summary["rehearsal"] and verdict.rehearsal_rows(summary["rehearsal"]),
        "charts": charts,
        "thresholds": [_threshold_row(level) for level in summary["calibration"]["thresholds"]],
        "explained": list(_explained(evidence, extractor, explained)) if extractor and explained else [],
        "mistakes": list(_illustrated(evidence.splits, [each for each in mistakes if each not in explained])),
        "choices": [
            [name, verdict.choice_in_words(site.choice), site.choice["encoder"], f"{site.unknown_share:.1%}"]
            for name, site in evidence.sites.items()
        ],
    }


def _threshold_row(level: Mapping[str, float]) -> list[str]:
    accuracy = f"{level['accuracy']:.1%}" if level["answered"] else "-"
    return [f"{level['threshold']:g}", f"{level['answered']:.1%}", accuracy]


def _class_rows(classes: Sequence[str], sites: Sequence[Answers]) -> Iterator[list[str]]:
    def entry(correct: np.ndarray) -> str:
        return f"{correct.mean():.0%} of {len(correct):,}" if len(correct) else "-"

    answers = [(site.predicted, site.labels) for site in sites]
    for label, name in enumerate(classes):
        by_site = [predicted[labels == label] for predicted, labels in answers]
        pooled = np.concatenate(by_site)
        wrong = np.bincount(pooled[pooled != label], minlength=1)
        confused = f"{classes[int(wrong.argmax())]} ({wrong.max():,})" if wrong.any() else "-"
        yield [name, *(entry(predicted == label) for predicted in [*by_site, pooled]), confused]


def _reliability(evidence: Evidence, calibration: Mapping[str, Any]) -> Drawing:
    figure, ((axis,),) = drawing.panels(1, 1, 4.6, 3.8)
    axis.plot([0, 100], [0, 100], color="0.7", lw=1)
    for name, colour in {"before": "0.55", "after": drawing.colours(1)[0]}.items():
        if (error := calibration[f"error_{name}"]) is None:
            continue
        weight, stated, right = evidence.pooled(calibrated=name == "after").reliability()
        axis.plot(100 * stated, 100 * right, color=colour, label=f"{name} calibration: off by {100 * error:.1f} points")
        axis.scatter(100 * stated, 100 * right, s=8 + 250 * weight, color=colour, alpha=0.7, lw=0, clip_on=False)
    axis.set(xlabel="stated probability (%)", ylabel="accuracy (%)", xlim=(0, 100), ylim=(0, 100))
    figure.legend(loc="outside lower center", frameon=False)
    caption = (
        "On the diagonal, a probability means what it says. Larger dots hold more images. Here each site is calibrated"
        f" on the others alone. The final model divides its logits by {calibration['temperature']:.2f}, fitted on all."
    )
    return Drawing("calibration", "Calibration", caption, figure)


def _coverage(evidence: Evidence) -> Drawing:
    figure, ((axis,),) = drawing.panels(1, 1, 4.6, 3.2, extra_width=1.4)

    def line(pooled: Pooled, **style: Any) -> Any:
        order = np.argsort(-pooled.confidence, kind="stable")
        share, right = pooled.weights[order].cumsum(), (pooled.weights * pooled.correct)[order].cumsum()
        shown = np.unique(np.minimum(share.searchsorted(np.linspace(0.05, 1, 96)), len(share) - 1))
        return axis.plot(100 * share[shown], 100 * right[shown] / share[shown], **style)[0]

    sites = evidence.sites
    is_named = len(sites) <= _MOST_NAMED_LINES
    colours = drawing.colours(len(sites)) if is_named else ["0.75"] * len(sites)
    lines = [
        line(Pooled.of([site.answers], [site.calibration.temperature]), color=colour, lw=1)
        for site, colour in zip(sites.values(), colours, strict=True)
    ]
    keys, names = [line(evidence.pooled(), color="k", lw=2.2)], ["all sites"]
    if is_named:
        keys += lines
        names += map(drawing.short, sites)
    axis.set(xlabel="share answered, most confident first (%)", ylabel="accuracy of those (%)", xlim=(0, 100))
    figure.legend(keys, names, loc="outside right upper", frameon=False)
    caption = "What you gain by leaving the least confident answers to a person. Each site weighs the same."
    return Drawing("coverage", "Accuracy against the share answered", caption, figure)


def _surest_mistakes(evidence: Evidence) -> list[Disagreement]:
    per_site, found = max(1, _MOST_MISTAKES // len(evidence.sites)), list[Disagreement]()
    for site in evidence.sites.values():
        logits = site.answers.logits / site.calibration.temperature
        found += disagreements(evidence.examples, site.rows, logits)[:per_site]
    return sorted(found, key=lambda mistake: -mistake.probability)[:_MOST_MISTAKES]


def _to_explain(evidence: Evidence, summary: Summary, mistakes: Sequence[Disagreement]) -> list[Disagreement]:
    """Takes each site's surest mistakes in turn, where its model had the final model's encoder."""
    domains, encoder = evidence.splits.dataset.domains, summary["choice"]["encoder"]
    by_site = gathered(mistakes, lambda mistake: domains[mistake.place[0]])
    queues = [found for name, found in by_site.items() if evidence.sites[name].choice["encoder"] == encoder]
    return [mistake for turn in itertools.zip_longest(*queues) for mistake in turn if mistake][:_MOST_EXPLAINED]


def _explained(evidence: Evidence, extractor: Extractor, mistakes: Sequence[Disagreement]) -> Iterator[tuple[Any, ...]]:
    splits, dataset = evidence.splits, evidence.splits.dataset
    explainer = Explainer(extractor, dataset, evidence.examples)
    nearest = explainer.nearest([mistake.place for mistake in mistakes])
    for mistake, shown, neighbours in zip(mistakes, _illustrated(splits, mistakes), nearest, strict=True):
        kernel = evidence.sites[dataset.domains[mistake.place[0]]].kernel
        attended = explainer.attended(mistake.place, kernel[:, mistake.answer] - kernel[:, mistake.label])
        alike = [(_thumbnail(splits, (site, row)), dataset.examples[site][row].label) for site, row in neighbours]
        yield shown, Thumbnail.whole("where it looked", attended, _SIDE), alike


def _illustrated(splits: Splits, cases: Iterable[Disagreement]) -> Iterator[tuple[Thumbnail, str, str, float]]:
    for place, label, answer, probability in cases:
        yield _thumbnail(splits, place), splits.classes[label], splits.classes[answer], probability


def _thumbnail(splits: Splits, place: Place) -> Thumbnail:
    return Thumbnail.whole(splits.dataset.paths[place[0]][place[1]], splits.dataset.image(*place), _SIDE)
