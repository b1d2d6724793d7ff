"""A trained classifier of image files, as a plain value. Every run and every stored model loads into it."""

import collections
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

from con2em_jax.base.errors import UserError, indented
from con2em_jax.base.files import PathLike
from con2em_jax.base.text import printable
from con2em_jax.data.images import decoding
from con2em_jax.data.images.crops import resize
from con2em_jax.data.images.formats import MissingExtraError
from con2em_jax.data.images.reading import Reading
from con2em_jax.data.images.remarks import MESSAGES, Remark
from con2em_jax.data.sources.examples import open_file
from con2em_jax.encoders.affine import affine
from con2em_jax.features.linear import Linear, widened
from con2em_jax.inference.network import Network, Picture
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import pieces

_EXAMPLES = 3  # of each kind of remark
_SIDE_FOR_PEOPLE = 1024


class Cells(NamedTuple):
    """A Gaussian for each class of each training site, as in Con2EM's bank. All share a covariance.

    They tell a foreign picture by its Mahalanobis distance. Lee, Lee, Lee and Shin, arXiv 1807.03888.
    """

    means: Any  # [C, F]
    class_means: Any  # [K, F], at an average site
    whitening: Any  # [F, F], into the space where distances are taken
    limit: Any  # [], the distance from the nearest cell beyond which a picture is unknown
    looks: Any = np.empty(0, np.float32)  # [sites, measures], such as brightness, for `adapt` to compare a site with

    def distance(self, features: Any) -> jax.Array:
        """Returns the distance [n] of features [n, F] from the nearest cell."""
        return _distance(self.means, self.whitening, features)

    def unknown(self, features: Any) -> jax.Array:
        """Returns a score [n] that is above 1 for a picture that is far from every cell."""
        return self.distance(features) / self.limit

    def moved(self, shift: np.ndarray) -> "Cells":
        """Returns the cells at a site whose look adds `shift` [F] to the features."""
        return self._replace(means=self.means + shift, class_means=self.class_means + shift)

    def with_classes(self, means: Sequence[np.ndarray]) -> "Cells":
        """Returns the cells with one more for each new class, given their means [F]."""
        return self._replace(means=np.vstack([self.means, *means]), class_means=np.vstack([self.class_means, *means]))


class Catch(NamedTuple):
    """The rule that a costly class is found at least this often. Its offset is added to the class's logit."""

    name: str
    recall: float
    offset: float = 0.0

    def offsets(self, classes: Sequence[str]) -> np.ndarray:
        """Returns what it adds to the logits, [K]."""
        return np.array([self.offset if name == self.name else 0 for name in classes], np.float32)


@jax.jit
def _distance(means: jax.Array, whitening: jax.Array, features: jax.Array) -> jax.Array:
    origin = jnp.mean(means, axis=0)  # from there the squares below are small, and cancel without loss
    points = jnp.matmul(features - origin, whitening, precision="highest")
    centres = jnp.matmul(means - origin, whitening, precision="highest")
    products = jnp.matmul(points, centres.T, precision="highest")
    nearest = jnp.min(jnp.sum(centres * centres, axis=1) - 2 * products, axis=1)
    return jnp.sqrt(jnp.maximum(jnp.sum(points * points, axis=1) + nearest, 0))


class Outputs(NamedTuple):
    """What a model makes of n pictures."""

    logits: Any  # [n, K], calibrated
    features: Any  # [n, F]
    unknown: Any  # [n], above 1 for a foreign picture; None if the model keeps no cells


@dataclass(frozen=True, eq=False)
class Model:
    """A trained classifier, as `restore` gives it. docs/api.md lists its public parts.

    Its logits are the network's, divided by the temperature, plus the correction of the network's features and the
    offset of any costly class.

    Attributes:
      classes: the class names, in the order of the outputs.
      step: the updates that made it, or 0 if its head was solved.
      network: its encoder with the preprocessing, its head, and their weights.
      temperature: its calibration.
      reading: how files became pictures in training, and so how they do now.
      cells: what it keeps of its training pictures, if it comes from `fit` or `adapt`.
      correction: what `adapt` has learned about a new site. It may know more classes than the network.
      catch: its rule for a costly class.
      least_confidence: the probability from which its answers can go unchecked at the site that it was adapted to.
    """

    classes: list[str]
    step: int
    network: Network = field(repr=False)
    temperature: float = 1.0
    reading: Reading = field(default_factory=Reading)
    cells: Cells | None = field(default=None, repr=False)
    correction: Linear | None = field(default=None, repr=False)
    catch: Catch | None = None
    least_confidence: float | None = None

    def probabilities(self, images: Iterable[PathLike | Image.Image]) -> np.ndarray:
        """Returns class probabilities [n, K] for image files or Pillow images, which are loaded as in evaluation.

        ARM and MTL adapt to the images that come together, so give them one site's, in an order that mixes the classes.
        """
        by_batch = [softmax(self.logits(batch), axis=1) for batch in self._batches(images)]
        return np.concatenate([np.empty((0, len(self.classes)), np.float32), *by_batch])

    def unknown(self, images: Iterable[PathLike | Image.Image]) -> np.ndarray:
        """Returns a score [n] for each image, which is above 1 if it is unlike all that the model learned from."""
        self.require_cells()
        by_batch = [self.outputs(batch).unknown for batch in self._batches(images)]
        return np.concatenate([np.empty(0, np.float32), *by_batch])

    def features(self, images: Iterable[PathLike | Image.Image]) -> np.ndarray:
        """Returns the features [n, F] that the model's head works on, to search, cluster or plot the images by."""
        by_batch = [self.outputs(batch).features for batch in self._batches(images)]
        return np.concatenate(by_batch) if by_batch else np.empty((0, 0), np.float32)

    def forward(self, pixels: jax.Array) -> Outputs:
        """Computes the whole model as a pure function of uint8 [n, H, W, 3], which an exporter can trace."""
        return self._finish(*self.network.forward(pixels))

    def outputs(self, pictures: Sequence[Picture]) -> Outputs:
        """Computes what `forward` does, for loaded pictures, with the devices and the feature store."""
        return jax.device_get(self._finish(*self.network.logits_and_features(pictures)))

    def logits(self, pictures: Sequence[Picture]) -> np.ndarray:
        """Returns the calibrated logits [n, K] of loaded pictures."""
        return self.outputs(pictures).logits

    def calibrate(self, logits: Any, features: Any) -> Any:
        """Returns the model's logits [n, K], from the network's logits [n, K] and features [n, F]."""
        logits = logits / self.temperature
        if self.correction:
            logits = widened(logits, len(self.classes)) + affine(self.correction._asdict(), features)
        return logits + self.catch.offsets(self.classes) if self.catch else logits

    def affine_head(self) -> Linear | None:
        """Returns its logits as an affine map of its features, or None if the network's are no such map."""
        if (head := self.network.affine_head()) is None:
            return None
        head = Linear(head.kernel / self.temperature, head.bias / self.temperature)
        if self.correction:
            head = head.widened(len(self.classes)).plus(self.correction)
        return head._replace(bias=head.bias + self.catch.offsets(self.classes)) if self.catch else head

    def cooled(self, temperature: float) -> "Model":
        """Returns the model whose logits are these divided by `temperature`."""
        return replace(
            self,
            temperature=self.temperature * temperature,
            correction=self.correction and self.correction.scaled(np.float32(1 / temperature)),
            catch=self.catch and self.catch._replace(offset=self.catch.offset / temperature),
        )

    def require_cells(self) -> Cells:
        """Returns the cells, or raises if the model has none."""
        if self.cells is None:
            raise UserError(
                "This model keeps nothing of its training pictures to compare new ones with. Make one that does with"
                " `con2em fit`, in a new --workdir."
            )
        return self.cells

    def with_variables(self, variables: dict[str, Any]) -> "Model":
        """Returns this model with other weights."""
        return replace(self, network=replace(self.network, variables=variables))

    def uncalibrated(self) -> "Model":
        """Returns this model without its temperature, its correction and the offset of a costly class."""
        return replace(self, temperature=1.0, correction=None, catch=self.catch and self.catch._replace(offset=0.0))

    def load(self, image: PathLike | Image.Image) -> Picture:
        """Reads an image as the model's training did."""
        loaded = _decoded(image, self.reading.for_new_pictures())
        return Picture(resize(loaded.image, self.network.image_size), decoding.digest(loaded.image), loaded.remarks)

    def original(self, path: PathLike) -> Image.Image:
        """Reads an image in the same way, but large enough for a person to judge it."""
        return _decoded(path, replace(self.reading.for_new_pictures(), shrink_side=_SIDE_FOR_PEOPLE)).image

    def _finish(self, logits: Any, features: Any) -> Outputs:
        return Outputs(self.calibrate(logits, features), features, self.cells.unknown(features) if self.cells else None)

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


def _decoded(image: PathLike | Image.Image, reading: Reading) -> decoding.Loaded:
    try:
        if isinstance(image, Image.Image):
            return decoding.load(image, reading)
        with open_file(Path(image)) as file:
            return decoding.load(file, reading)
    except MissingExtraError as error:
        raise MissingExtraError(f"Cannot read {_name(image)}. {error}") from error
    except Exception as error:
        raise UserError(f"Cannot read the image {_name(image)}: {decoding.reason(error)}") from error


def _name(image: PathLike | Image.Image) -> str:
    if isinstance(image, Image.Image):
        return printable(str(getattr(image, "filename", "") or f"a Pillow image in mode {image.mode}"))
    return printable(str(image))


class Tally:
    """Counts the remarks on a stream of pictures by kind, and keeps the first few as examples."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._examples: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, name: str, remarks: Iterable[Remark]) -> None:
        """Notes the remarks on the picture of this name."""
        for remark in remarks:
            self._counts[remark.kind] += 1
            if self._counts[remark.kind] <= _EXAMPLES:
                self._examples[remark.kind].append(printable(remark.about(name)))

    def warn(self) -> None:
        """Prints one warning for each kind of remark."""
        for kind, message in MESSAGES.items():
            if count := self._counts[kind]:
                more = [f"and {count - _EXAMPLES:,} more"] if count > _EXAMPLES else []
                console.warn(f"{message} ({count:,}):{indented(self._examples[kind] + more)}")
