"""Which labels are probably wrong. A model's confident mistakes are not enough: most are the model's own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import median_abs_deviation

from con2em_jax.base.text import path_cell, spreadsheet_safe
from con2em_jax.data.pipeline.dataset import Place
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.data.sources import corrections
from con2em_jax.sites import label_page
from con2em_jax.sites.calibration import Answers, fit_temperature
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.held_out import HeldOutSite, Unseen
from con2em_jax.sites.intervals import wilson

_SURE = 0.8  # the least probability of the other class
_OUTLYING = 3.5  # in standard deviations, beyond the pictures that have the same label
_TYPICAL = 0.05  # the share of the other class's recognised pictures that may look less like it
_KNOWN = 0.8  # the least recall that the labelled class must be shown to have
_KNOWN_AT_SITE = 0.7  # and that it must have at the picture's site, where there are fewer pictures to show it
_COMMONER = 3  # times as many pictures make a class common beside another
_KNOWN_IF_RARE = 0.95  # a rare class's hard pictures look like the common one, and are the last that one can spare


class Disagreement(NamedTuple):
    """A picture's label, and the other class that a model which never saw the picture takes it for."""

    place: Place
    label: int
    answer: int
    probability: float


def find(examples: Examples, validation: Unseen, sites: Sequence[HeldOutSite]) -> list[Disagreement]:
    """Returns the probably wrong labels, the surest first.

    A model that knows a picture's site is the better judge. So the held-out sites' answers serve only where the final
    model's validation leaves pictures out.
    """
    if len(validation.rows) == len(examples):
        rows, logits = validation.rows, calibrated_by_site(validation.logits, examples)
    elif sites:
        rows = np.concatenate([site.rows for site in sites])
        logits = np.concatenate([site.answers.logits / site.calibration.temperature for site in sites])
    else:
        return []
    is_doubted = probably_wrong(Answers(logits, examples.labels[rows]), examples.sites[rows])
    return disagreements(examples, rows[is_doubted], logits[is_doubted])


def calibrated_by_site(logits: np.ndarray, examples: Examples) -> np.ndarray:
    """Divides all examples' logits [n, K] by the temperature that suits them, where each site weighs the same."""
    by_site = [examples.sites == site for site in np.unique(examples.sites)]
    return logits / fit_temperature([Answers(logits[here], examples.labels[here]) for here in by_site])


def disagreements(examples: Examples, rows: np.ndarray, logits: np.ndarray) -> list[Disagreement]:
    """Returns the mistakes among calibrated logits [m, K] for these rows [m] of the examples, the surest first."""
    answers = Answers(logits, examples.labels[rows])
    predicted, confidence = answers.predicted, answers.confidence(1)
    found = [
        Disagreement(examples.places[rows[index]], answers.labels[index], predicted[index], float(confidence[index]))
        for index in np.flatnonzero(~answers.correct)
    ]
    return sorted(found, key=lambda mistake: -mistake.probability)


def as_rows(suspects: Sequence[Disagreement], splits: Splits) -> Iterator[list[str]]:
    """Yields the rows of `wrong_labels.csv`."""
    yield ["path", "site", "label", "suggested", "probability"]
    for (site, row), label, answer, probability in suspects:
        names = map(spreadsheet_safe, [splits.dataset.domains[site], splits.classes[label], splits.classes[answer]])
        yield [path_cell(splits.dataset.paths[site][row]), *names, f"{probability:.3f}"]


def page(name: str, suspects: Sequence[Disagreement], splits: Splits, corrected: str) -> str | None:
    """Returns the page to label them afresh, if there are any. Its file keeps what was `corrected` before."""
    earlier = corrections.read(corrected) if corrected else {}
    places = {path_cell(splits.dataset.paths[site][row]): (site, row) for (site, row), *_ in suspects}
    asked = [path for path in places if path not in earlier][: label_page.MOST]
    rows = [["path", "label"], *([path, ""] for path in asked), *map(list, earlier.items())]
    pictures = (splits.dataset.image(*places[path]) for path in asked)
    return label_page.for_fit(name, splits.classes, rows, pictures) if suspects else None


def probably_wrong(answers: Answers, sites: np.ndarray) -> np.ndarray:
    """Returns the mask [m] of the labels to doubt, from calibrated answers for unseen pictures of these sites [m].

    The model must be sure of another class, and must be shown to know the labelled one, at that site too. And the
    picture must be an outlier among those with its label, and none among those of the other class.
    """
    (logits, labels), predicted = answers, answers.predicted
    is_doubted = ~answers.correct & (answers.confidence(1) >= _SURE)
    is_doubted &= np.isfinite(logits[np.arange(len(labels)), labels])
    for site in np.unique(sites):
        here = sites == site
        is_doubted[here] &= Answers(logits[here], labels[here]).recalls[labels[here]] >= _KNOWN_AT_SITE

    recalls, counts = answers.recalls, np.bincount(labels, minlength=logits.shape[1])
    for label, other in set(zip(labels[is_doubted], predicted[is_doubted], strict=True)):
        least_recall, _ = wilson(recalls[label], counts[label])
        is_rare = counts[other] > _COMMONER * counts[label]
        rows = np.flatnonzero(is_doubted & (labels == label) & (predicted == other))
        if least_recall < (_KNOWN_IF_RARE if is_rare else _KNOWN):
            is_doubted[rows] = False
        else:
            is_doubted[rows] = logits[rows, other] - logits[rows, label] > _least_leaning(answers, label, other)
    return is_doubted


def _least_leaning(answers: Answers, label: int, other: int) -> float:
    """By how much the logit of `other` must exceed that of `label`, for a picture to belong with the other."""
    is_usable = np.isfinite(answers.logits[:, [label, other]]).all(axis=1)
    logits, labels = answers.logits[is_usable], answers.labels[is_usable]
    leanings = logits[:, other] - logits[:, label]
    of_label, of_other = leanings[labels == label], leanings[(labels == other) & (leanings > 0)]
    if not len(of_other):  # nothing shows what that class looks like to the model
        return np.inf
    unlike_label = np.median(of_label) + _OUTLYING * median_abs_deviation(of_label, scale="normal")
    return float(max(unlike_label, np.quantile(of_other, _TYPICAL)))
