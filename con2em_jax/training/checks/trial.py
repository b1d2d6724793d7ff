"""Runs a method in the real step, on the toy problem. Compiling is the cost, so all checks share two programs."""

import contextlib
import copy
import functools
import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.inference.predictor import encoder_variables, head_on_features
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import Learned, Query
from con2em_jax.runtime import programs
from con2em_jax.runtime.devices import AXIS, Devices
from con2em_jax.training.checks import toy_encoder, toy_problem
from con2em_jax.training.checks.toy_problem import CLASSES, RATE, Batches
from con2em_jax.training.loop import pmap_step
from con2em_jax.training.options.option import AnyTrainer, amended, plain, with_passes
from con2em_jax.training.options.teacher import teacher_weights
from con2em_jax.training.setup import Setup, unchanged
from con2em_jax.training.step import TrainState

DEVICES, STEPS = 4, 60
History = list[dict[str, Any]]  # for each step, the metrics and all that was learned


class ToyScore(NamedTuple):
    """How well a method's predictor does on new toy pictures."""

    accuracy: float
    loss: float


class Stepper:
    """Takes a trainer's steps on so many devices, with batches that are not yet split among them."""

    def __init__(self, trainer: AnyTrainer, num_devices: int) -> None:
        self.devices, self._views = Devices(tuple(jax.devices()[:num_devices])), plain(trainer).views
        self._has_ids = bool(plain(trainer).num_examples)
        self.update = pmap_step(trainer, self.devices)

    def last(self, state: TrainState, batches: Batches) -> TrainState:
        """Returns the state after these batches, which stays on the devices."""
        state = self.devices.replicate(state)
        for batch in batches:
            state = jax.block_until_ready(self.update(state, self.shares(batch))[0])
        return state

    def history(self, state: TrainState, batches: Batches) -> History:
        """Returns the metrics and all that was learned after each of these batches."""
        state, history = self.devices.replicate(state), []
        for batch in batches:
            state, metrics = self.update(state, self.shares(batch))
            history.append(jax.tree.map(np.array, {"metrics": metrics, **learned(state)._asdict()}))
        return history

    def lower(self, state: TrainState, batches: Batches) -> Any:
        """Traces the step without compiling it."""
        return self.update.lower(self.devices.replicate(state), self.shares(batches[0]))

    def shares(self, batch: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        """Splits arrays [N, B, ...] into [devices, N, b, ...]. A further view is the picture moved sideways."""
        if self._views > 1:
            batch = np.stack([np.roll(batch[0], view, axis=3) for view in range(self._views)], axis=2), batch[1]
        if self._has_ids:  # each place of the batch counts as one example
            batch = *batch, np.arange(batch[1].size, dtype=np.int32).reshape(batch[1].shape)
        return self.devices.distribute(tuple(np.swapaxes(x[:, self.devices.places(x.shape[1])], 0, 1) for x in batch))


class Trial:
    """A method on the toy problem. What the checks look at is computed when one first asks for it."""

    def __init__(
        self, name: str, overrides: Mapping[str, Any], is_strict: bool = False, num_devices: int = DEVICES
    ) -> None:
        self.config = toy_problem.toy_config(name, overrides)
        self.name = self.config.method.name
        self.is_strict = is_strict  # our own methods get tolerances that leave no room for float32 or large weights
        self.in_float64 = True  # which makes the comparisons sharp
        self._num_devices = num_devices
        self._differences: dict[int, str] = {}

    def begin(self) -> None:
        """Makes the first state, and traces the step. This is where most faulty methods raise."""
        self.method = find_method(self.name)
        num_domains, batch_size = self.shape = max(3, self.method.min_domains), self.config.train.batch_size
        self.batches = toy_problem.any_classes(STEPS, self.shape)
        self.setup = Setup(self.config, num_domains, CLASSES, num_examples=num_domains * batch_size)
        trainer = with_passes(self.setup.trainer, stem_width=toy_encoder.WIDTH)
        self.trainer = self.setup.trainer = amended(trainer, augment=unchanged)

        # All programs are asked for before any is compiled, since asking may make `programs` forget the others.
        self.stepper = Stepper(self.trainer, self._num_devices)
        self._one_device = {n: Stepper(with_passes(self.trainer, microbatch=n), 1) for n in (0, self.microbatch)}
        predict = programs.Partial(_predict, self.setup.encoder.module, self.setup.head.predict, batch_size)
        self._predict = programs.shared(jax.jit, predict)

        generators_before = _global_generators()
        self.start = self._first_state()
        self.lowered = self.stepper.lower(self.start, self.batches)
        self.drew_globally = _global_generators() != generators_before

    @functools.cached_property
    def end(self) -> TrainState:
        """The state after all batches, on the devices."""
        return self.stepper.last(self.start, self.batches)

    @functools.cached_property
    def opening(self) -> History:
        """The first five steps."""
        return self.stepper.history(self.start, self.batches[:5])

    @property
    def microbatch(self) -> int:
        """A size to try, or 0 if the method takes none."""
        return 4 if self.method.microbatches and self.config.model.batch_norm != "live" else 0

    def difference_on_one_device(self, microbatch: int) -> str:
        """Says where the steps of one device differ from those of several, or returns "".

        The optimizer's moments are compared too, since Adam would hide a gradient of the wrong scale. So are a run's
        last steps, since a term may set in late.
        """
        if microbatch not in self._differences:
            one_device = self._one_device[microbatch]
            late = jax.device_get(self.end)._replace(step=np.int32(self.config.train.steps - 2))
            at_first = self.difference(self.opening, one_device.history(self.start, self.batches[:5]))
            closings = [stepper.history(late, self.batches[:2]) for stepper in (self.stepper, one_device)]
            self._differences[microbatch] = at_first or self.difference(closings[0], closings[1])
        return self._differences[microbatch]

    def difference(self, first: History, second: History, is_exact: bool = False) -> str:
        """Names the first value in which two histories differ, or returns ""."""
        for first_step, second_step in zip(first, second, strict=True):
            for (name, one), other in zip(named(first_step).items(), named(second_step).values(), strict=True):
                one, other = np.asarray(one, float), np.asarray(other, float)
                tolerance = 0 if is_exact else self._tolerance(one)
                if not (is_close := np.isclose(one, other, rtol=0, atol=tolerance, equal_nan=True)).all():
                    return f"{name} differs by {np.abs(one - other)[~is_close].max():.1g}"
        return ""

    def is_traced_alike_again(self) -> bool:
        """Tells whether tracing the step a second time gives the same program."""
        anew = amended(self.trainer, augment=lambda image, key: image)  # which no cache has seen
        return Stepper(anew, self._num_devices).lower(self.start, self.batches).as_text() == self.lowered.as_text()

    def trace_on_features(self) -> None:
        """Raises if the step can't be made for `model.frozen`."""
        config = copy.deepcopy(self.config)
        config.model.update(frozen=True, batch_norm="frozen", lora_rank=0)
        config.train.layer_decay = 1.0
        share = (self.shape[0], -(-self.shape[1] // DEVICES))
        labels_and_ids = [np.zeros(share, np.int32)] * (2 if self.method.needs_ids else 1)
        batch = np.zeros((*share, plain(self.trainer).encoder.num_features)), *labels_and_ids
        with jax.enable_x64(False):
            setup = Setup(config, self.shape[0], CLASSES)
            jax.make_jaxpr(setup.trainer.step, axis_env=[(AXIS, DEVICES)])(setup.shapes(), batch)

    @functools.cached_property
    def new_pictures(self) -> tuple[np.ndarray, np.ndarray]:
        """Images [n, H, W, C] and labels [n] that no step has seen."""
        images, labels = map(np.stack, zip(*toy_problem.any_classes(4, self.shape, seed=1), strict=True))
        return images.reshape(-1, *images.shape[3:]), labels.ravel()

    def logits(self, state: TrainState, images: np.ndarray, is_real: np.ndarray | None = None) -> np.ndarray:
        """Returns the answers [n, K] of the method's predictor."""
        is_real = np.ones(len(images), bool) if is_real is None else is_real
        logits = np.asarray(self._predict(self.trainer.variables(jax.device_get(state)), images, is_real))
        if logits.shape != (len(images), CLASSES):
            raise UserError(f"predict gave {list(logits.shape)} for {len(images)} images. Return logits [n, K].")
        return logits

    def logits_of_head(self, state: TrainState, images: np.ndarray) -> np.ndarray:
        """Returns the answers [n, K] that the method would give without a predictor, or NaN if it could give none."""
        if self.method.extra_channels:
            return np.full((len(images), CLASSES), np.nan)
        predict = programs.shared(jax.jit, programs.Partial(_predict, self.setup.encoder.module, head_on_features, 1))
        return np.asarray(predict(self.trainer.variables(jax.device_get(state)), images, np.ones(len(images), bool)))

    def score(self, state: TrainState) -> ToyScore:
        """Scores the method's predictor on new pictures."""
        images, labels = self.new_pictures
        logits = self.logits(state, images)
        with np.errstate(invalid="ignore"):
            losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
        return ToyScore(float(np.mean(logits.argmax(axis=1) == labels)), float(losses.mean()))

    def gentler_starts(self) -> Iterator[tuple[str, TrainState]]:
        """Yields first states with ever gentler hyperparameters, each after its description. They need no new program.

        Defaults suit thousands of small steps. In the toy's few large ones, a heavy penalty can drown the risk, and a
        learning rate among the method's settings can be too low.
        """
        hparams = self.start.hparams
        for cap, rate in ((np.inf, RATE / 3), (0.5, RATE / 3), (0.01, RATE / 3), (0.01, RATE / 30)):
            changed = {}
            for key, value in hparams.method.items():
                is_low_rate = {"rate", "lr"} & set(key.split("_")) and 0 < value < rate
                if key != "warmup" and (is_low_rate or value > cap):
                    with contextlib.suppress(UserError):  # the new value is out of the setting's range
                        changed[key] = self.method.settings[key].check(key, rate if is_low_rate else cap)
            description = ", ".join(f"{key}={value:g}" for key, value in ({"learning_rate": rate} | changed).items())
            gentler = hparams._replace(learning_rate=rate, method=hparams.method | changed)
            gentler = jax.tree.map(lambda new, old: old.dtype.type(new), gentler, hparams)
            yield description, self.start._replace(hparams=gentler)

    def _tolerance(self, values: np.ndarray) -> float:
        if self.is_strict:
            return 1e-9
        return (1e-6 if self.in_float64 else 1e-3) * np.abs(values[np.isfinite(values)]).max(initial=1)

    def _first_state(self) -> TrainState:
        # The head is drawn by NumPy, which spares compiling JAX's generator for each method.
        rng, width = np.random.default_rng(0), plain(self.trainer).encoder.num_features
        head = {"kernel": rng.uniform(-1, 1, (width, CLASSES)) / np.sqrt(width), "bias": np.zeros(CLASSES)}
        teacher = teacher_weights(self.config, self.setup.teacher, [""] * CLASSES) if self.setup.teacher else None
        state = self.setup.fresh_state(None, head, teacher)
        return jax.tree.map(lambda x: x.astype(float) if self.in_float64 and x.dtype.kind == "f" else x, state)


def learned(state: TrainState) -> Learned:
    """Returns the part of the state that a method knows."""
    return Learned(state.params, state.opt_state, state.method_state)


def named(tree: Any) -> dict[str, Any]:
    """Returns the leaves by their paths, such as "state.centre"."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def _predict(
    encoder: Any, predict: Any, batch_size: int, variables: dict[str, Any], images: jax.Array, real: jax.Array
) -> jax.Array:
    encode = functools.partial(encoder.apply, encoder_variables(variables))
    return predict(variables["params"], Query(images, real, encode, batch_size))


def _global_generators() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())
