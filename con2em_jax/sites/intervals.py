"""How far a share that was counted on a sample can be trusted. Every bound holds with the probability `LEVEL`."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

LEVEL = 0.9
Interval = tuple[float, float]


def effective_size(groups: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Returns Kish's (Σw)²/Σw² over the groups' weights, from each picture's group and weight [n].

    It is the number of groups if they weigh the same. A count of that size holds even if a group is all right or all
    wrong.
    """
    totals = np.bincount(groups, weights).astype(float)
    return float(totals.sum() ** 2 / (totals**2).sum())


def wilson(share: float, size: float) -> Interval:
    """Returns Wilson's interval for a share of `size` independent pictures."""
    z2 = ndtri(0.5 + LEVEL / 2) ** 2
    centre, half = share + z2 / (2 * size), np.sqrt(z2 * (share * (1 - share) / size + z2 / (4 * size**2)))
    low, high = np.clip(np.array([centre - half, centre + half]) / (1 + z2 / size), 0, 1)
    return min(float(low), share), max(float(high), share)


def least_share(share: float, size: float) -> float:
    """Returns Clopper and Pearson's lower bound for a share of `size` independent pictures."""
    return float(betaincinv(share * size, (1 - share) * size + 1, 1 - LEVEL)) if share > 0 else 0.0


def size_to_show(share: float) -> int:
    """Returns how many pictures must all be right before `least_share` reaches `share`."""
    return int(np.ceil(np.log(1 - LEVEL) / np.log(share)))


def new_site_range(accuracies: Sequence[float], sizes: Sequence[float]) -> Interval:
    """Returns where one more site's accuracy will lie, if it differs from S sites as they differ from each other.

    It is Student's prediction interval, ȳ ± t(S − 1)·s·√(1 + 1/S), on y = arcsin √accuracy. On that scale sampling
    noise has the variance 1/(4n) at any accuracy. s is at least that, since small sites can agree by chance.
    """
    y, count = np.arcsin(np.sqrt(accuracies)), len(accuracies)
    variance = max(y.var(ddof=1), np.mean(1 / (4 * np.array(sizes))))
    half = stdtrit(count - 1, 0.5 + LEVEL / 2) * np.sqrt(variance * (1 + 1 / count))
    low, high = np.sin(np.clip([y.mean() - half, y.mean() + half], 0, np.pi / 2)) ** 2
    return float(low), float(high)
