"""The training loop: the step under `jax.pmap`, with a checkpoint and an evaluation every `train.eval_every` steps."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base.errors import Interrupted
from con2em_jax.config import user_code
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.evaluation.scores import Score, Scorer
from con2em_jax.inference.predictor import Predictor
from con2em_jax.runtime import console, hosts, memory, programs
from con2em_jax.runtime.devices import AXIS, Devices
from con2em_jax.runtime.signals import Stop
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.feed import Feed
from con2em_jax.training.journal import Journal
from con2em_jax.training.meter import Meter, Stopwatch, diverged
from con2em_jax.training.options.option import AnyTrainer, find
from con2em_jax.training.options.swad import Swad
from con2em_jax.training.requirements import IDLE_PREDICTOR
from con2em_jax.training.setup import Setup
from con2em_jax.training.step import TrainState

# Normalisation layers can keep a ruined network finite. This many times the loss of guessing is divergence too.
RUINOUS_LOSS = 100


def pmap_step(trainer: AnyTrainer, devices: Devices) -> Any:
    """Returns `jax.pmap` of the trainer's step. Runs with equal trainers share its compiled program."""
    return programs.shared(
        jax.pmap,
        trainer.step,
        axis_name=AXIS,
        in_axes=(None, 0),  # every device has the whole state, and its own share of the batch
        out_axes=None,  # all devices end with the same state and metrics
        donate_argnums=(0,),  # the new state takes the memory of the old
        devices=devices.for_pmap,
    )


class Loop:
    """Trains to `train.steps`. Every host runs it, and the lead host alone writes."""

    def __init__(
        self, config: ConfigDict, splits: Splits, setup: Setup, feed: Feed, workdir: Workdir, journal: Journal
    ) -> None:
        self.train, self.splits, self.setup = config.train, splits, setup
        self.feed, self.workdir, self.journal = feed, workdir, journal
        encoder = setup.cut if feed.stored else setup.encoder
        predictor = Predictor(encoder, setup.head, feed.devices, config.train.microbatch)
        self.scorer = Scorer(predictor, splits, feed.workers, feed.stored.scored if feed.stored else (), feed.pictures)
        self.stop = Stop()

    def run(self, state: TrainState, meter: Meter) -> None:
        """Goes on from a state on the devices, and from the `meter` that its checkpoint kept."""
        start, swad = int(state.step), find(self.setup.trainer, Swad)
        if self.journal.has_recorded(start):
            meter = Meter()
        elif self._is_evaluated(start):  # the run was stopped between saving and recording
            self._save_and_evaluate(start, state, meter)
            meter = Meter()
        if start == self.train.steps:
            return

        with self.feed.batches(range(start, self.train.steps)) as batches, contextlib.closing(Stopwatch()) as stopwatch:
            update, first_batch = pmap_step(self.setup.trainer, self.feed.devices), next(batches)
            self._compile(update, state, first_batch)
            batches = itertools.chain([first_batch], batches)

            with self.stop.listening():
                for step in range(start + 1, self.train.steps + 1):
                    batch, waited = stopwatch.next_of(batches)
                    state, metrics = update(state, batch)
                    stopwatch.watch(metrics["loss"])
                    meter.add(step, metrics, waited)
                    self.journal.tick()
                    self.journal.profile(step - start, state)

                    if swad and swad.is_segment_end(step):  # a stop waits for this, so no segment is lost
                        scores = self.scorer(swad.inner.variables(state), self.splits.validation)
                        state = swad.end_segment(state, step, self._validation_loss(step, scores))

                    signal = self.stop.poll(step)
                    if signal or self._is_evaluated(step) or step % self.train.log_every == 0:
                        self.journal.log(step, meter.read(), meter.spread)
                    if signal:
                        hosts.together(functools.partial(self._save, step, state, meter))
                        hosts.on_lead(self.workdir.prune)
                        raise _interrupted(signal, step)
                    if self._is_evaluated(step):
                        self._save_and_evaluate(step, state, meter)
                        meter = Meter()

    def _is_evaluated(self, step: int) -> bool:
        return step > 0 and (step % self.train.eval_every == 0 or step == self.train.steps)

    def _compile(self, update: Any, state: TrainState, batch: Any) -> None:
        """Compiles ahead of the first call, which keeps that out of `step_time` and tells what memory a step needs."""
        compiled, devices = update.lower(state, batch).compile(), self.feed.devices
        if jax.default_backend() == "cpu":
            needed = compiled.memory_analysis().temp_size_in_bytes * len(devices.local)
            hosts.together(lambda: memory.check_fits_host(needed, self.setup.images_at_once(devices.count)))
            self.feed.leave_room(needed)

    def _save(self, step: int, state: TrainState, meter: Meter) -> None:
        """Writes the Orbax checkpoint of this step. See `storage.checkpoints` for what it holds."""
        if hosts.is_lead() and step not in self.workdir.checkpoints.steps():
            self.workdir.save(step, jax.device_get(self.setup.to_items(state)), meter.progress())

    def _save_and_evaluate(self, step: int, state: TrainState, meter: Meter) -> None:
        """Scores the model while its checkpoint is written, and records the scores once both are done."""

        def raise_if_stopped(batch_index: int) -> None:
            if signal := self.stop.poll(batch_index):
                raise _interrupted(signal, step)

        parts = self.splits.validation + self.splits.test + self.splits.oracle
        with ThreadPoolExecutor(1) as background:
            saved = background.submit(self._save, step, state, meter)
            try:
                scores = self.scorer(self.setup.trainer.variables(state), parts, raise_if_stopped)
            except Interrupted:  # all hosts stop together. After any other error, the rest are still scoring
                hosts.together(saved.result)
                raise
            hosts.together(saved.result)
        self._validation_loss(step, scores[: len(self.splits.validation)])
        if step <= self.train.eval_every and self._is_predictor_idle(state, scores[0]):
            console.warn(IDLE_PREDICTOR)
        self.journal.record(step, meter.means(), parts, scores)
        self.feed.advise(meter.means().get("input_wait", 0), meter.seconds)

    def _is_predictor_idle(self, state: TrainState, score: Score) -> bool:
        """Tells whether a user's own predictor gave the logits that the plain head gives on the same features."""
        if not user_code.is_file(self.setup.head.method):
            return False
        head = jax.device_get(self.setup.trainer.variables(state)["params"]["head"])
        of_head = score.sample @ head["kernel"] + head["bias"]
        return np.allclose(of_head, score.logits[: len(of_head)], atol=1e-5)

    def _validation_loss(self, step: int, scores: Sequence[Score]) -> float:
        """Returns the mean over the source domains, and raises if that shows that training has diverged."""
        loss = sum(score.loss for score in scores) / len(scores)
        if not loss < RUINOUS_LOSS * math.log(self.splits.num_learned):
            raise diverged(step, f"the validation loss is {loss:.3g}")
        return loss


def _interrupted(signal: int, step: int) -> Interrupted:
    return Interrupted(signal, f"Stopped and saved at step {step}. The same command resumes the run.")
