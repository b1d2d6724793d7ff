"""The model for a new site: corrected, calibrated and given its rule there, with what the labels can promise of it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.inference.model import Catch, Model
from con2em_jax.sites import vouching
from con2em_jax.sites.adaptation import Unadapted, adaptation
from con2em_jax.sites.calibration import Answers, fit_temperature
from con2em_jax.sites.catching import Trade


class Knowledge(NamedTuple):
    """What a person has told `adapt` of a site."""

    labels: Mapping[int, str]  # class names by row
    drawn: Collection[int]  # the rows that `adapt` has asked for
    passed_over: int  # the number of those that were looked at, and got no label
    shares: Mapping[str, float] | None
    catch: Catch | None
    error_rate: float


def site_model(start: Model, site: Unadapted, told: Knowledge) -> tuple[Model, dict[str, Any]]:
    """Returns the adapted model, and the summary's "accuracy", "unchecked" and "catch".

    `site` is what `start` makes of the pictures without its rule for a costly class.
    """
    classes = [*start.classes, *sorted(set(told.labels.values()) - set(start.classes))]
    labels = {row: classes.index(name) for row, name in sorted(told.labels.items())}
    shares = _shares_by_class(told.shares, start.classes)
    correction, look = adaptation(site, labels, shares)
    new_means = [
        site.outputs.features[[row for row in labels if labels[row] == new]].mean(axis=0)
        for new in range(len(start.classes), len(classes))
    ]
    model = dataclasses.replace(
        start,
        classes=classes,
        correction=start.correction.widened(len(classes)).plus(correction) if start.correction else correction,
        cells=site.cells.moved(look).with_classes(new_means),
        catch=_inherited(told.catch, start.catch),
        least_confidence=None,
    )
    if not labels:
        return model, dict.fromkeys(["accuracy", "unchecked", "catch"])

    (logits, truth), groups = vouching.cross_validated(site, labels, shares), site.groups[list(labels)]
    # Pictures of the user's own choosing teach, but they vouch only if too few of ours were labelled.
    is_drawn = np.isin(list(labels), list(told.drawn))
    vouches = is_drawn if is_drawn.sum() >= vouching.FEWEST else np.ones(len(labels), bool)
    if vouches.sum() >= vouching.FEWEST:
        temperature = fit_temperature([Answers(logits[vouches], truth[vouches])])
        model, logits = model.cooled(temperature), logits / temperature

    caught = None
    if model.catch:
        label = classes.index(model.catch.name)
        trade = Trade.of(Answers(logits, truth), label, groups)
        offset = trade.offset_for(model.catch.recall)
        if trade.at(offset)["least_recall"] < model.catch.recall:  # too few labels are no reason to catch less
            offset = max(offset, model.catch.offset)
        catch = model.catch._replace(offset=offset)
        model, caught = dataclasses.replace(model, catch=catch), trade.summary(catch)
        logits = logits + catch.offsets(classes)

    witnesses = Answers(logits[vouches], truth[vouches])
    sample = {"drawn": bool(is_drawn[vouches].all()), "passed_over": told.passed_over}
    unchecked = vouching.unchecked(witnesses, groups[vouches], told.error_rate)
    promise = {"accuracy": vouching.accuracy(witnesses, groups[vouches]) | sample, "unchecked": unchecked}
    return dataclasses.replace(model, least_confidence=unchecked["least_confidence"]), promise | {"catch": caught}


def _inherited(wanted: Catch | None, earlier: Catch | None) -> Catch | None:
    """Returns the rule that is `wanted`, with the offset that the same class had at other sites."""
    if wanted and earlier and wanted.name == earlier.name:
        return wanted._replace(offset=earlier.offset)
    return wanted or earlier


def _shares_by_class(shares: Mapping[str, float] | None, classes: list[str]) -> np.ndarray | None:
    if shares and (lost := sorted(name for name in shares.keys() - set(classes) if shares[name])):
        raise UserError(
            f"The shares that were given earlier name {lost[0]!r}, which the model lacks. Give --shares anew."
        )
    return np.array([shares.get(name, 0) for name in classes]) if shares else None
