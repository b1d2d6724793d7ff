"""A run, from a config and a work directory to a summary. The same call starts it, resumes it, or finds it done."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import DivergedError, UserError, indented
from con2em_jax.config.defaults import CODE_SETTINGS, HOST_SETTINGS, flatten, is_length_fixed
from con2em_jax.data.checks import listing
from con2em_jax.data.checks.findings import Finding
from con2em_jax.data.settings import cache_folder
from con2em_jax.data.task import Task
from con2em_jax.encoders.catalog import description_for
from con2em_jax.encoders.names import check_text_tower
from con2em_jax.evaluation.summary import summarise
from con2em_jax.features.datasets import Features
from con2em_jax.features.extraction import Extractor
from con2em_jax.methods import revision_of
from con2em_jax.runtime import console, determinism, hardware, hosts
from con2em_jax.runtime.devices import Devices
from con2em_jax.runtime.memory import explain_exhaustion
from con2em_jax.storage import combinations, estimates, records
from con2em_jax.storage.code import code_hash, file_hash
from con2em_jax.storage.identity import Identity, config_differences, data_differences, stored_config
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.configure import earlier_defaults, validate
from con2em_jax.training.first_head import check_head, first_head
from con2em_jax.training.inputs import Inputs
from con2em_jax.training.journal import Journal, OnRecord
from con2em_jax.training.loop import Loop
from con2em_jax.training.requirements import check_method, warn_of_idleness
from con2em_jax.training.same_code import check_same_code, keep_probe
from con2em_jax.training.setup import Setup
from con2em_jax.training.step import TrainState


def train(config: ConfigDict, workdir: str | os.PathLike[str], *, on_record: OnRecord | None = None) -> dict[str, Any]:
    """Trains, or resumes, the run of `config` in `workdir`, and returns the content of its `summary.json`.

    `on_record(step, numbers)` is called on the lead host with the numbers of each line that joins `results.jsonl`.

    Raises:
      UserError: for a bad setting, bad data or weights, or a work directory that holds something else.
      DivergedError: if training blew up.
      KeyboardInterrupt: after SIGTERM or Ctrl-C, once the run is saved.
    """
    hardware.configure_process()
    determinism.configure(config)
    hardware.start_devices()
    config = hosts.together(lambda: validate(config))
    home = Workdir(files.local(workdir))
    hosts.on_lead(home.mend)
    config.update_from_flattened_dict(hosts.on_lead(lambda: earlier_defaults(config, stored_config(home.path))))
    config.model.description = hosts.on_lead(lambda: description_for(config.model, stored_config(home.path)))
    task = hosts.together(lambda: Task.find(config.data, config.trial, quiet=not hosts.is_lead()))
    return Training(config, task, home, Inputs(config), on_record=on_record).complete()


@dataclass
class Training:
    """The stages of a run, quick checks before slow work. Only the lead host sees the weights and the directory.

    Attributes:
      config: a validated one.
      is_part_of_fit: if so, the caller has introduced the devices and the data, and warned of their faults.
      temperature: the model's calibration, if the caller has fitted one.
    """

    config: ConfigDict
    task: Task
    workdir: Workdir
    inputs: Inputs
    is_part_of_fit: bool = False
    temperature: float | None = None
    on_record: OnRecord | None = None

    def __post_init__(self) -> None:
        self._stored: Identity | None = None
        self._weights_sha256: str | None = None
        self._progress: dict[str, Any] | None = None
        self._code_sha256 = ""

    def complete(self) -> dict[str, Any]:
        if self.config.model.frozen and jax.process_count() > 1:
            raise UserError("Training on frozen features takes one host. Start a single process.")
        hosts.together(lambda: check_method(self.config, self.task.num_sources))
        hosts.together(lambda: check_head(self.config))
        with contextlib.ExitStack() as claim:
            hosts.on_lead(lambda: claim.enter_context(self.workdir.claim()))
            hosts.on_lead(self._check_settings_and_weights)
            splits = hosts.together(lambda: self.task.splits)
            _check_hosts_match(self.config, splits.dataset.fingerprint)
            if summary := hosts.on_lead(self._check_data_and_code):
                return summary
            self._train(Setup(self.config, len(splits.train), splits.num_learned))
            return hosts.on_lead(self._finish)

    def _check_settings_and_weights(self) -> None:
        """Against those of the directory's run, if it has one."""
        if combinations.is_combination(self.workdir.path):
            raise UserError(
                f"{self.workdir.path} is a combination of runs, so it can't be trained. Choose another --workdir. If it"
                " is damaged, delete it and run `con2em combine` again."
            )
        self._stored = stored = self.workdir.identity()
        name, reached = self.config.model.weights, max(self.workdir.checkpoints.steps(), default=0)
        if stored:
            self.workdir.refuse(config_differences(stored.config, self.config, reached))
            if reached and name == stored.config.model.weights and not Path(name).expanduser().exists():
                self._weights_sha256 = stored.weights_sha256  # so a resumed run needs no network
                return
        self._check_weights(will_load=not reached)

    def _check_weights(self, will_load: bool) -> None:
        stored, name = self._stored, self.config.model.weights
        self._weights_sha256 = self.inputs.weights_sha256
        if stored and self._weights_sha256 != stored.weights_sha256:
            was = stored.config.model.weights
            self.workdir.refuse([f"model.weights: was {was!r}, now {name!r}, with other content"])
        if will_load:
            _ = self.inputs.pretrained  # raises if they don't fit the encoder
            if self.config.model.head == "names":
                check_text_tower(name)

    def _check_data_and_code(self) -> dict[str, Any] | None:
        """Likewise. Returns the summary of a run that is finished and whole."""
        method, backbone = self.config.method.name, self.config.model.backbone
        if not self._stored:
            self._code_sha256 = code_hash(method, revision_of(method), backbone)
            return None
        self.workdir.refuse(data_differences(self._stored.data, self.task.dataset.describe()))
        self._code_sha256 = check_same_code(self._stored, self.config, self.workdir)
        summary = self.workdir.outcome(self.config.train.steps)
        if not summary or self.workdir.find_damage():  # which resuming names and mends
            return None
        if not self.is_part_of_fit:
            advice = "" if is_length_fixed(flatten(self.config)) else " Raise train.steps to continue it."
            console.note(f"The run in {self.workdir.path} is finished.{advice}")
        return summary

    def _train(self, setup: Setup) -> None:
        config, splits, devices = self.config, self.task.splits, Devices.all()
        with explain_exhaustion(setup.trainer.images_at_once(devices.count)):
            state = devices.replicate(hosts.broadcast(lambda: self._start(setup), setup.shapes))
            progress = hosts.on_lead(lambda: self._progress)
            last_recorded = hosts.on_lead(lambda: max((record["step"] for record in self.workdir.records), default=0))
            features = self._frozen_features(setup)
            journal = Journal(self.workdir, config, splits, setup, int(state.step), self.on_record)
            with contextlib.closing(journal):
                try:
                    Loop(config, splits, setup, devices, journal, features).run(state, progress, last_recorded)
                except DivergedError as error:
                    message = str(error)
                    hosts.on_lead(lambda: self.workdir.mark_diverged(message))
                    raise

    def _start(self, setup: Setup) -> TrainState:
        """The state to go on from, on the host."""
        splits = self.task.splits
        if not self.is_part_of_fit:
            introduce(self.task, self.task.findings())
            warn_of_idleness(self.config, self.task.num_sources)
        if resumed := self.workdir.resume():
            state, self._progress = setup.restored_state(resumed.trees), resumed.progress
            console.note(f"Resuming from step {resumed.step}.")
        else:
            self._check_weights(will_load=True)  # a run that was expected to resume has not read them yet
            pretrained = self.inputs.pretrained
            head = first_head(self.config, splits, pretrained) if pretrained else None
            self.workdir.start_over()
            state = setup.fresh_state(pretrained, head)
        identity = Identity(
            config=self.config,
            classes=splits.classes[: splits.num_learned],
            temperature=self.temperature or self._kept_temperature(),
            data=splits.dataset.describe(),
            weights_sha256=self._weights_sha256,
            method_title=setup.method.title,
            method_sha256=self._code_sha256,
            own_predictor=bool(setup.head.method),
            augmentation_sha256=file_hash(self.config.data.augmentation),
            encoder_sha256=file_hash(self.config.model.backbone),
        )
        identity.write(self.workdir.path)
        if not self._stored:
            self.workdir.keep_code(self.config[key] for key in CODE_SETTINGS)
        return state

    def _kept_temperature(self) -> float | None:
        """A calibration holds only for a run of the length that it was fitted on."""
        if (stored := self._stored) is None:  # a fit may have been stopped before its final model saved anything
            estimate = estimates.read(self.workdir.path, self.config.train.steps)
            return estimates.temperature(estimate) if estimate else 1.0
        if stored.config.train.steps == self.config.train.steps:
            return stored.temperature
        if stored.temperature != 1:
            console.warn("with other train.steps, this model is no longer calibrated. `con2em fit` makes one that is.")
        return 1.0

    def _frozen_features(self, setup: Setup) -> Features | None:
        if setup.frozen is None:
            return None
        cache = cache_folder(self.config.data.cache_dir)
        extractor = Extractor(setup.encoder, setup.frozen, cache, self.config.train.microbatch)
        if not self._stored and not setup.encoder.family:
            keep_probe(self.workdir, extractor)
        return self.inputs.features(extractor, self.task.dataset)

    def _finish(self) -> dict[str, Any]:
        best, steps = records.select(self.workdir.records), self.config.train.steps
        summary = summarise(self.task.splits, steps, best["step"], best) | estimates.read(self.workdir.path, steps)
        self.workdir.finish(summary)
        return summary


def introduce(task: Task, findings: Iterable[Finding]) -> None:
    """What is said before the first step."""
    hardware.announce_devices()
    console.note(listing.headline(task.splits))
    listing.warn_of(findings)


def _check_hosts_match(config: ConfigDict, fingerprint: str) -> None:
    """Hosts that differ would hang, or train on a mixture without a word."""
    own = {key: value for key, value in flatten(config).items() if key not in HOST_SETTINGS}
    lead, *others = hosts.exchange(own | {"data": fingerprint, "devices": jax.local_device_count()})
    for host, other in enumerate(others, 1):
        differing = [f"{key}: {other.get(key)!r}, not {lead[key]!r}" for key in lead if lead[key] != other.get(key)]
        if differing:
            raise UserError(
                f"Host {host} differs from host 0:{indented(differing)}\nStart every host with the same command."
            )
