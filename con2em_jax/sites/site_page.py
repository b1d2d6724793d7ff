"""What `adapt` says of a new site: its `summary.json` and its `report.html`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.base.text import counted, some
from con2em_jax.inference.model import Model
from con2em_jax.rendering import pages
from con2em_jax.rendering.pages import Thumbnail
from con2em_jax.sites import vouching
from con2em_jax.sites.asking import TO_LABEL
from con2em_jax.sites.catching import catch_in_words, trade_rows
from con2em_jax.sites.new_site import MEASURES, NewSite, look_differences
from con2em_jax.sites.rehearsal import WORTH_IT
from con2em_jax.sites.site_model import Knowledge
from con2em_jax.storage.layout import LABEL_PAGE

_SHOWN, _SIDE = 12, 128
_DOMINANT = 0.8  # a share of a site's answers
_MANY_FOREIGN = 0.25  # a share of its pictures


class Outcome(NamedTuple):
    """What one round of `adapt` has done, for a site of n pictures."""

    unknown: np.ndarray  # [n], the scores before
    before: np.ndarray  # [n], the answers
    after: np.ndarray
    told: Knowledge
    unused_labels: int  # remembered, but their picture or their class is gone
    new_classes: Sequence[str]
    promise: Mapping[str, Any]  # as `site_model` gives it
    to_label: np.ndarray  # rows
    sheet: Path  # which lists those
    rehearsal: Mapping[str, float] | None  # as in the model's `Origin`

    @property
    def changed(self) -> np.ndarray:
        """The rows whose answers have changed."""
        return np.flatnonzero(self.before != self.after)


def summarise(model: Model, site: NewSite, outcome: Outcome) -> dict[str, Any]:
    """Returns the content of `summary.json`."""

    def counts(answers: np.ndarray) -> dict[str, int]:
        return dict(zip(model.classes, np.bincount(answers, minlength=len(model.classes)).tolist(), strict=True))

    return {
        "findings": [
            *_promised(outcome.promise),
            *_what_changed(model, outcome),
            *_how_it_differs(model, site, outcome),
            *_what_next(outcome),
        ],
        **outcome.promise,
        "images": len(site.paths),
        "labels": len(outcome.told.labels),
        "shares": outcome.told.shares,
        "new_classes": list(outcome.new_classes),
        "unknown": int(np.sum(outcome.unknown > 1)),
        "changed": len(outcome.changed),
        "answers_before": counts(outcome.before),
        "answers_after": counts(outcome.after),
        "to_label": str(outcome.sheet),
    }


def figures(promise: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the model's card will say of the promise, or nothing if there is none."""
    accuracy = promise["accuracy"]
    claims = [claim.replace("this site", "the site that it was adapted to") for claim in _promised(promise)]
    return {"claims": claims, "interval": [accuracy["low"], accuracy["high"]]} if accuracy else {}


def _promised(promise: Mapping[str, Any]) -> Iterator[str]:
    if promise["accuracy"]:
        yield from vouching.accuracy_in_words(promise["accuracy"])
        yield vouching.unchecked_in_words(promise["unchecked"])
    if promise["catch"]:
        yield from catch_in_words(promise["catch"], "at this site")


def _what_changed(model: Model, outcome: Outcome) -> Iterator[str]:
    labels, shares = outcome.told.labels, outcome.told.shares
    yield f"Adapting changed {len(outcome.changed):,} of {counted(len(outcome.after), 'answer')}."
    if shares:
        yield f"It took the classes' shares to be: {some([f'{name} {share:.1%}' for name, share in shares.items()])}."
    if labels:
        right = sum(model.classes[outcome.before[row]] == name for row, name in labels.items())
        yield f"It learned from {counted(len(labels), 'label')}. Before, the model got {right} of them right."
    if outcome.new_classes:
        yield f"The labels brought classes that the model lacked: {some(outcome.new_classes)}."
    if not (shares or labels):
        yield "Answers change only on evidence: labels, or how common each class is here, which `--shares` gives."
    if model.catch and not labels:
        yield f"Only labels from this site can show how much of {model.catch.name} is caught here, and set that rule."
    if outcome.unused_labels:
        yield f"It could not use {counted(outcome.unused_labels, 'earlier label')}, whose picture or class is gone."


def _how_it_differs(model: Model, site: NewSite, outcome: Outcome) -> Iterator[str]:
    count = len(site.paths)
    if foreign := int(np.sum(outcome.unknown > 1)):
        is_many = foreign >= _MANY_FOREIGN * count
        cure = "Check that this is the right folder and model." if is_many else "The report shows the least familiar."
        yield f"{foreign:,} of the pictures look foreign to the model. {cure}"
    if ways := list(look_differences(site.look, model.require_cells().looks)):
        yield f"Beside those of every training site, the pictures are: {', '.join(ways)}."
    else:
        yield "In brightness, colour and detail, the pictures are within what the training sites span."
    answers = np.bincount(outcome.after)
    if answers.max() > _DOMINANT * count and not (outcome.told.labels or outcome.told.shares):
        yield (
            f"The model takes most of the site for {model.classes[int(answers.argmax())]}. If that can't be right, the"
            " site's look misleads it."
        )
    if count < TO_LABEL:
        yield "So few pictures tell little of a site. Give more, if you have them."


def _what_next(outcome: Outcome) -> Iterator[str]:
    if not len(outcome.to_label):
        return
    page, accuracy = outcome.sheet.with_name(LABEL_PAGE), outcome.promise["accuracy"]
    how = f"label the {counted(len(outcome.to_label), 'picture')} in {page}, and add `--labels=THE_SAVED_FILE`"
    if accuracy:
        costs = [f"{cost['more_labels']:,} more for {100 * cost['width']:.0f} points" for cost in accuracy["narrower"]]
        if costs:
            yield f"A narrower interval takes about {', '.join(costs)}. `--count` asks for so many."
        yield f"To go on, {how}."
        return
    yield f"To learn the accuracy at this site, {how}."
    if outcome.rehearsal:
        before, after = outcome.rehearsal["as_it_is"], outcome.rehearsal["labelled"]
        hope = "they should improve the model too" if after - before >= WORTH_IT else "expect no better answers of them"
        change = f"took balanced accuracy from {before:.1%} to {after:.1%}"
        yield f"In the fit's rehearsal, {TO_LABEL} labels {change}, so {hope}."


def render(model: Model, site: NewSite, outcome: Outcome, summary: Mapping[str, Any]) -> str:
    """Returns the text of `report.html`."""

    def picture(row: int) -> Thumbnail:
        path = site.paths[row]
        return Thumbnail.whole(path.removeprefix(f"{site.folder}/"), model.original(path), _SIDE)

    known, classes = model.require_cells().looks, model.classes
    # The answers for the pictures that are still to be labelled must sway nobody.
    changed = np.random.default_rng(0).permutation(np.setdiff1d(outcome.changed, outcome.to_label))[:_SHOWN]
    return pages.render(
        "site_report.html",
        name=site.root.name,
        findings=summary["findings"],
        classes=classes,
        looks=[
            [measure, f"{here:.1f}", f"{theirs.min():.1f} to {theirs.max():.1f}"]
            for measure, here, theirs in zip(MEASURES, site.look, known.T, strict=True)
        ],
        answers=[[name, summary["answers_before"][name], summary["answers_after"][name]] for name in classes],
        has_labels=bool(outcome.told.labels),
        to_label=len(outcome.to_label),
        trade=trade_rows(summary["catch"]),
        changed=[(picture(row), classes[outcome.before[row]], classes[outcome.after[row]]) for row in changed],
        strangest=[(picture(row), outcome.unknown[row]) for row in np.argsort(-outcome.unknown)[:_SHOWN]],
    )
