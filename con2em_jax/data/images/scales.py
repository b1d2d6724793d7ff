"""Which levels are black and white in the deep pictures of a data set.

If each picture were scaled by its own range, 280 K would look like 320 K. If all shared one range, a camera of 12 bits
would look black beside one of 16. So the training pictures of like magnitude share a `Scale`, and the model keeps it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which imports its submodules on first use

_OTHER_DEPTH = 3  # a factor between magnitudes. Cameras come in steps of two bits, which is a factor of 4.
_STRAY = 0.01  # the share of the pictures, at each end, that has no say in a shared range
_SITE_SPAN, _PICTURE_SPAN = 1 / 3, 1 / 8  # the least shares of a shared range that keep the contrast
_SEPARATION, _CHANCE = 0.8, 0.05  # the AUROC and the p-value at which levels tell a class from the others


class Extent(NamedTuple):
    """Where the levels of one deep picture lie."""

    low: float
    high: float
    magnitude: float  # the mean absolute level
    in_hounsfield: bool = False  # CT's units, which are the same on every scanner


class Scale(NamedTuple):
    """The range that is shared by CT pictures, or by other pictures with magnitudes from `least` to `most`."""

    black: float
    white: float
    least: float
    most: float
    in_hounsfield: bool = False

    def suits(self, extent: Extent) -> bool:
        if self.in_hounsfield or extent.in_hounsfield:
            return self.in_hounsfield == extent.in_hounsfield
        return self.least / _OTHER_DEPTH <= extent.magnitude <= self.most * _OTHER_DEPTH


class Sample(NamedTuple):
    """A deep picture that the model will learn from."""

    site: int
    label: int
    extent: Extent


def scale_for(extent: Extent, scales: Iterable[Scale]) -> Scale | None:
    """The nearest scale that suits a picture, if any does."""

    def distance(scale: Scale) -> float:
        tiny = 1e-30  # a magnitude may be 0
        return max((scale.least + tiny) / (extent.magnitude + tiny), extent.magnitude / (scale.most + tiny))

    return min((scale for scale in scales if scale.suits(extent)), key=distance, default=None)


def choose_scales(samples: Sequence[Sample]) -> tuple[Scale, ...]:
    """A scale for CT, and one for each set of sites of like magnitude, unless it would cost contrast for nothing."""
    scans = [sample for sample in samples if sample.extent.in_hounsfield]
    others = [sample for sample in samples if not sample.extent.in_hounsfield]
    scales = [_shared_scale(scans)] if scans else []
    for alike in _of_like_magnitude(others):
        scale = _shared_scale(alike)
        if _keeps_contrast(scale, alike) or _level_tells_class(alike):
            scales.append(scale)
    return tuple(scale for scale in scales if scale.black < scale.white)


def _shared_scale(samples: Sequence[Sample]) -> Scale:
    lows, highs, magnitudes, in_hounsfield = zip(*(sample.extent for sample in samples), strict=True)
    black, white = np.quantile(lows, _STRAY, method="lower"), np.quantile(highs, 1 - _STRAY, method="higher")
    return Scale(float(black), float(white), min(magnitudes), max(magnitudes), in_hounsfield[0])


def _by_site(samples: Iterable[Sample]) -> list[list[Sample]]:
    sites: dict[int, list[Sample]] = {}
    for sample in samples:
        sites.setdefault(sample.site, []).append(sample)
    return list(sites.values())


def _of_like_magnitude(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    """The samples of whole sites, divided wherever the magnitudes leave a gap as wide as that between two depths."""
    alike: list[Sample] = []
    for site in sorted(_by_site(samples), key=lambda site: _shared_scale(site).least):
        if alike and _shared_scale(site).least > _OTHER_DEPTH * _shared_scale(alike).most:
            yield alike
            alike = []
        alike = alike + site
    if alike:
        yield alike


def _keeps_contrast(scale: Scale, samples: Sequence[Sample]) -> bool:
    """Whether every site, and nine pictures in ten, would fill enough of the scale."""
    span = scale.white - scale.black
    narrowest_site = min(site.white - site.black for site in map(_shared_scale, _by_site(samples)))
    narrow_picture = np.quantile([sample.extent.high - sample.extent.low for sample in samples], 0.1)
    return bool(narrowest_site >= _SITE_SPAN * span and narrow_picture >= _PICTURE_SPAN * span)


def _level_tells_class(samples: Sequence[Sample]) -> bool:
    """Whether some class stands out by its lowest, its highest or its mean level, in Mann and Whitney's rank test."""
    labels = np.array([sample.label for sample in samples])
    levels = np.array([(extent.low, extent.high, extent.magnitude) for _, _, extent in samples])
    for label in np.unique(labels):
        inside, outside = levels[labels == label], levels[labels != label]
        if len(outside):
            wins, p_values = scipy.stats.mannwhitneyu(inside, outside, method="asymptotic")
            auroc = wins / (len(inside) * len(outside))
            if np.any((np.maximum(auroc, 1 - auroc) >= _SEPARATION) & (p_values < _CHANCE)):
                return True
    return False
