"""A run, from a config and a work directory to a summary. The same call starts it, resumes it, or finds it done."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from con2em_jax import config as configs
from con2em_jax import console, user_code
from con2em_jax.data import checks, report
from con2em_jax.data.catalog import BENCHMARKS, find_targets
from con2em_jax.data.locate import find_collection
from con2em_jax.data.prepare import Cache
from con2em_jax.data.splits import Splits, split
from con2em_jax.errors import DivergedError, UserError
from con2em_jax.evaluation.features import frozen_features
from con2em_jax.evaluation.summary import summarise
from con2em_jax.models.weights import load_weights, locate_weights
from con2em_jax.parallel import hardware, hosts
from con2em_jax.parallel.devices import Devices
from con2em_jax.parallel.memory import explain_exhaustion
from con2em_jax.settings import HOST_SETTINGS
from con2em_jax.storage import estimates, records
from con2em_jax.storage.identity import Identity, code_hash, config_differences, data_differences
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.journal import Journal
from con2em_jax.training.loop import Loop
from con2em_jax.training.requirements import check_method, warn_of_idleness
from con2em_jax.training.setup import Setup, encoder_shapes
from con2em_jax.training.step import TrainState


def train(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains, or resumes, the run of `config` in `workdir`, and returns the content of its `summary.json`.

    Raises:
      UserError: for a bad setting, bad data or weights, or a work directory that holds something else.
      DivergedError: if training blew up.
      KeyboardInterrupt: after SIGTERM or Ctrl-C, once the run is saved.
    """
    return train_in(config, Workdir(Path(workdir).expanduser()))


def train_in(config: ConfigDict, workdir: Workdir, is_checked: bool = False) -> dict[str, Any]:
    """`is_checked` says that the caller has warned of the data's faults already."""
    hardware.configure_process()
    config = hosts.together(lambda: configs.validate(config))
    with contextlib.ExitStack() as stack:
        return _Run(config, workdir, stack, is_checked).complete()


class _Run:
    """The stages of a run, quick checks before slow work. Only the lead host sees the weights and the directory."""

    def __init__(self, config: ConfigDict, workdir: Workdir, stack: contextlib.ExitStack, is_checked: bool) -> None:
        self.config, self.workdir, self.stack, self.is_checked = config, workdir, stack, is_checked
        self.stored: Identity | None = None
        self.pretrained: dict[str, Any] | None = None
        self.weights_sha256: str | None = None
        self.progress: dict[str, Any] | None = None

    def complete(self) -> dict[str, Any]:
        config, data = self.config, self.config.data
        if config.model.frozen and jax.process_count() > 1:
            raise UserError("Training on frozen features takes one host. Start a single process.")
        collection = hosts.together(lambda: find_collection(data.name, data.root, config.trial))
        targets = hosts.together(lambda: find_targets(data.test_domains, collection.domains))
        hosts.together(lambda: check_method(config, len(collection.domains) - len(targets)))
        hosts.on_lead(self._open)
        splits = hosts.together(
            lambda: split(Cache.of(data).prepare(collection), targets, config.trial, data.group_pattern)
        )
        _check_hosts_match(config, splits)
        if summary := hosts.on_lead(lambda: self._outcome(splits)):
            return summary

        setup, devices = Setup(config, len(splits.train), splits.num_learned), Devices.all()
        with explain_exhaustion(setup.trainer.images_at_once(devices.count)):
            state = devices.replicate(hosts.broadcast(lambda: self._start(setup, splits), setup.shapes))
            progress, recorded = hosts.on_lead(lambda: (self.progress, [r["step"] for r in self.workdir.records]))
            features = None if setup.frozen is None else frozen_features(config, splits.dataset, setup.frozen)
            with contextlib.closing(Journal(self.workdir, config, splits, setup, int(state.step))) as journal:
                loop = Loop(config, splits, setup, devices, journal, features)
                try:
                    loop.run(state, progress, max(recorded, default=0))
                except DivergedError as error:
                    message = str(error)
                    hosts.on_lead(lambda: self.workdir.mark_diverged(message))
                    raise
        return hosts.on_lead(lambda: self._finish(splits))

    def _open(self) -> None:
        """Claims the directory, and checks the settings and the weights against it."""
        self.stack.enter_context(self.workdir.claim())
        self.stored, name = self.workdir.identity(), self.config.model.weights
        reached = max(self.workdir.checkpoints.steps(), default=0)
        if self.stored:
            self.workdir.refuse(config_differences(self.stored.config, self.config, reached))
            if reached and name == self.stored.config.model.weights and not Path(name).expanduser().exists():
                self.weights_sha256 = self.stored.weights_sha256  # so a resumed run needs no network
                return
        if name != "none":
            path = locate_weights(name)
            with path.open("rb") as file:
                self.weights_sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            if not reached:
                own_names = user_code.is_file(self.config.model.backbone)
                self.pretrained = load_weights(path, encoder_shapes(self.config)[1], own_names=own_names)
        if self.stored and self.weights_sha256 != self.stored.weights_sha256:
            self.workdir.refuse(
                [f"model.weights: was {self.stored.config.model.weights!r}, now {name!r}, with other content"]
            )

    def _outcome(self, splits: Splits) -> dict[str, Any] | None:
        """Checks the data and the method's code against the directory. Returns the summary of a finished run."""
        if not self.stored:
            return None
        self.workdir.refuse(data_differences(self.stored.data, splits.dataset.describe()))
        self.stored.warn_of_other_code(self.config)
        summary = self.workdir.outcome(self.config.train.steps)
        if summary:
            console.note(f"The run in {self.workdir.path} is finished. Raise train.steps to continue it.")
        return summary

    def _start(self, setup: Setup, splits: Splits) -> TrainState:
        """The state to go on from, on the host."""
        hardware.announce_devices()
        console.note(report.headline(splits))
        if not self.is_checked:
            report.warn_of(checks.check(splits, BENCHMARKS.get(self.config.data.name)))
        warn_of_idleness(self.config, len(splits.train))
        if found := self.workdir.resume():
            step, items, self.progress = found
            state = setup.restored_state(items)
            console.note(f"Resuming from step {step}.")
        else:
            state = setup.fresh_state(self.pretrained)
        code = self.stored.method_sha256 if self.stored else code_hash(self.config)
        classes, data = splits.classes[: splits.num_learned], splits.dataset.describe()
        own_predictor = setup.method.predict is not None
        Identity(self.config, classes, data, self.weights_sha256, code, own_predictor).write(self.workdir.path)
        return state

    def _finish(self, splits: Splits) -> dict[str, Any]:
        best = records.select(self.workdir.records)
        summary = summarise(splits, self.config.train.steps, best["step"], best)
        summary |= estimates.read(self.workdir.path, self.config.train.steps)
        self.workdir.finish(summary)
        return summary


def _check_hosts_match(config: ConfigDict, splits: Splits) -> None:
    """Hosts that differ would hang, or train on a mixture without a word."""
    own = {key: value for key, value in configs.flatten(config).items() if key not in HOST_SETTINGS}
    lead, *others = hosts.exchange(own | {"data": splits.dataset.fingerprint, "devices": jax.local_device_count()})
    for host, other in enumerate(others, 1):
        if differing := [key for key in lead if lead[key] != other.get(key)]:
            listed = "".join(f"\n  {key}: {other.get(key)!r}, not {lead[key]!r}" for key in differing)
            raise UserError(f"Host {host} differs from host 0:{listed}\nStart every host with the same command.")
