"""A second, frozen encoder for a method to learn from, with the embeddings of the classes' names."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.encoders.catalog import AUTO, describe, find_encoder
from con2em_jax.encoders.class_names import name_embeddings, reads_names
from con2em_jax.encoders.description import Encoder, Preprocessing
from con2em_jax.encoders.precision import widen
from con2em_jax.methods.contract import Batch, Metrics, Params, Rule
from con2em_jax.methods.parts import Parts, Teacher
from con2em_jax.training.options.option import AnyTrainer, Option, amended, keeping, plain
from con2em_jax.training.passes import in_microbatches
from con2em_jax.training.step import Hyperparameters, Share, TrainState

TEACHER = "teacher"
_RANDOM = "none"  # as `model.teacher`, the student's architecture with random weights and names, to try a method with


@dataclasses.dataclass(frozen=True)
class Taught(Option):
    """Hands the method `Parts.teacher`. Its weights are state, so a resumed run has the teacher that it began with.

    Attributes:
      student: how the images of a batch were standardised, which is undone for the teacher.
    """

    encoder: Encoder
    student: Preprocessing

    def init(self, params: Params, stats: dict[str, Any], key: jax.Array, hparams: Hyperparameters) -> TrainState:
        """Takes the teacher's "variables" and "names" from among the `stats`, where the run has put them."""
        teacher, stats = stats[TEACHER], {name: tree for name, tree in stats.items() if name != TEACHER}
        return keeping(self._handing_over(teacher).init(params, stats, key, hparams), teacher=teacher)

    def step(self, state: TrainState, share: Share) -> tuple[TrainState, Metrics]:
        """Makes an update in which the method can ask the teacher."""
        return self._handing_over(state.options[TEACHER]).step(state, share)

    def _handing_over(self, weights: Mapping[str, Any]) -> AnyTrainer:
        features = functools.partial(self._features, weights["variables"])
        teacher = Teacher(self.encoder.shapes().num_features, features, weights.get("names"))

        def method(parts: Parts, **numbers: Any) -> Rule:
            return plain(self).method(dataclasses.replace(parts, teacher=teacher), **numbers)

        return amended(self.inner, method=method)

    def _features(self, variables: Mapping[str, Any], batch: Batch) -> jax.Array:
        size = self.encoder.preprocessing.size

        def encode(images: jax.Array) -> jax.Array:
            rgb = images * np.array(self.student.std, images.dtype) + np.array(self.student.mean, images.dtype)
            resized = jax.image.resize(rgb, (len(rgb), size, size, rgb.shape[-1]), "bilinear")
            return widen(self.encoder.features(variables, self.encoder.preprocessing.standardise(resized)))

        images = jax.lax.stop_gradient(batch.images)
        local = in_microbatches(encode, images.reshape(-1, *images.shape[2:]), plain(self).encoder.microbatch)
        return batch.whole(local.reshape(*images.shape[:2], -1))


def teacher_of(config: ConfigDict, student: Encoder) -> Encoder:
    """Makes the encoder of `model.teacher`. A transformer gets the size of its training, and others the run's."""
    if config.model.teacher == _RANDOM:
        return student
    at_size = functools.partial(find_encoder, AUTO, config.model.dtype, description=describe(config.model.teacher))
    module = at_size(224).module
    return at_size(module.patch * module.grid if hasattr(module, "grid") else config.data.image_size)


def teacher_shapes(config: ConfigDict, teacher: Encoder, num_classes: int) -> dict[str, Any]:
    """Returns the shapes of what `teacher_weights` gives."""
    width, variables = teacher.shapes()
    has_names = config.model.teacher == _RANDOM or reads_names(config.model.teacher)
    names = jax.ShapeDtypeStruct((num_classes, width), np.float32)
    return {"variables": variables} | ({"names": names} if has_names else {})


def teacher_weights(config: ConfigDict, teacher: Encoder, classes: Sequence[str]) -> dict[str, Any]:
    """Returns the teacher's "variables", and if it has a text tower the embeddings [K, F] of the classes' "names"."""
    weights = config.model.teacher
    if weights == _RANDOM:
        features, variables = teacher.module.init_with_output(jax.random.key(0), teacher.blank_image())
        names = np.random.default_rng(0).normal(size=(len(classes), features.shape[-1])).astype(np.float32)
        return {"variables": variables, "names": 10 * names / np.linalg.norm(names, axis=1, keepdims=True)}
    variables = {"variables": teacher.pretrained(teacher.locate(weights))}
    return variables | (
        {"names": name_embeddings(weights, classes, config.model.prompt)} if reads_names(weights) else {}
    )
