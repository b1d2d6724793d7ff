"""Means over repeats, and how far they can be trusted."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Mean(NamedTuple):
    mean: float
    error: float | None  # None for a single repeat
    n: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Mean":
        """With DomainBed's error: the population deviation over √n."""
        found = np.array(list(values))
        return cls(float(found.mean()), float(found.std() / len(found) ** 0.5) if len(found) > 1 else None, len(found))

    def __str__(self) -> str:
        return f"{100 * self.mean:.1f}" + ("" if self.error is None else f" ± {100 * self.error:.1f}")


class Difference(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None for a single pair
    n: int

    @classmethod
    def of(cls, differences: Iterable[float]) -> "Difference":
        """With Student's 95% interval: mean ± t(n − 1)·s/√n."""
        found = np.array(list(differences))
        mean, n = float(found.mean()), len(found)
        if n == 1:
            return cls(mean, None, n)
        half = float(stdtrit(n - 1, 0.975) * found.std(ddof=1) / n**0.5)
        return cls(mean, (mean - half, mean + half), n)

    def __str__(self) -> str:
        interval = " [{}, {}]".format(*map(_points, self.interval)) if self.interval else ""
        return _points(self.mean) + interval


def _points(value: float) -> str:
    return f"{100 * value:+z.1f}"
