"""A trained classifier of image files, wherever its weights came from."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import softmax

from con2em_jax.data import decoding
from con2em_jax.data.collection import Item
from con2em_jax.data.crops import resize
from con2em_jax.errors import UserError

PathLike = str | os.PathLike[str]


class Model:
    """A trained classifier, as `restore` gives it.

    Attributes:
      classes: the class names, in the order of the outputs.
      step: the updates that made it.
    """

    def __init__(
        self,
        classes: Sequence[str],
        step: int,
        image_size: int,
        side: int,
        batch_size: int,
        logits: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.classes, self.step = list(classes), step
        self._image_size, self._side = image_size, side
        self._batch_size, self._logits = batch_size, logits  # uint8 [n ≤ batch_size, H, W, 3] → [n, K]

    def probabilities(self, images: Iterable[PathLike | Image.Image]) -> np.ndarray:
        """Class probabilities [n, K] of image files or Pillow images, which are loaded as in evaluation.

        ARM adapts to the images that come with each one, so give it one site's, in an order that mixes the classes.
        """
        if isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("probabilities takes a list of images. Put a single image in one.")
        found, queue = [np.empty((0, len(self.classes)), np.float32)], iter(images)
        while batch := [self._load(image) for _, image in zip(range(self._batch_size), queue, strict=False)]:
            found.append(softmax(self._logits(np.stack(batch)), axis=1))
        return np.concatenate(found)

    def _load(self, image: PathLike | Image.Image) -> np.ndarray:
        try:
            if isinstance(image, Image.Image):
                return resize(decoding.load(image, self._side), self._image_size)
            with Item("", "", str(Path(image))).open() as file:
                return resize(decoding.load(file, self._side), self._image_size)
        except Exception as error:  # Pillow's decoders fail in many ways
            raise UserError(f"Cannot read the image {image}: {getattr(error, 'strerror', None) or error}") from error
