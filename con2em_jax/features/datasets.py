"""The features of a prepared data set's pictures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from con2em_jax.data.images.crops import resize
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.features.extraction import Extractor

Features = list[np.ndarray]  # for each domain, [images, F]


class Stored(NamedTuple):
    """What a run reads in place of pictures: a frozen encoder's features, or its frozen stages' activations."""

    scored: Features  # of the whole pictures
    views: list[Features]  # training draws each example from one of these


def dataset_features(extractor: Extractor, dataset: Dataset, workers: int) -> Features:
    """Returns the features of all pictures: for each domain, [images, F]."""
    return by_domain(features_at(extractor, dataset, dataset.places, workers), dataset)


def by_domain(features: np.ndarray, dataset: Dataset) -> Features:
    """Splits an array with a row for each of the data set's pictures."""
    return np.split(features, np.cumsum(list(dataset.sizes.values()))[:-1])


def features_at(
    extractor: Extractor, dataset: Dataset, places: Sequence[Place], workers: int = 1, quiet: bool = False
) -> np.ndarray:
    """Returns the features [n, F] of the pictures at these places."""
    digests, size = [dataset.digests[domain][row] for domain, row in places], extractor.encoder.preprocessing.size
    return extractor.features(digests, lambda index: resize(dataset.image(*places[index]), size), workers, quiet)
