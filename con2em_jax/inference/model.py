"""A trained classifier of image files, as a plain value. Runs, fits and exports all load into it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from scipy.special import softmax

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.base.text import printable
from con2em_jax.data.images import decoding
from con2em_jax.data.images.crops import resize
from con2em_jax.data.images.formats import MissingExtraError
from con2em_jax.data.images.reading import Reading
from con2em_jax.data.sources.collection import open_file
from con2em_jax.inference.cells import Cells
from con2em_jax.inference.network import Network, Picture, SerializedNetwork
from con2em_jax.inference.predictor import logits_and_features
from con2em_jax.inference.tally import Tally
from con2em_jax.runtime.threads import pieces


class Outputs(NamedTuple):
    logits: Any  # [n, K], calibrated
    unknown: Any = None  # [n], above 1 for a foreign picture; None if the model keeps no cells


@dataclass(frozen=True, eq=False)
class Model:
    """A trained classifier, as `restore` gives it. Only `classes`, `step`, `probabilities` and `unknown` are public.

    Attributes:
      classes: the class names, in the order of the outputs.
      step: the updates that made it, or 0 if its head was solved.
      network: its encoder with the preprocessing, its head, and their weights.
      temperature: its calibration.
      reading: how files became pictures in training, and so how they do now.
      cells: what it keeps of its training pictures, if it was solved by `fit` or `adapt`.
    """

    classes: list[str]
    step: int
    network: Network | SerializedNetwork = field(repr=False)
    temperature: float = 1.0
    reading: Reading = field(default_factory=Reading)
    cells: Cells | None = field(default=None, repr=False)

    def probabilities(self, images: Iterable[PathLike | Image.Image]) -> np.ndarray:
        """Class probabilities [n, K] of image files or Pillow images, which are loaded as in evaluation.

        ARM adapts to the images that come with each one, so give it one site's, in an order that mixes the classes.
        """
        found = [softmax(self.logits(batch), axis=1) for batch in self._batches(images)]
        return np.concatenate([np.empty((0, len(self.classes)), np.float32), *found])

    def unknown(self, images: Iterable[PathLike | Image.Image]) -> np.ndarray:
        """A score [n] for each image, which is above 1 if it is unlike all that the model learned from."""
        self.require_cells()
        return np.concatenate([np.empty(0, np.float32), *(self.outputs(own).unknown for own in self._batches(images))])

    def logits(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Calibrated, [n, K], for at most the network's `batch_size`."""
        return self.calibrated(self.network.logits(pictures))

    def outputs(self, pictures: Sequence[Picture]) -> Outputs:
        """Likewise."""
        if not (self.cells and isinstance(self.network, Network)):
            return Outputs(self.logits(pictures))
        logits, features = self.network.logits_and_features(pictures)
        return Outputs(self.calibrated(logits), np.asarray(self.cells.unknown(features)))

    def require_cells(self) -> Cells:
        if self.cells is None:
            raise UserError(
                "This model keeps nothing of its training pictures to compare new ones with. Make one that does with"
                " `con2em fit`, without --quick, --finetune or a trainer's settings. With your own encoder, give the"
                " fit and not its export."
            )
        return self.cells

    def forward(self, pixels: jax.Array) -> Outputs:
        """The whole model as a pure function of uint8 [n, H, W, 3], for an exporter to trace."""
        network = self.network
        assert isinstance(network, Network)
        variables, real = jax.tree.map(jnp.asarray, network.variables), jnp.ones(pixels.shape[0], bool)
        logits, features = logits_and_features(network.encoder, network.head, variables, pixels, real)
        return Outputs(self.calibrated(logits), self.cells.unknown(features) if self.cells else None)

    def with_variables(self, variables: dict[str, Any]) -> "Model":
        assert isinstance(self.network, Network)
        return replace(self, network=replace(self.network, variables=variables))

    def calibrated(self, logits: Any) -> Any:
        return logits / self.temperature

    def load(self, image: PathLike | Image.Image) -> Picture:
        reading = self.reading.for_new_pictures()
        try:
            if isinstance(image, Image.Image):
                loaded = decoding.load(image, reading)
            else:
                with open_file(Path(image)) as file:
                    loaded = decoding.load(file, reading)
        except MissingExtraError as error:
            raise MissingExtraError(f"Cannot read {_name(image)}. {error}") from error
        except Exception as error:
            raise UserError(f"Cannot read the image {_name(image)}: {decoding.reason(error)}") from error
        return Picture(resize(loaded.image, self.network.image_size), decoding.digest(loaded.image), loaded.remarks)

    def _batches(self, images: Iterable[PathLike | Image.Image]) -> Iterator[list[Picture]]:
        if isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("A model takes a list of images. Put a single image in one.")
        tally = Tally()

        def load(image: PathLike | Image.Image) -> Picture:
            picture = self.load(image)
            tally.add(_name(image), picture.remarks)
            return picture

        yield from pieces(map(load, images), self.network.batch_size)
        tally.warn()


def _name(image: PathLike | Image.Image) -> str:
    if isinstance(image, Image.Image):
        return printable(str(getattr(image, "filename", "") or f"a Pillow image in mode {image.mode}"))
    return printable(str(image))
