"""What a site's labels can promise of the model that they have taught.

A label vouches only through a model that was adapted without it, and without any picture of its group.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from con2em_jax.base.text import counted
from con2em_jax.sites.adaptation import Labels, Unadapted, adaptation
from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.intervals import LEVEL, Interval, effective_size, least_share, size_to_show, wilson

FEWEST = 10  # labels that are worth calibrating on
ERROR_RATE = 0.1  # that unchecked answers may have, by default
_MOST_FOLDS = 20
# What a label is worth as a witness, beside an independent one. The folds' models share their mistakes, and the adapted
# model is none of them. docs/fit_results.md has the coverage that this gives.
_WORTH = 0.64
_WIDTHS = (0.3, 0.2, 0.1)  # of the intervals whose cost in labels is told


def cross_validated(site: Unadapted, labels: Labels, shares: np.ndarray | None = None) -> Answers:
    """Answers for each labelled picture, in order, by a model that was adapted without its group."""
    rows = np.array(list(labels))
    fold_of_group = np.full(site.groups.max() + 1, -1)
    groups = np.random.default_rng(0).permutation(np.unique(site.groups[rows]))
    fold_of_group[groups] = np.arange(len(groups)) % _MOST_FOLDS
    folds, logits = fold_of_group[site.groups], dict[int, np.ndarray]()
    for fold in np.unique(folds[rows]):
        held_out, correction = rows[folds[rows] == fold], adaptation(site, labels, shares, folds != fold).correction
        logits |= dict(zip(held_out, site.logits_with(correction, held_out), strict=True))
    return Answers(np.stack([logits[row] for row in rows]), np.array(list(labels.values())))


def accuracy(answers: Answers, groups: np.ndarray) -> dict[str, Any]:
    """Returns the summary's "accuracy", from the cross-validated answers for a random sample and their groups."""
    value, size = float(answers.correct.mean()), effective_size(groups)
    low, high = _interval(value, size)

    def more_labels(width: float) -> int:
        """Counts labels of new groups, for the likely accuracy that is hardest to measure."""
        likely = min(max(0.5, (low + value) / 2), (high + value) / 2)
        widths = (np.ptp(_interval(likely, size + more)) for more in itertools.count(1))
        return next(more for more, reached in enumerate(widths, 1) if reached <= width)

    costs = [{"width": width, "more_labels": more_labels(width)} for width in _WIDTHS if width < high - low]
    counts = {"labels": len(groups), "groups": len(np.unique(groups))}
    return {"value": value, "low": low, "high": high, "level": LEVEL, **counts, "narrower": costs}


def _interval(accuracy: float, size: float) -> Interval:
    """The folds' models have fewer labels than the adapted one, so the upper end allows for one more right answer."""
    return wilson(accuracy, _WORTH * size)[0], wilson(min(accuracy + 1 / size, 1), _WORTH * size)[1]


def unchecked(answers: Answers, groups: np.ndarray, error_rate: float) -> dict[str, Any]:
    """Returns the summary's "unchecked": the least confidence from which answers are wrong at most at `error_rate`.

    It tests ever more of the surest answers, and stops at the first test that fails, so trying many costs no certainty.
    That is the fixed sequence of Angelopoulos et al., *Learn then Test*, arXiv 2110.01052.
    """
    confidence = answers.confidence(1)
    order, passed = np.argsort(-confidence, kind="stable"), 0
    for count in _counts_to_test(len(order), len(order) / effective_size(groups), error_rate):
        surest = order[:count]
        if least_share(answers.correct[surest].mean(), effective_size(groups[surest])) < 1 - error_rate:
            break
        passed = count
    least = float(confidence[order[passed - 1]]) if passed else None
    return {"least_confidence": least, "error_rate": error_rate, "level": LEVEL, "share": passed / len(order)}


def _counts_to_test(total: int, per_group: float, error_rate: float) -> Iterator[int]:
    """Yields the fewest answers that could pass with no mistake, with one, and so on. The last is all of them."""
    mistakes = 0
    for count in range(1, total):
        if least_share(1 - mistakes / count, count / per_group) >= 1 - error_rate:
            mistakes += 1
            yield count
    yield total


def accuracy_in_words(found: Mapping[str, Any]) -> Iterator[str]:
    """Yields the sentences of the summary's "accuracy"."""
    in_groups = f" in {counted(found['groups'], 'group')}" if found["groups"] < found["labels"] else ""
    yield (
        f"At this site, the adapted model is right {found['value']:.0%} of the time. The {LEVEL:.0%} interval is"
        f" {np.floor(100 * found['low']):.0f}% to {np.ceil(100 * found['high']):.0f}%, from"
        f" {counted(found['labels'], 'label')}{in_groups}, each checked by a model that did not learn from it."
    )
    if not found["drawn"]:
        yield "`adapt` did not draw all these pictures, so the figures hold only if you chose them at random."
    if found["passed_over"]:
        yield f"The figures leave out pictures like the {found['passed_over']:,} that got no label."


def unchecked_in_words(found: Mapping[str, Any]) -> str:
    """Returns the sentence of the summary's "unchecked"."""
    rate, least = f"{100 * found['error_rate']:g}%", found["least_confidence"]
    if least is None:
        return (
            f"The labels can't promise an error rate of {rate} for any answers, so a person should check them all. That"
            f" promise takes at least {size_to_show(1 - found['error_rate'])} right answers, of different groups."
        )
    return (
        f"Answers with a probability of {least:.3f} or more can go unchecked: with {LEVEL:.0%} confidence, at most"
        f" {rate} of them are wrong. They are about {found['share']:.0%} of all, and `predict` marks the rest."
    )
