"""The loop: update, log, save, evaluate, and stop when asked."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base.errors import Interrupted, UserError, indented
from con2em_jax.data.pipeline.batches import Sampler
from con2em_jax.data.pipeline.bursts import is_named
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.evaluation.scores import Score, Scorer
from con2em_jax.features.datasets import Features
from con2em_jax.inference.predictor import Predictor
from con2em_jax.runtime import console, hosts, memory
from con2em_jax.runtime.devices import Devices
from con2em_jax.runtime.signals import Stop
from con2em_jax.training.feed import Feed
from con2em_jax.training.journal import Journal
from con2em_jax.training.meter import Meter, Stopwatch, diverged
from con2em_jax.training.setup import Setup
from con2em_jax.training.step import SPREAD, TrainState

# Normalisation layers can keep a ruined network finite. This many times the loss of guessing is divergence too.
RUINOUS_LOSS = 100
HIGH_WAIT, LONG_ENOUGH = 0.25, 20  # a share of the time, and the seconds over which it means something
ROUNDING = 1e-4  # the most by which the devices' losses may differ, as a share


class Loop:
    def __init__(
        self,
        config: ConfigDict,
        splits: Splits,
        setup: Setup,
        devices: Devices,
        journal: Journal,
        features: Features | None,
    ) -> None:
        self.config, self.splits, self.devices, self.journal = config, splits, devices, journal
        self.trainer = setup.trainer
        train = config.train
        _check_validation(train, splits)
        parts = list(map(_joined, splits.train, splits.validation)) if train.on_all else splits.train
        sampler = Sampler(parts, train.batch_size, config.seed, devices, train.class_balanced, self.trainer.views)
        self.feed = Feed(config.data, splits.dataset, sampler, features)
        predictor = Predictor(None if features else setup.encoder, setup.head, devices, config.train.microbatch)
        self.scorer = Scorer(predictor, splits, self.feed.workers, features or (), self.feed.pictures)
        self._has_advised = self._has_warned_of_spread = False
        self.stop = Stop()

    def run(self, state: TrainState, progress: dict[str, Any] | None, last_recorded: int) -> None:
        """Trains to `train.steps` from a state on the devices, with the progress that its checkpoint kept."""
        train, start = self.config.train, int(state.step)
        if last_recorded == start:
            progress = None
        elif self._evaluates(start):  # the run was stopped between saving and recording
            self._evaluate(start, state, Meter(progress))
            progress = None
        if start == train.steps:
            return

        with contextlib.ExitStack() as stack:
            batches = stack.enter_context(self.feed.batches(range(start, train.steps)))
            first = next(batches)
            update = self.devices.pmap(self.trainer.step, donate=True)
            self._compile(update, state, first)
            stack.enter_context(self.stop.listening())
            stopwatch = stack.enter_context(contextlib.closing(Stopwatch()))
            meter, batches = Meter(progress), itertools.chain([first], batches)
            for step in range(start + 1, train.steps + 1):
                batch, waited = stopwatch.next_of(batches)
                state, metrics = update(state, batch)
                spread = metrics.pop(SPREAD, None)
                stopwatch.watch(metrics["loss"])
                meter.add(step, metrics, waited)
                self.journal.tick()
                if train.profile_steps and step - start in (1, 1 + train.profile_steps):  # the first step warms up
                    jax.block_until_ready(state)
                    self.journal.profile(on=step == start + 1)

                if state.valley is not None and (step % train.average_every == 0 or step == train.steps):
                    state = self._end_segment(step, state)

                signal = self.stop.poll(step)
                if signal or self._evaluates(step) or step % train.log_every == 0:
                    self.journal.log(step, meter.read())
                    self._warn_of(spread)
                if signal:
                    self.journal.save(step, state, meter.progress())
                    raise _interrupted(signal, step)
                if self._evaluates(step):
                    self._evaluate(step, state, meter)
                    meter = Meter()

    def _evaluates(self, step: int) -> bool:
        return step % self.config.train.eval_every == 0 or step == self.config.train.steps

    def _compile(self, update: Any, state: TrainState, batch: Any) -> None:
        """Compiles ahead of the first call, which keeps that out of `step_time` and tells what memory a step needs."""
        compiled = update.lower(state, batch).compile()
        if jax.default_backend() == "cpu":
            needed = compiled.memory_analysis().temp_size_in_bytes * len(self.devices.local)
            hosts.together(lambda: memory.check_fits_host(needed, self.trainer.images_at_once(self.devices.count)))
            self.feed.leave_room(needed)

    def _evaluate(self, step: int, state: TrainState, meter: Meter) -> None:
        def poll(index: int) -> None:
            if signal := self.stop.poll(index):
                raise _interrupted(signal, step)

        parts = self.splits.validation + self.splits.test + self.splits.oracle
        with self.journal.saving(step, state, meter.progress()):
            scores = self.scorer(state.variables, parts, poll)
        self._validation_loss(step, scores[: len(self.splits.validation)])
        self.journal.record(step, meter.means(), parts, scores)
        self._advise(meter)

    def _end_segment(self, step: int, state: TrainState) -> TrainState:
        """SWAD's. A stop waits for it, so a checkpoint holds every segment that has ended."""
        assert state.valley is not None
        train = self.config.train
        loss = self._validation_loss(step, self.scorer(state.last_variables, self.splits.validation))
        index = (step - 1) // train.average_every
        return state._replace(valley=state.valley.with_segment(index, state.averaged, loss, train.average_tolerance))

    def _validation_loss(self, step: int, scores: Sequence[Score]) -> float:
        """Raises if it shows that training has diverged."""
        loss = sum(score.loss for score in scores) / len(scores)
        if not loss < RUINOUS_LOSS * math.log(self.trainer.num_classes):
            raise diverged(step, f"the validation loss is {loss:.3g}")
        return loss

    def _warn_of(self, spread: jax.Array | None) -> None:
        if spread is not None and not self._has_warned_of_spread and spread > ROUNDING:
            console.warn(
                "the method's loss differs from device to device, so its result can depend on their number. It may use"
                " batch.images or after_stage's maps, which are one device's share. Use batch.whole or parts.read_maps."
            )
            self._has_warned_of_spread = True

    def _advise(self, meter: Meter) -> None:
        """Once, if the device has lost much of its time since the last evaluation to waiting for input."""
        share = meter.means().get("input_wait", 0)
        if share > HIGH_WAIT and meter.seconds > LONG_ENOUGH and not self._has_advised and (cures := self.feed.cures()):
            console.warn(f"the device waited for input {share:.0%} of the time.{indented(cures)}")
            self._has_advised = True


def _check_validation(train: ConfigDict, splits: Splits) -> None:
    if train.on_all and splits.official_metric:
        raise UserError("An official split keeps its validation images out of training. Set train.on_all to false.")
    groups = (splits.dataset.groups[part.domain][row] for part in splits.validation for row in part.rows)
    if train.select_by == "worst_group_accuracy" and not any(map(is_named, groups)):
        raise UserError(
            "train.select_by is worst_group_accuracy, but no validation image has a group. Name the groups, as with"
            " data.group_pattern. For the worst class of any domain, choose worst_cell_accuracy."
        )


def _joined(inside: Part, outside: Part) -> Part:
    rows, labels = np.concatenate([inside.rows, outside.rows]), np.concatenate([inside.labels, outside.labels])
    return dataclasses.replace(inside, rows=rows, labels=labels)


def _interrupted(signal: int, step: int) -> Interrupted:
    return Interrupted(signal, f"Stopped and saved at step {step}. The same command resumes the run.")
