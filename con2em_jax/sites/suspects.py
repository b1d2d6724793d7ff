"""Which labels are probably wrong. A model's confident mistakes are not enough: most are the model's own."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax
from scipy.stats import median_abs_deviation

from con2em_jax.sites.answers import Answers
from con2em_jax.sites.intervals import site_interval

_SURE = 0.8  # the least probability of the other class
_OUTLYING = 3.5  # in standard deviations, beyond the pictures that have the same label
_TYPICAL = 0.05  # the share of the other class's recognised pictures that may look less like it
_KNOWN = 0.8  # the least recall that the labelled class must be shown to have
_KNOWN_AT_SITE = 0.7  # and that it must have at the picture's site, where there are fewer pictures to show it
_COMMONER = 3  # times as many pictures make a class common beside another
_KNOWN_IF_RARE = 0.95  # a rare class's hard pictures look like the common one, and are the last that one can spare


def probably_wrong(sites: Sequence[Answers], temperatures: Sequence[float]) -> list[np.ndarray]:
    """For each site, a mask of the labels to doubt, from the answers of a model that never saw those pictures.

    The model must be sure of another class, and must be shown to know the labelled one, at that site too. And the
    picture must be an outlier among those with its label, and none among those of the other class.
    """
    if not sites:
        return []
    logits = np.concatenate([site.logits / temperature for site, temperature in zip(sites, temperatures, strict=True)])
    pooled = Answers(logits, np.concatenate([site.labels for site in sites]))
    labels, given, counts = pooled.labels, pooled.given, np.bincount(pooled.labels, minlength=logits.shape[1])
    is_known_at_site = np.concatenate([site.recalls[site.labels] >= _KNOWN_AT_SITE for site in sites])
    is_sure = softmax(logits, axis=1).max(axis=1) >= _SURE
    is_doubted = ~pooled.correct & is_sure & is_known_at_site & np.isfinite(pooled.true_logits)

    recalls = pooled.recalls
    for label, other in set(zip(labels[is_doubted], given[is_doubted], strict=True)):
        least_recall, _ = site_interval(recalls[label], counts[label])
        is_rare = counts[other] > _COMMONER * counts[label]
        rows = np.flatnonzero(is_doubted & (labels == label) & (given == other))
        if least_recall < (_KNOWN_IF_RARE if is_rare else _KNOWN):
            is_doubted[rows] = False
        else:
            is_doubted[rows] = logits[rows, other] - logits[rows, label] > _least_leaning(pooled, label, other)
    return np.split(is_doubted, np.cumsum([len(site.labels) for site in sites])[:-1])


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
