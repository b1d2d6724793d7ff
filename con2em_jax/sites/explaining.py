"""Why a held-out picture was mistaken: the training pictures that it is nearest to, and where the model looked."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from con2em_jax.data.images.crops import resize
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.features.datasets import features_at
from con2em_jax.features.extraction import Extractor
from con2em_jax.sites.examples import Examples

_NEIGHBOURS, _MOST_SEARCHED = 3, 2000
_GRID = 4  # the tiles along a side, each of which is covered in turn
_DIMMEST = 0.2  # the brightness of a tile that made no difference


class Explainer(NamedTuple):
    """Explains the mistakes of heads on one frozen encoder."""

    extractor: Extractor
    dataset: Dataset
    examples: Examples

    def nearest(self, mistaken: Sequence[Place]) -> list[list[Place]]:
        """Returns for each picture the most alike at the other sites, which are those that its model learned from."""
        known = [self.examples.places[row] for row in self.examples.sample(_MOST_SEARCHED)]
        features = features_at(self.extractor, self.dataset, [*known, *mistaken], quiet=True)
        found = []
        for (site, _), point in zip(mistaken, features[len(known) :], strict=True):
            order = np.argsort(np.sum((features[: len(known)] - point) ** 2, axis=1))
            found.append([known[index] for index in order if known[index][0] != site][:_NEIGHBOURS])
        return found

    def attended(self, place: Place, direction: np.ndarray) -> Image.Image:
        """Returns the picture, dimmed but for the tiles whose covering moves its features against `direction` [F].

        This is Zeiler and Fergus's occlusion, arXiv 1311.2901. The direction is the one that favours the wrong answer.
        """
        image, digest = self.dataset.image(*place), self.dataset.digests[place[0]][place[1]]
        pixels = resize(image, self.extractor.encoder.preprocessing.size)
        bands = list(itertools.starmap(slice, itertools.pairwise(np.linspace(0, len(pixels), _GRID + 1, dtype=int))))
        tiles = list(itertools.product(bands, bands))

        def covered(index: int) -> np.ndarray:
            changed = pixels.copy()
            changed[tiles[index]] = 128
            return changed

        keys = [f"{digest} without tile {index} of {len(tiles)}" for index in range(len(tiles))]
        leanings = self.extractor.features(keys, covered, quiet=True) @ direction
        # Any grey tile moves the features, so each is measured against the usual one.
        losses = np.maximum(np.median(leanings) - leanings, 0).reshape(_GRID, _GRID)
        brightness = _DIMMEST + (1 - _DIMMEST) * losses / (losses.max() + 1e-12)
        mask = Image.fromarray(np.uint8(255 * brightness)).resize(image.size, Image.Resampling.BILINEAR)
        return Image.composite(image, Image.new("RGB", image.size), mask)
