"""The pictures that `adapt` is given, and a few plain measures that say in words how they differ."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from con2em_jax.data.images.crops import resize
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.sources import names
from con2em_jax.inference.inbox import Inbox
from con2em_jax.inference.model import Model, Outputs
from con2em_jax.runtime.threads import pieces
from con2em_jax.sites.adaptation import Unadapted, kernel_of
from con2em_jax.sites.examples import Examples

_SAMPLE = 300  # pictures, over all training sites
# Each with the words for less and for more, and the least difference that is worth them.
MEASURES = {
    "brightness": ("darker", "brighter", 5),
    "contrast": ("flatter", "higher in contrast", 3),
    "saturation": ("greyer", "more colourful", 5),
    "red over blue": ("bluer", "warmer in colour", 4),
    "fine detail": ("smoother", "richer in fine detail", 1),
}


class NewSite(NamedTuple):
    """The n pictures in the folder or label file `root`, and what a model's network makes of them."""

    root: Path
    paths: Sequence[str]
    digests: Sequence[str]  # of their pixels
    labels: Sequence[str]  # as the label file gives them, or empty
    groups: np.ndarray  # [n], numbered. Copies of a picture share one
    logits: np.ndarray  # [n, K], uncalibrated
    features: np.ndarray  # [n, F]
    look: np.ndarray  # their mean brightness and the like

    @classmethod
    def read(cls, model: Model, root: Path, inbox: Inbox) -> "NewSite":
        """Runs the model's network on every picture that can be read."""
        examples, digests, looks, by_batch = [], [], [], []
        for batch in pieces(inbox.pictures("Encoding"), model.network.batch_size):
            pictures = [picture for _, picture in batch]
            examples += [example for example, _ in batch]
            digests += [picture.digest for picture in pictures]
            looks += [_look_of(picture.pixels) for picture in pictures]
            by_batch.append(model.network.logits_and_features(pictures))
        inbox.report("Read")
        logits, features = map(np.concatenate, zip(*by_batch, strict=True))
        keys = [
            names.folded(example.group) or digest
            for example, digest in zip(inbox.grouped(examples), digests, strict=True)
        ]
        groups = np.unique(keys, return_inverse=True)[1]
        paths, labels = [example.file for example in examples], [example.label for example in examples]
        return cls(root, paths, digests, labels, groups, logits, features, np.mean(looks, axis=0))

    @property
    def folder(self) -> Path:
        """The folder at which the site's relative paths start."""
        return self.root if self.root.is_dir() else self.root.parent

    @property
    def first_rows(self) -> dict[str, int]:
        """The row of each distinct picture, by its digest."""
        rows: dict[str, int] = {}
        for row, digest in enumerate(self.digests):
            rows.setdefault(digest, row)
        return rows

    def outputs(self, model: Model) -> Outputs:
        """Returns the outputs of a model that has the same network, whatever its correction and cells."""
        unknown = model.require_cells().unknown(self.features)
        return Outputs(np.asarray(model.calibrate(self.logits, self.features)), self.features, np.asarray(unknown))

    def unadapted(self, model: Model) -> Unadapted:
        """Returns all that adapting such a model needs."""
        outputs = self.outputs(model)
        return Unadapted(outputs, kernel_of(model, outputs.logits, self.features), model.require_cells(), self.groups)


def _look_of(pixels: np.ndarray) -> np.ndarray:
    """The `MEASURES` of uint8 [H, W, 3], in percent of white."""
    red, green, blue = np.moveaxis(pixels, 2, 0) * np.float32(100 / 255)
    grey = (red + green + blue) / 3
    saturation = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    detail = np.abs(np.diff(grey, axis=0)).mean() + np.abs(np.diff(grey, axis=1)).mean()
    return np.array([grey.mean(), grey.std(), saturation.mean(), (red - blue).mean(), detail], np.float32)


def looks_of_sites(dataset: Dataset, examples: Examples, image_size: int) -> np.ndarray:
    """Returns the mean look of a sample of each site, [sites, measures]."""
    looks, per_site = [], max(_SAMPLE // len(dataset.domains), 3)
    for site in np.unique(examples.sites):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(examples.sites == site))[:per_site]
        pictures = [resize(dataset.image(*examples.places[row]), image_size) for row in rows]
        looks.append(np.mean([_look_of(pixels) for pixels in pictures], axis=0))
    return np.array(looks)


def look_differences(look: np.ndarray, known: np.ndarray) -> Iterator[str]:
    """Yields words for the ways in which a look lies outside all the `known` ones, [sites, measures]."""
    for (less, more, least), here, elsewhere in zip(MEASURES.values(), look, known.T, strict=True):
        if here < elsewhere.min() - least:
            yield less
        elif here > elsewhere.max() + least:
            yield more
