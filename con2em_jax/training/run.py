"""A run, from a config and a work directory to a summary. The same call starts it, resumes it, or finds it done."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import DivergedError
from con2em_jax.base.files import PathLike
from con2em_jax.config.defaults import flatten, is_length_fixed
from con2em_jax.data.checks import listing
from con2em_jax.data.checks.findings import Finding
from con2em_jax.data.settings import cache_folder
from con2em_jax.data.task import Task
from con2em_jax.encoders.catalog import description_for
from con2em_jax.evaluation.summary import summarise
from con2em_jax.features.activations import Views
from con2em_jax.features.datasets import Stored
from con2em_jax.features.extraction import Extractor
from con2em_jax.inference.predictor import encoder_variables
from con2em_jax.runtime import console, determinism, hardware, hosts
from con2em_jax.runtime.devices import Devices
from con2em_jax.runtime.memory import explain_exhaustion
from con2em_jax.storage import records
from con2em_jax.storage.identity import stored_config
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.configure import earlier_defaults, validate
from con2em_jax.training.feed import Feed, training_parts
from con2em_jax.training.first_head import first_head
from con2em_jax.training.guard import Guard
from con2em_jax.training.inputs import Inputs
from con2em_jax.training.journal import Journal, OnRecord
from con2em_jax.training.loop import Loop
from con2em_jax.training.meter import Meter
from con2em_jax.training.options.teacher import teacher_weights
from con2em_jax.training.requirements import warn_of_idleness
from con2em_jax.training.same_code import keep_probe
from con2em_jax.training.setup import Setup
from con2em_jax.training.step import TrainState


def train(config: ConfigDict, workdir: PathLike, *, on_record: OnRecord | None = None) -> dict[str, Any]:
    """Trains, or resumes, the run of `config` in `workdir`, and returns the content of its `summary.json`.

    `on_record(step, numbers)` is called on the lead host with the numbers of each line that joins `results.jsonl`.

    Raises:
      UserError: for a bad setting, bad data or weights, or a work directory that holds something else.
      DivergedError: if training blew up.
      KeyboardInterrupt: after SIGTERM or Ctrl-C, once the run is saved.
    """
    config, home = start_jax(config), Workdir(files.local(workdir))
    hosts.on_lead(home.mend)
    config.update_from_flattened_dict(hosts.on_lead(lambda: earlier_defaults(config, stored_config(home.path))))
    config.model.description = hosts.on_lead(lambda: description_for(config.model, stored_config(home.path)))
    task = hosts.together(lambda: Task.find(config.data, config.trial, quiet=not hosts.is_lead()))
    return Training(config, task, home, Inputs(config), on_record=on_record).complete()


def start_jax(config: ConfigDict) -> ConfigDict:
    """Starts the devices as the config asks, and returns a checked copy of it."""
    hardware.use_compilation_cache()
    determinism.configure(config)
    hardware.start_devices()
    return hosts.together(lambda: validate(config))


@dataclass
class Training:
    """The stages of a run, with quick checks before slow work. Only the lead host sees the weights and the directory.

    Attributes:
      config: one that `validate` has checked.
      quiet: whether the caller has already introduced the devices and the data, and warned of their faults.
    """

    config: ConfigDict
    task: Task
    workdir: Workdir
    inputs: Inputs
    quiet: bool = False
    on_record: OnRecord | None = None

    def __post_init__(self) -> None:
        self.guard = Guard(self.config, self.task, self.workdir, self.inputs)
        self._progress: dict[str, Any] | None = None

    def complete(self) -> dict[str, Any]:
        """Does what is left of the run, and returns its summary."""
        self.guard.check_settings()
        with contextlib.ExitStack() as claim:
            hosts.on_lead(lambda: claim.enter_context(self.workdir.claim()))
            self.guard.check_same_run()
            if summary := hosts.on_lead(self._finished):
                return summary
            self._train()
            return hosts.on_lead(self._finish)

    def _train(self) -> None:
        config, splits, devices = self.config, self.task.splits, Devices.all()
        num_examples = sum(len(part.rows) for part in training_parts(config, splits))
        setup = Setup(config, len(splits.train), splits.num_learned, num_examples)
        with explain_exhaustion(setup.images_at_once(devices.count)), contextlib.ExitStack() as held:
            state = devices.replicate(hosts.broadcast(lambda: self._first_state(setup), setup.shapes))
            meter = Meter(hosts.on_lead(lambda: self._progress))
            stored = hosts.together(lambda: self._frozen_features(setup) or self._stored_views(setup, state, held))
            feed = Feed.of(config, splits, devices, setup.method.views, stored)
            with contextlib.closing(Journal(self.workdir, config, splits, int(state.step), self.on_record)) as journal:
                try:
                    Loop(config, splits, setup, feed, self.workdir, journal).run(state, meter)
                except DivergedError as error:
                    message = str(error)
                    hosts.on_lead(lambda: self.workdir.mark_diverged(message))
                    raise

    def _first_state(self, setup: Setup) -> TrainState:
        """Returns the state of the newest sound checkpoint, or else a fresh one."""
        if not self.quiet:
            introduce(self.task, self.task.findings())
            warn_of_idleness(self.config, self.task.num_sources)
        if resumed := self.workdir.resume():
            state, self._progress = setup.restored_state(resumed.trees), resumed.progress
            console.note(f"Resuming from step {resumed.step}.")
        else:
            pretrained = self.guard.pretrained()
            head = first_head(self.config, self.task.splits, pretrained) if pretrained else None
            classes = self.task.splits.classes[: self.task.splits.num_learned]
            teacher = teacher_weights(self.config, setup.teacher, classes) if setup.teacher else None
            self.workdir.start_over()
            state = setup.fresh_state(pretrained, head, teacher)
        self.guard.write_identity()
        return state

    def _frozen_features(self, setup: Setup) -> Stored | None:
        if setup.frozen is None:
            return None
        cache = cache_folder(self.config.data.cache_dir)
        extractor = Extractor(setup.encoder, setup.frozen, cache, self.config.train.microbatch)
        if not self.guard.stored and not setup.encoder.family:
            keep_probe(self.workdir, extractor)
        features = self.inputs.features(extractor, self.task.dataset)
        return Stored(features, [features])

    def _stored_views(self, setup: Setup, state: TrainState, held: contextlib.ExitStack) -> Stored | None:
        if setup.cut is None:
            return None
        variables = jax.device_get(encoder_variables(setup.trainer.variables(state)))
        return held.enter_context(Views(self.config, self.task.dataset, setup.cut, variables).opened())

    def _finished(self) -> dict[str, Any] | None:
        """Returns the summary if the run is finished and whole. Resuming names and mends any damage."""
        summary = self.guard.stored and self.workdir.outcome(self.config.train.steps)
        if not summary or self.workdir.find_damage():
            return None
        if not self.quiet:
            advice = "" if is_length_fixed(flatten(self.config)) else " Raise train.steps to continue it."
            console.note(f"The run in {self.workdir.path} is finished.{advice}")
        return summary

    def _finish(self) -> dict[str, Any]:
        best, steps = records.select(self.workdir.records), self.config.train.steps
        summary = summarise(self.task.splits, steps, best["step"], best)
        self.workdir.finish(summary)
        return summary


def introduce(task: Task, findings: Iterable[Finding]) -> None:
    """Names the devices and the data, and warns of what the data's checks found."""
    hardware.announce_devices()
    console.note(listing.headline(task.splits))
    listing.warn_of(findings)
