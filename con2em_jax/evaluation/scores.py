"""Scores the parts of a split, counting each image once."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from con2em_jax.data.pipeline.batches import evaluation_batch, read_ahead
from con2em_jax.data.pipeline.bursts import is_named
from con2em_jax.data.pipeline.pictures import Pictures
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.inference.predictor import PADDING, Predictor
from con2em_jax.runtime import console

SAMPLE = 500  # about this many images' features are kept, over all domains
_NONE = np.empty((0, 0))


class Group(NamedTuple):
    name: str
    images: int
    correct: int


class Score(NamedTuple):
    confusion: np.ndarray  # counts [true class, predicted class]
    loss: float  # the mean cross-entropy, over images of classes that the model has
    logits: np.ndarray = _NONE  # [n, K]
    sample: np.ndarray = _NONE  # the features of the part's first images, which lie in random order
    groups: tuple[Group, ...] = ()  # images without one are in none

    @property
    def images(self) -> int:
        return int(self.confusion.sum())

    @property
    def accuracy(self) -> float:
        return int(self.confusion.trace()) / self.images

    @property
    def counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By class: its images, the images given it, and those given it rightly."""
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
        return min((group.correct / group.images for group in self.groups), default=None)

    @property
    def majority_baseline(self) -> float:
        """The accuracy of always answering these images' commonest class."""
        return int(self.counts[0].max()) / self.images


@dataclass(frozen=True)
class Scorer:
    predictor: Predictor
    splits: Splits
    workers: int
    features: Sequence[np.ndarray] = ()  # by domain, for a predictor without an encoder
    pictures: Pictures | None = None  # where those are kept from one call to the next

    def __call__(
        self, variables: Mapping[str, Any], parts: Sequence[Part], poll: Callable[[int], None] = lambda index: None
    ) -> list[Score]:
        """A score for each part. `poll` hears of every batch, and may raise to stop."""
        examples = np.array([(part.domain, row) for part in parts for row in part.rows])
        devices, sizes = self.predictor.devices, [len(part.rows) for part in parts]
        order, share = self.predictor.arrange(sizes), -(-SAMPLE // len(self.splits.dataset.domains))
        sampled = np.concatenate([np.arange(size) < share for size in sizes])[order] & (order != PADDING)
        pictures = self.pictures or Pictures(self.splits.dataset)
        answers: list[Any] = []

        def fetch(index: int) -> None:
            logits, features = jax.device_get(answers[index])
            answers[index] = logits, features[sampled[index]]

        def load(index: int) -> Any:
            own = order[index, devices.places(order.shape[1])]
            if self.predictor.encoder:
                images = evaluation_batch(pictures, examples[own], self.predictor.encoder.preprocessing.size)
            else:
                images = np.array([[self.features[domain][row] for domain, row in share] for share in examples[own]])
            return devices.distribute((images, own != PADDING))

        with read_ahead(load, range(len(order)), self.workers) as batches:
            shown = console.progress(batches, "Evaluating", total=len(order), unit="batch", disable=devices.host > 0)
            for index, images in enumerate(shown):
                poll(index)
                answers.append(self.predictor.answer(variables, images))
                if index:  # fetched one behind, so that the device never waits for the host
                    fetch(index - 1)
        fetch(len(order) - 1)

        logits, features = map(np.concatenate, zip(*answers, strict=True))
        in_order = np.argsort(order.ravel())[-len(examples) :]  # the padding sorts first
        by_part = np.split(logits[in_order], np.cumsum(sizes)[:-1])
        samples = np.split(features[np.argsort(order[sampled])], np.cumsum(np.minimum(sizes, share))[:-1])
        classes, groups = self.splits.classes, self.splits.dataset.groups
        return [
            score(own, part.labels, len(classes), sample, [groups[part.domain][row] for row in part.rows])
            for own, sample, part in zip(by_part, samples, parts, strict=True)
        ]


def score(
    logits: np.ndarray, labels: np.ndarray, num_classes: int, sample: np.ndarray = _NONE, groups: Sequence[str] = ()
) -> Score:
    """From logits [n, K] and labels [n]. A label of K or more, a class that training never saw, is always missed."""
    confusion = np.zeros((num_classes, num_classes), int)
    np.add.at(confusion, (labels, logits.argmax(axis=1)), 1)
    known = labels < logits.shape[1]
    with np.errstate(invalid="ignore"):  # the loop looks for a loss that is not finite
        losses = np.logaddexp.reduce(logits[known], axis=1) - logits[known, labels[known]]
    images, correct = Counter(groups), Counter(itertools.compress(groups, logits.argmax(axis=1) == labels))
    by_group = tuple(Group(name, images[name], correct[name]) for name in sorted(images) if is_named(name))
    return Score(confusion, float(losses.sum(dtype=float) / max(known.sum(), 1)), logits, sample, by_group)
