"""A run as tables see it: its accuracies as arrays, and what decides which runs are rivals and which compare."""

import functools
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.config import user_code
from con2em_jax.config.defaults import CODE_SETTINGS, FREE_SETTINGS
from con2em_jax.config.user_photos import USER_DATA
from con2em_jax.data.sources.catalog import official_metric
from con2em_jax.reports.changes import Changes, method_keys
from con2em_jax.reports.folders import read_folder
from con2em_jax.storage import combinations, details, studies
from con2em_jax.storage.code import OF_TEXT
from con2em_jax.storage.identity import stored_settings
from con2em_jax.storage.metrics import CALIBRATION, FIGURES, WORST
from con2em_jax.storage.records import Record
from con2em_jax.storage.studies import RecordedRun

# Runs that differ only in these are one candidate, on several targets or in several trials.
_NOT_SEARCHED = FREE_SETTINGS | {"seed", "trial", "label", "data.test_domains"}
# Runs that differ in one of these don't compare. A report calls each by these words.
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


class Repeat(NamedTuple):
    """Names the repetition of an experiment that a run belongs to."""

    trial: int
    seed: int


class Location(NamedTuple):
    """Says where a run is kept: in a folder of its own, or under a name in a study's folder."""

    folder: Path
    name_in_study: str | None = None

    def detail(self, kind: type[details.T]) -> details.T | None:
        """Reads the run's confusion counts or its sample of features, if it has them."""
        if self.name_in_study is None:
            return details.read(self.folder, kind)
        return studies.read_detail(self.folder, self.name_in_study, kind)


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """Holds one run, or one combination of runs, with S evaluations on D domains. What was not recorded is NaN."""

    location: Location
    name: str  # its path beneath the report's folder
    state: str  # "done", "diverged" or "unfinished"
    benchmark: str  # the data set's title
    dataset: str  # its name in the report, which may set a study apart
    domains: tuple[str, ...]
    targets: tuple[int, ...]
    repeat: Repeat
    draw: int

    given_name: str  # the method's title, and the run's label
    label: str = ""
    row: str  # the given name, to which `name_rows` adds what sets the run apart
    changes: Changes
    switches: tuple[str, ...]  # the settings that may change its method, if that has defaults that we don't know
    settings: dict[str, Any]  # those that a search could vary
    stored: dict[str, Any]  # our whole config by dotted key, or DomainBed's "args" and "hparams"
    conditions: dict[str, Any]  # what must agree for two runs to compare
    method: str = ""  # its name or its file's name. Only runs with our config have it, and the next two
    code: str = ""  # a short hash of the method's code, and of a user's encoder
    code_kind: str = ""  # what was hashed. Hashes of different kinds don't compare
    unpublished: str | None  # how the data differs from the benchmark that it is named for
    adapter: str  # the title of what adapted it at test time, if anything did
    predicts_in_batches: bool  # whether its answer for a picture depends on others of the same domain

    steps: np.ndarray  # [S]
    in_accuracy: np.ndarray  # [S, D] on the in parts, or the official metric if the benchmark has one
    out_accuracy: np.ndarray  # [S, D] on the out parts
    figures: dict[str, np.ndarray]  # [S] over the targets: the least of a worst case, and the mean of a calibration
    validation: np.ndarray  # [S]
    loss: np.ndarray  # [S]
    step_time: np.ndarray  # [S]
    diagnostics: dict[str, float]  # what its method logged in the last record

    @functools.cached_property
    def candidate(self) -> str:
        """Returns a text that is equal for runs with the same settings."""
        return sys.intern(json.dumps(self.settings, sort_keys=True))

    @property
    def method_title(self) -> str:
        """Returns the given name without the label."""
        return self.given_name.removesuffix(self.label).strip()

    @property
    def num_combined(self) -> int:
        """Returns how many runs `con2em combine` was offered to make it, or 0 if it was trained."""
        return int(self.diagnostics.get(combinations.COUNT, 0))


def read_run(path: Path, name: str) -> Run | None:
    """Reads the run in a folder. Returns None if it has no record yet."""
    recorded = read_folder(path)
    return make_run(recorded, name, Location(path)) if recorded else None


def make_run(recorded: RecordedRun, name: str, location: Location) -> Run:
    """Turns a run's records into arrays, and its settings into what tables go by."""
    lines, targets, domains = recorded.records, recorded.targets, range(len(recorded.domains))

    def columns(*keys: str) -> np.ndarray:
        return np.array([[line.get(key, np.nan) for line in lines] for key in keys], float).T

    def over_targets(figure: str) -> np.ndarray:
        by_target = columns(*(FIGURES[figure].key(target, "in") for target in targets))
        return by_target.min(axis=1) if figure in WORST else by_target.mean(axis=1)

    reported = FIGURES[official_metric(recorded.dataset) or "accuracy"]
    in_accuracy = columns(*(reported.key(domain, "in") for domain in domains))
    out_accuracy = columns(*(f"env{domain}_out_acc" for domain in domains))
    if np.isnan(in_accuracy[:, targets]).any() or len(targets) == len(domains):
        raise ValueError("its test_envs don't fit its accuracies")
    loss, step_time, validation = columns("loss", "step_time", f"val_{recorded.select_by}").T
    if recorded.select_by is None:
        validation = np.delete(out_accuracy, targets, axis=1).mean(axis=1)
    run = Run(
        **(_from_config(recorded) if recorded.config else _from_arguments(recorded)),
        location=location,
        name=name,
        state=recorded.state,
        benchmark=recorded.dataset,
        dataset=recorded.dataset,
        domains=tuple(recorded.domains),
        targets=tuple(targets),
        draw=recorded.draw,
        given_name=recorded.row,
        row=recorded.row,
        unpublished=recorded.unpublished,
        adapter=lines[-1].get("adapter", "") if lines else "",
        predicts_in_batches=recorded.row.partition(" ")[0] in ("ARM", "MTL") or any("in_batches" in x for x in lines),
        steps=np.array([line["step"] for line in lines], int),
        in_accuracy=in_accuracy,
        out_accuracy=out_accuracy,
        figures={figure: over_targets(figure) for figure in (*WORST, *CALIBRATION)} if targets else {},
        validation=validation,
        loss=loss,
        step_time=step_time,
        diagnostics=_diagnostics(lines[-1]) if lines else {},
    )
    adapted = run.changes._replace(method=(*run.changes.method, run.adapter))
    return replace(run, changes=adapted) if run.adapter else run


def _from_config(recorded: RecordedRun) -> dict[str, Any]:
    stored, code = stored_settings({"config": recorded.config}), str(recorded.code_sha256)
    settings = {key: value for key, value in stored.items() if key not in _NOT_SEARCHED}
    settings |= {key: Path(stored[key]).name for key in CODE_SETTINGS}  # a user's file may have moved
    settings["weights"] = (recorded.weights_sha256 or "none")[:8]
    return {
        "repeat": Repeat(stored["trial"], stored["seed"]),
        "label": stored["label"],
        "changes": Changes.of(stored),
        "switches": tuple(method_keys(settings)) if user_code.is_file(stored["method.name"]) else (),
        "settings": settings,
        "stored": stored,
        "conditions": _conditions(recorded, settings, stored["trial"]),
        "method": settings["method.name"],
        "code": code.removeprefix(OF_TEXT)[:8],
        "code_kind": "code's text" if code.startswith(OF_TEXT) else "code",
    }


def _conditions(recorded: RecordedRun, settings: dict[str, Any], trial: int) -> dict[str, Any]:
    data = f"data of trial {trial}" if recorded.dataset == "ColoredMNIST" else "data"  # each trial colours it anew
    conditions = {"steps": settings["train.steps"], "weights": settings["weights"], data: str(recorded.fingerprint)[:8]}
    conditions |= {words: settings[key] for key, words in _CONDITIONS.items()}
    if settings["data.name"] in USER_DATA:  # the rules by which they are read decide their splits and pixels
        conditions["data.reading"] = settings["data.reading"]
    if recorded.encoder_sha256:
        conditions["encoder's code"] = recorded.encoder_sha256[:8]
    if recorded.augmentation_sha256:
        conditions[f"code of {settings['data.augmentation']}"] = recorded.augmentation_sha256[:8]
    return conditions


def _from_arguments(recorded: RecordedRun) -> dict[str, Any]:
    args, hparams, conditions = recorded.args or {}, recorded.hparams or {}, {"steps": recorded.records[-1]["step"]}
    if recorded.select_by is None:  # DomainBed's records name their network, and ours don't
        network = [key for key in ("resnet18", "resnet50_augmix", "vit", "dinov2") if hparams.get(key)]
        conditions["backbone"] = "+".join(network) or "DomainBed's"
    return {
        "repeat": Repeat(args["trial_seed"], args["trial_seed"]),  # its seed differs from job to job
        "changes": Changes(),
        "switches": tuple(key for key, value in hparams.items() if isinstance(value, bool | str)),
        "settings": {"hparams_seed": args["hparams_seed"], **hparams},
        "stored": {"args": args, "hparams": hparams},
        "conditions": conditions,
    }


def _diagnostics(line: Record) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in line.items()
        if not key.startswith(("env", "val_")) and key not in ("step", "epoch") and type(value) in (int, float)
    }
