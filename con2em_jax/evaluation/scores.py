"""Scores the parts of a split, counting each image once."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from con2em_jax.data.pipeline.batches import Pictures, evaluation_batch, read_ahead
from con2em_jax.data.pipeline.groups import is_named
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.encoders.description import Encoder
from con2em_jax.features.datasets import Features, dataset_features
from con2em_jax.inference.model import Model
from con2em_jax.inference.predictor import PADDING, Predictor, Queries, Variables
from con2em_jax.runtime import console
from con2em_jax.runtime.memory import explain_exhaustion

SAMPLE = 500  # about this many images' features are kept, over all domains
_BINS = 15  # of confidence, for the calibration error
_NONE = np.empty((0, 0))


class Group(NamedTuple):
    """The answers for one group of images, such as a patient's."""

    name: str
    images: int
    correct: int


class Score(NamedTuple):
    """The answers for one part of a split, and the metrics that follow from them."""

    confusion: np.ndarray  # counts [true class, predicted class]
    loss: float  # the mean cross-entropy, over images of classes that the model has
    logits: np.ndarray = _NONE  # [n, K]
    sample: np.ndarray = _NONE  # the features of the part's first images, which lie in random order
    groups: tuple[Group, ...] = ()  # images without one are in none
    calibration_error: float | None = None

    @property
    def images(self) -> int:
        """The number of images."""
        return int(self.confusion.sum())

    @property
    def accuracy(self) -> float:
        """The share of the images that were answered rightly."""
        return int(self.confusion.trace()) / self.images

    @property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each class: its images, the images that were given it, and those that were given it rightly."""
        return self.confusion.sum(axis=1), self.confusion.sum(axis=0), self.confusion.diagonal()

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        images, _, correct = self.counts
        return float(np.mean(correct[images > 0] / images[images > 0]))

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have images or were predicted."""
        images, predicted, correct = self.counts
        both = images + predicted
        return float(np.mean(2 * correct[both > 0] / both[both > 0]))

    @property
    def present_macro_f1(self) -> float:
        """The mean F1 of the classes that have images, as WILDS takes it."""
        images, predicted, correct = self.counts
        return float(np.mean(2 * correct[images > 0] / (images + predicted)[images > 0]))

    @property
    def worst_cell_accuracy(self) -> float:
        """The least recall of a class that has images."""
        images, _, correct = self.counts
        return float(np.min(correct[images > 0] / images[images > 0]))

    @property
    def worst_group_accuracy(self) -> float | None:
        """The least accuracy of a group, or None if the images have no groups."""
        return min((group.correct / group.images for group in self.groups), default=None)

    @property
    def majority_baseline(self) -> float:
        """The accuracy of always answering these images' commonest class."""
        return int(self.counts[0].max()) / self.images


@dataclass(frozen=True)
class Scorer:
    """Runs a predictor over the parts of a split. `calibrate` turns its logits and features into those to score."""

    predictor: Predictor
    splits: Splits
    workers: int
    features: Sequence[np.ndarray] = ()  # by domain, for a predictor without a whole encoder
    pictures: Pictures | None = None  # where decoded pictures are kept from one call to the next
    calibrate: Callable[[np.ndarray, np.ndarray], Any] = lambda logits, features: logits
    all_features: bool = False  # whether a score's `sample` holds the features of all the part's images

    def __call__(
        self, variables: Variables, parts: Sequence[Part], poll: Callable[[int], None] = lambda index: None
    ) -> list[Score]:
        """Returns a score for each part. `poll` hears of every batch, and may raise to stop."""
        dataset, sizes = self.splits.dataset, [len(part.rows) for part in parts]
        places = np.array([(part.domain, row) for part in parts for row in part.rows])
        order = self.predictor.arrange(sizes)
        sample_size = len(places) if self.all_features else math.ceil(SAMPLE / len(dataset.domains))
        is_sampled = np.concatenate([np.arange(size) < sample_size for size in sizes])[order] & (order != PADDING)

        logits, features = [], []
        for index, (batch_logits, batch_features) in enumerate(self._answers(variables, places, order, poll)):
            logits.append(self.calibrate(batch_logits, batch_features))
            features.append(batch_features[is_sampled[index]])
        sorted_logits = np.concatenate(logits)[np.argsort(order.ravel())[-len(places) :]]  # the padding sorts first
        sorted_features = np.concatenate(features)[np.argsort(order[is_sampled])]

        by_part = np.split(sorted_logits, np.cumsum(sizes)[:-1])
        samples = np.split(sorted_features, np.cumsum(np.minimum(sizes, sample_size))[:-1])
        scores = []
        for part, part_logits, sample in zip(parts, by_part, samples, strict=True):
            groups = [dataset.groups[part.domain][row] for row in part.rows]
            scores.append(score(part_logits, part.labels, len(self.splits.classes), sample, groups))
        return scores

    def _answers(
        self, variables: Variables, places: np.ndarray, order: np.ndarray, poll: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the logits and features of each batch. A row of `order` indexes the (domain, row) in `places`."""
        encoder, devices = self.predictor.encoder, self.predictor.devices
        pictures = self.pictures or Pictures(self.splits.dataset)

        def load(index: int) -> Queries:
            local = order[index, devices.places(order.shape[1])]
            if isinstance(encoder, Encoder):
                inputs = evaluation_batch(pictures, places[local], encoder.preprocessing.size)
            else:
                inputs = np.array([[self.features[domain][row] for domain, row in share] for share in places[local]])
            return devices.distribute((inputs, local != PADDING))

        running = []  # each answer is fetched one batch late, so that the device never waits for the host
        with read_ahead(load, range(len(order)), self.workers) as batches:
            shown = console.progress(batches, "Evaluating", total=len(order), unit="batch", disable=devices.host > 0)
            for index, queries in enumerate(shown):
                poll(index)
                running.append(self.predictor.answer(variables, queries))
                if index:
                    yield jax.device_get(running.pop(0))
        yield jax.device_get(running.pop())


def score_parts(
    model: Model,
    splits: Splits,
    parts: Sequence[Part],
    workers: int,
    features: Features | None = None,
    all_features: bool = False,
) -> list[Score]:
    """Returns the model's score on each part.

    Args:
      features: those of a frozen encoder, if the caller has them at hand.
      all_features: whether a score's `sample` holds the features of all the part's images.
    """
    network = model.network
    if features is None and network.extractor:
        features = dataset_features(network.extractor, splits.dataset, workers)
    predictor = network.predictor(network.microbatch)
    scorer = Scorer(predictor, splits, workers, features or (), calibrate=model.calibrate, all_features=all_features)
    with explain_exhaustion(predictor.batch_size // predictor.devices.count):
        return scorer(network.on_devices, parts)


def score(
    logits: np.ndarray, labels: np.ndarray, num_classes: int, sample: np.ndarray = _NONE, groups: Sequence[str] = ()
) -> Score:
    """Scores logits [n, K] against labels [n]. A label of K or more is a class unseen in training, and missed."""
    confusion = np.zeros((num_classes, num_classes), int)
    np.add.at(confusion, (labels, logits.argmax(axis=1)), 1)
    known = labels < logits.shape[1]
    with np.errstate(invalid="ignore"):  # the loop looks for a loss that is not finite
        losses = np.logaddexp.reduce(logits[known], axis=1) - logits[known, labels[known]]
    images = Counter(groups)
    correct = Counter(itertools.compress(groups, logits.argmax(axis=1) == labels))
    by_group = tuple(Group(name, images[name], correct[name]) for name in sorted(images) if is_named(name))
    loss = float(losses.sum(dtype=float) / max(known.sum(), 1))
    return Score(confusion, loss, logits, sample, by_group, calibration_error(logits, labels))


def calibration_error(logits: np.ndarray, labels: np.ndarray) -> float:
    """Computes the expected calibration error Σ_b (n_b/n)·|accuracy_b − confidence_b|, over equal bins of confidence.

    Guo, Pleiss, Sun and Weinberger, arXiv 1706.04599.
    """
    with np.errstate(invalid="ignore"):
        confidence = np.nan_to_num(np.exp(logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1, dtype=float)))
    bins = np.digitize(confidence, np.linspace(0, 1, _BINS + 1)[1:-1], right=True)
    gaps = np.bincount(bins, weights=(logits.argmax(axis=1) == labels) - confidence)
    return float(np.abs(gaps).sum() / max(len(labels), 1))
