"""Runs an adapter over a seeded stream of each part's pictures, on one device. Each part starts afresh."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.config import user_code
from con2em_jax.config.defaults import defaults, find_setting
from con2em_jax.data.pipeline.batches import Pictures, evaluation_batch, read_ahead
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.encoders.affine import affine
from con2em_jax.encoders.description import Encoder
from con2em_jax.encoders.live_norm import STATISTICS, with_moments
from con2em_jax.encoders.precision import widen
from con2em_jax.evaluation.adapters import find_adapter
from con2em_jax.evaluation.adapters.contract import STREAM_SETTINGS, Adapter, Trained
from con2em_jax.evaluation.scores import Score, score, score_parts
from con2em_jax.inference.model import Model
from con2em_jax.inference.predictor import Variables, encoder_variables
from con2em_jax.methods.contract import Params
from con2em_jax.runtime import console, programs


def settings_of(adapter: Adapter, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all of an adapter's settings, with those `given` checked. Text is read as on a command line."""
    declared = {f"adapt.{key}": setting for key, setting in adapter.declared.items()}
    settings = defaults(adapter.declared)
    for name, value in given.items():
        setting = find_setting(key := f"adapt.{name}", declared)
        settings[name] = setting.check(key, setting.parse(key, value) if isinstance(value, str) else value)
    return settings


class Stream:
    """Scores parts of a split with a model that the adapter of this name or file adapts to each."""

    def __init__(self, name: str, model: Model, splits: Splits, workers: int) -> None:
        self.adapter, self._name = find_adapter(name), name
        self._model, self._splits, self._workers = model, splits, workers
        if model.network.affine_head() is None or model.network.is_ensemble:
            raise UserError("An adapter needs one encoder and the usual head. This model has its own way to predict.")
        self._variables = jax.device_put(model.network.variables)
        self._features: dict[tuple[int, str], np.ndarray] = {}  # by a part's domain and name

    def scores(self, parts: Sequence[Part], settings: Mapping[str, Any]) -> list[Score]:
        """Returns the score of each part, given all `settings_of` the adapter."""
        if not self.adapter.needs_images and (new := [p for p in parts if (p.domain, p.name) not in self._features]):
            plain = score_parts(self._model, self._splits, new, self._workers, all_features=True)
            self._features |= {(part.domain, part.name): found.sample for part, found in zip(new, plain, strict=True)}
        scores = []
        for part in parts:
            groups = [self._splits.dataset.groups[part.domain][row] for row in part.rows]
            scores.append(score(self._logits(part, settings), part.labels, len(self._splits.classes), groups=groups))
        return scores

    def _logits(self, part: Part, settings: Mapping[str, Any]) -> np.ndarray:
        """The last batch is filled up with the stream's first pictures, so that an adapter never meets padding."""
        count, size = len(part.rows), min(settings["batch_size"], len(part.rows))
        order = np.random.default_rng(settings["seed"]).permutation(count)
        batches = np.resize(order, (-(-count // size), size))

        own = {key: value for key, value in settings.items() if key not in STREAM_SETTINGS}
        numbers = {key: value for key, value in own.items() if isinstance(value, float)}
        build = programs.Partial(self.adapter.build, **{key: own[key] for key in own.keys() - numbers})
        encoder = self._model.network.encoder
        start = programs.shared(jax.jit, programs.Partial(_start, build, encoder))
        step = programs.shared(jax.jit, programs.Partial(_step, build, encoder, self.adapter.needs_images))

        answers, key = [], jax.random.key(settings["seed"])
        blaming = user_code.blaming(Path(self._name)) if user_code.is_file(self._name) else contextlib.nullcontext()
        with blaming, self._inputs(part, batches) as inputs:
            state = start(self._variables, numbers)
            for index, batch in enumerate(console.progress(inputs, "Adapting", total=len(batches), unit="batch")):
                state, logits = step(self._variables, numbers, state, batch, jax.random.fold_in(key, index))
                answers.append(np.asarray(logits, np.float32))
        if answers[0].shape != (size, len(self._model.classes)):
            raise UserError(f"The adapter gave {list(answers[0].shape)} for {size} pictures. Return logits [n, K].")
        return np.concatenate(answers)[:count][np.argsort(order)]

    def _inputs(self, part: Part, batches: np.ndarray) -> contextlib.AbstractContextManager[Iterator[np.ndarray]]:
        pictures = Pictures(self._splits.dataset)

        def load(index: int) -> np.ndarray:
            if not self.adapter.needs_images:
                return self._features[part.domain, part.name][batches[index]]
            places = np.array([(part.domain, row) for row in part.rows[batches[index]]])
            return evaluation_batch(pictures, places, self._model.network.image_size)

        return read_ahead(load, range(len(batches)), self._workers)


def _start(build: Any, encoder: Encoder, variables: Variables, numbers: Mapping[str, Any]) -> Any:
    state, _ = build(_trained(encoder, variables), **numbers)
    return state


def _step(
    build: Any, encoder: Encoder, are_images: bool, variables: Variables, numbers: Any, state: Any, batch: Any, key: Any
) -> Any:
    _, step = build(_trained(encoder, variables), **numbers)
    return step(state, encoder.preprocessing(batch) if are_images else batch, key)


def _trained(encoder: Encoder, variables: Variables) -> Trained:
    params = {"encoder": variables["params"].get("encoder", {}), "head": variables["params"]["head"]}
    return Trained(params, functools.partial(_encode, encoder, variables), lambda params, z: affine(params["head"], z))


def _encode(encoder: Encoder, stored: Variables, params: Params, images: jax.Array, live_norm: bool = False) -> Any:
    variables = encoder_variables({**stored, "params": params})
    if not live_norm:
        return widen(encoder.module.apply(variables, images))

    def moments(layer: tuple[str, ...], maps: jax.Array) -> tuple[jax.Array, jax.Array]:
        pixels = widen(maps).reshape(-1, maps.shape[-1])
        return pixels.mean(axis=0), pixels.var(axis=0)

    with with_moments(moments):
        features, _ = encoder.module.apply(variables, images, mutable=STATISTICS)
    return widen(features)
