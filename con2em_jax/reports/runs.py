"""A run as tables see it: its accuracies as arrays, and what decides which runs are rivals and which compare."""

import functools
import json
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from con2em_jax.config import user_code
from con2em_jax.config.defaults import CODE_SETTINGS, FREE_SETTINGS
from con2em_jax.config.own_photos import OWN_DATA
from con2em_jax.data.sources.catalog import official_metric
from con2em_jax.reports.changes import Changes, method_keys
from con2em_jax.reports.entries import read_entry
from con2em_jax.storage import combinations, details, studies
from con2em_jax.storage.code import OF_TEXT
from con2em_jax.storage.identity import stored_settings
from con2em_jax.storage.metrics import FIGURES, WORST
from con2em_jax.storage.records import Record
from con2em_jax.storage.studies import Entry

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# Runs that differ only in these are one candidate, on several targets or in several trials.
_NOT_SEARCHED = FREE_SETTINGS | {"seed", "trial", "label", "data.test_domains"}
_CONDITIONS = {
    "data.image_size": "image size",
    "data.group_pattern": "groups",
    "data.given_split": "whether the given split is kept",
    "data.holdout": "held-out share",
    "data.inputs": "encoder's inputs",
    "data.pixel_range": "pixel range",
    "data.shrink_benchmark": "whether large photos are shrunk",
    "model.backbone": "backbone",
    "model.frozen": "whether the encoder is frozen",
    "train.on_all": "whether validation images are trained on",
    "train.select_by": "selection metric",
}


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class Repeat(NamedTuple):
    """Which repetition of an experiment a run belongs to."""

    trial: int
    seed: int


class Location(NamedTuple):
    """A run's own folder, or a study's folder and the run's name in it."""

    folder: Path
    entry: str | None = None

    def detail(self, kind: type[details.T]) -> details.T | None:
        if self.entry is None:
            return details.read(self.folder, kind)
        return studies.read_detail(self.folder, self.entry, kind)


@dataclass(frozen=True, eq=False)
class Run:
    """One run. Its arrays have a row for each evaluation, and accuracies [S, domains] are NaN where not recorded."""

    location: Location
    name: str  # its path beneath the report's folder
    state: str  # "done", "diverged" or "unfinished"
    benchmark: str  # the data set's title
    dataset: str  # its name in the report, which may set a study apart
    domains: tuple[str, ...]
    given_name: str  # the method's title, and the run's label
    label: str
    row: str  # the given name, to which `name_rows` adds what sets the run apart
    changes: Changes
    switches: tuple[str, ...]  # the settings that may change its method, if that has defaults that we don't know
    targets: tuple[int, ...]
    repeat: Repeat
    draw: int
    settings: dict[str, Any]  # those that a search could vary
    stored: dict[str, Any]  # our whole config by dotted key, or DomainBed's "args" and "hparams"
    conditions: dict[str, Any]  # what must agree for two runs to compare
    code: str | None  # the hash of the method's code, and of a user's encoder
    sources: dict[str, str]  # its method's name or file, and a short hash of its code, which must agree within a row
    unpublished: str | None  # as in `Entry`
    steps: np.ndarray
    inside: np.ndarray  # of the official metric, if the benchmark has one
    outside: np.ndarray
    worst: dict[str, np.ndarray]  # by figure, the least over the targets
    validation: np.ndarray
    loss: np.ndarray
    step_time: np.ndarray
    diagnostics: dict[str, float]  # what its method logged in the last record

    @functools.cached_property
    def candidate(self) -> str:
        """Equal for runs with the same settings."""
        return sys.intern(json.dumps(self.settings, sort_keys=True))

    @property
    def title(self) -> str:
        """That of its method."""
        return self.given_name.removesuffix(self.label).strip()

    @property
    def is_ours(self) -> bool:
        return self.code is not None

    @property
    def combined(self) -> int:
        """How many runs `con2em combine` made it of. 0 if it was trained."""
        return int(self.diagnostics.get(combinations.COUNT, 0))


def read_run(path: Path, name: str) -> Run | None:
    """None for a run that has no record yet."""
    entry = read_entry(path)
    return make_run(entry, name, Location(path)) if entry else None


def make_run(entry: Entry, name: str, location: Location) -> Run:
    lines, targets, domains = entry.records, entry.targets, range(len(entry.domains))
    reported = FIGURES[official_metric(entry.dataset) or "accuracy"]
    inside = _columns(lines, [reported.key(index, "in") for index in domains])
    outside = _columns(lines, [f"env{index}_out_acc" for index in domains])
    if np.isnan(inside[:, targets]).any() or len(targets) == len(domains):
        raise ValueError("its test_envs don't fit its accuracies")
    loss, step_time, validation = _columns(lines, ["loss", "step_time", f"val_{entry.select_by}"]).T
    if entry.select_by is None:
        validation = np.delete(outside, targets, axis=1).mean(axis=1)
    return Run(
        **(_from_config(entry) if entry.config else _from_arguments(entry)),
        location=location,
        name=name,
        state=entry.state,
        benchmark=entry.dataset,
        dataset=entry.dataset,
        domains=tuple(entry.domains),
        given_name=entry.row,
        row=entry.row,
        targets=tuple(targets),
        draw=entry.draw,
        code=entry.code_sha256,
        unpublished=entry.unpublished,
        steps=np.array([line["step"] for line in lines], int),
        inside=inside,
        outside=outside,
        worst={name: _least(lines, name, targets) for name in WORST} if targets else {},
        validation=validation,
        loss=loss,
        step_time=step_time,
        diagnostics=_diagnostics(lines[-1]) if lines else {},
    )


def _from_config(entry: Entry) -> dict[str, Any]:
    stored, weights = stored_settings({"config": entry.config}), (entry.weights_sha256 or "none")[:8]
    settings = {key: value for key, value in stored.items() if key not in _NOT_SEARCHED}
    settings |= {key: Path(stored[key]).name for key in CODE_SETTINGS}  # a user's file may have moved
    settings["weights"] = weights
    is_users_method = user_code.is_file(stored["method.name"])
    return {
        "repeat": Repeat(stored["trial"], stored["seed"]),
        "label": stored["label"],
        "changes": Changes.of(stored),
        "switches": tuple(method_keys(settings)) if is_users_method else (),
        "settings": settings,
        "stored": stored,
        "conditions": _conditions(entry, settings, stored["trial"]),
        "sources": _sources(entry, settings["method.name"]),
    }


def _conditions(entry: Entry, settings: dict[str, Any], trial: int) -> dict[str, Any]:
    data = f"data of trial {trial}" if entry.dataset == "ColoredMNIST" else "data"  # each trial colours it anew
    conditions = {"steps": settings["train.steps"], "weights": settings["weights"], data: str(entry.fingerprint)[:8]}
    conditions |= {title: settings[key] for key, title in _CONDITIONS.items()}
    if settings["data.name"] in OWN_DATA:  # the rules of reading decide their splits and pixels
        conditions["data.reading"] = settings["data.reading"]
    if entry.encoder_sha256:
        conditions["encoder's code"] = entry.encoder_sha256[:8]
    if entry.augmentation_sha256:
        conditions[f"code of {settings['data.augmentation']}"] = entry.augmentation_sha256[:8]
    return conditions


def _sources(entry: Entry, method: str) -> dict[str, str]:
    code = str(entry.code_sha256)
    kind = "code's text" if code.startswith(OF_TEXT) else "code"  # a hash compares only with its own kind
    return {"method": method, kind: code.removeprefix(OF_TEXT)[:8]}


def _from_arguments(entry: Entry) -> dict[str, Any]:
    args, hparams, conditions = entry.args or {}, entry.hparams or {}, {"steps": entry.records[-1]["step"]}
    if entry.select_by is None:  # our records don't name their network
        network = [key for key in ("resnet18", "resnet50_augmix", "vit", "dinov2") if hparams.get(key)]
        conditions["backbone"] = "+".join(network) or "DomainBed's"
    return {
        "repeat": Repeat(args["trial_seed"], args["trial_seed"]),  # its seed differs from job to job
        "label": "",
        "changes": Changes(),
        "switches": tuple(key for key, value in hparams.items() if isinstance(value, bool | str)),
        "settings": {"hparams_seed": args["hparams_seed"], **hparams},
        "stored": {"args": args, "hparams": hparams},
        "conditions": conditions,
        "sources": {},
    }


def _columns(lines: list[Record], keys: list[str]) -> np.ndarray:
    """[lines, keys], with NaN for what a line lacks."""
    return np.array([[line.get(key, np.nan) for line in lines] for key in keys], float).T


def _least(lines: list[Record], figure: str, targets: list[int]) -> np.ndarray:
    return _columns(lines, [FIGURES[figure].key(index, "in") for index in targets]).min(axis=1)


def _diagnostics(line: Record) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in line.items()
        if not key.startswith(("env", "val_")) and key not in ("step", "epoch") and type(value) in (int, float)
    }
