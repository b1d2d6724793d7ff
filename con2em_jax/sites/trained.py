"""The learner that trains: a run with each site held out, in `folds/SITE/`, and then one on all, in `final/`.

Each is an ordinary work directory, with one more file: `answers.npz` has what its model made of the pictures that it
did not train on. A fold needs nothing else, so it drops its weights.

Up to release 0.2, the folder of the fit was itself the final run, and `answers.npz` had only logits.
"""

import contextlib
import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.text import printable, slug
from con2em_jax.data.pipeline.splits import Part, Splits, places_of
from con2em_jax.data.task import Task
from con2em_jax.evaluation.scores import score_parts
from con2em_jax.inference.model import Cells, Model
from con2em_jax.inference.restore import open_model
from con2em_jax.methods import find_method
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers
from con2em_jax.sites import heads
from con2em_jax.sites.adaptation import kernel_of, regressed_kernel
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.held_out import FinalModel, Unseen
from con2em_jax.storage import layout, models
from con2em_jax.storage.damage import set_aside
from con2em_jax.storage.details import as_npz
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.guard import Guard
from con2em_jax.training.inputs import Inputs
from con2em_jax.training.requirements import check_method, warn_of_idleness
from con2em_jax.training.run import Training

_FINAL = "final"
# The files of a run that lies at the top of the folder. Those by which it is recognised move last.
_OF_EARLIER_RUN = (
    *("events.*", "profile", "*.unused-*", "spare-copies.zip", layout.RECORDS, layout.SUMMARY, layout.CONFUSION),
    *(layout.FEATURES, layout.CODE, layout.DONE, layout.DIVERGED, layout.DROPPED, layout.CHECKPOINTS, layout.CONFIG),
)


class TrainedLearner:
    """A `Learner` that keeps its runs in the fit's `folder`, so that it goes on where it was stopped."""

    def __init__(self, config: ConfigDict, task: Task, folder: Path) -> None:
        self._config, self.task, self._folder, self._inputs = config, task, folder, Inputs(config)
        # All that can be refused is refused now, so that no fold fails after an hour.
        fewest_sources = max(1, task.num_sources - 1)
        for sources in {task.num_sources, fewest_sources}:
            check_method(config, sources)
        self._check_stored_runs()
        self.examples = Examples.of(task.splits)
        warn_of_idleness(config, fewest_sources)

    def folds(self) -> list[np.ndarray]:
        """Returns a fold for each site. Raises if the other sites can't be split without one of them."""
        sites = self.examples.sites
        for site in console.progress(np.unique(sites[self.examples.is_scored]), "Checking the folds", unit="site"):
            try:
                _ = self.task.holding_out(int(site)).splits
            except UserError as error:
                raise UserError(f"Cannot hold out {self.task.domains[site]!r}. {error}") from None
        return [sites == site for site in np.unique(sites)]

    def hold_out(self, fold: np.ndarray) -> Unseen:
        """Trains without the fold's site, unless that is done, and answers for it."""
        site, domains = int(self.examples.sites[fold][0]), self.task.domains
        console.note(f"\nHolding out {printable(domains[site])}, site {site + 1} of {len(domains)}.")
        config, task = copy.deepcopy(self._config), self.task.holding_out(site)
        config.data.test_domains = domains[site]
        workdir = Workdir(self._folder / layout.FOLDS / slug(domains[site]))
        workdir.mend()
        self._set_aside_if_lost(workdir)
        step = Training(config, task, workdir, self._inputs, quiet=True).complete()["selected_step"]

        answers = _read_answers(workdir.path)
        if answers.get("step") != step:
            if (workdir.path / layout.DROPPED).exists():
                answers = self._upgraded(answers["logits"], task.splits, fold)
            else:
                answers = self._answer(self._open(workdir.path), task.splits, fold)
            _write_answers(workdir.path, step, answers)
        workdir.cut_down("records")
        return self._unseen(answers, fold)

    def learn(self) -> FinalModel:
        """Trains on all sites, unless that is done, and answers for the run's validation pictures."""
        path, summary, model = self._final_run
        splits = self.task.splits
        validating = self.examples.mask_of(places_of(splits.validation))
        answers = _read_answers(path)
        if answers.get("step") != model.step:  # the run may have been continued since
            answers = self._answer(model, splits, validating)
            _write_answers(path, model.step, answers)
        return FinalModel(model, self._config, self._unseen(answers, validating), summary)

    @functools.cached_property
    def _final_run(self) -> tuple[Path, dict[str, Any], Model]:
        console.note("\nThe final model, on all sites.")
        workdir = Workdir(_final_path(self._folder))
        summary = Training(self._config, self.task, workdir, self._inputs, quiet=True).complete()
        return workdir.path, summary, self._open(workdir.path)

    def _check_stored_runs(self) -> None:
        """Raises unless the folder can take this training, and its runs had these settings, weights, data and code."""
        folder, final = self._folder, self._folder / _FINAL
        workdir, stored = _stored_run(folder) or (Workdir(final), None)
        if not stored and models.is_model(folder) and not models.read_index(folder)["step"]:
            raise UserError(f"{folder} holds a model that was solved, not trained. Choose another --workdir.")
        if workdir.path == folder and not all(any(map(path.match, _OF_EARLIER_RUN)) for path in final.glob("[!.]*")):
            raise UserError(f"The run in {folder} must move to {final}, which holds other files. Rename that folder.")
        config = copy.deepcopy(self._config)
        if stored and workdir.path.parent == folder / layout.FOLDS:
            config.data.test_domains = stored.config.data.test_domains
        Guard(config, self.task, workdir, self._inputs).check_same_run()

    def _set_aside_if_lost(self, workdir: Workdir) -> None:
        """A fold without its config.json, or with neither answers nor weights, can only be trained again."""
        path, has_weights = workdir.path, not (workdir.path / layout.DROPPED).exists()
        if has_weights and not workdir.checkpoints.steps():
            return
        if not workdir.has_identity():
            cause = f"{path / layout.CONFIG} is missing or damaged."
        elif has_weights:
            return
        elif not (answers := _read_answers(path)):
            cause = f"{path / layout.ANSWERS} is missing or damaged."
        elif "features" not in answers and not self._config.model.frozen:
            cause = f"{path} is from an earlier release, and lacks the features that tell a foreign picture."
        else:
            return
        console.warn(f"{cause} The fold is set aside as {set_aside(path).name}, and redone.")

    def _open(self, run: Path) -> Model:
        config = self._config
        settings = {key: config[key] for key in ("data.cache_dir", "train.microbatch")}
        model, _ = open_model(run, method=config.method.name, backbone=config.model.backbone, settings=settings)
        return model.uncalibrated()  # which the final run of an earlier release is not

    def _answer(self, model: Model, run: Splits, asked: np.ndarray) -> dict[str, np.ndarray]:
        """Returns what the model of a `run` makes of the pictures of a mask, and the cells of those it trained on."""
        examples, splits, rows = self.examples, self.task.splits, np.array(self.examples.places)[:, 1]
        by_site = [examples.sites == site for site in range(len(splits.dataset.domains))]
        parts = [Part(site, "in", rows[here], examples.labels[here]) for site, here in enumerate(by_site)]
        extractor, workers = model.network.extractor, count_workers(self._config.data.workers)
        frozen_features = self._inputs.features(extractor, self.task.dataset) if extractor else None
        scores = score_parts(model, splits, parts, workers, frozen_features, all_features=True)
        features = np.concatenate([score.sample for score in scores])
        learned_logits = np.concatenate([score.logits for score in scores])[asked]

        learned, width = [splits.classes.index(name) for name in model.classes], features.shape[1]
        logits = np.full((asked.sum(), examples.num_classes), -np.inf, np.float32)
        kernel = np.zeros((width, examples.num_classes), np.float32)
        logits[:, learned], kernel[:, learned] = learned_logits, kernel_of(model, learned_logits, features[asked])
        data, trained_on = heads.LabelledFeatures.of(examples, features, width), examples.mask_of(places_of(run.train))
        cells = heads.cells_of(heads.moments_of(data, trained_on), width)
        return {"logits": logits, "kernel": kernel, "features": features[asked], **cells._asdict()}

    def _upgraded(self, site_logits: np.ndarray, run: Splits, fold: np.ndarray) -> dict[str, np.ndarray]:
        """Completes the logits that a fold of an earlier release kept. Its frozen encoder is the final model's too."""
        _, _, final_model = self._final_run
        answers, logits = self._answer(final_model, run, fold), site_logits[np.array(self.examples.places)[fold, 1]]
        kernel = regressed_kernel(np.where(np.isfinite(logits), logits, 0), answers["features"])
        return answers | {"logits": logits, "kernel": kernel}

    def _unseen(self, answers: dict[str, np.ndarray], asked: np.ndarray) -> Unseen:
        config, cells = self._config, Cells(*(answers[field] for field in Cells._fields))
        layers = "Last layers" if config.model.frozen_stages else "Encoder"
        trained = "A head trained" if config.model.frozen else f"{layers} and head trained"
        head = f"{trained} by {find_method(config.method.name).title}"
        choice = {"encoder": config.model.weights, "head": head, "weight_of_names": 0.0, "shaken_views": False}
        logits, features, kernel = answers["logits"], answers["features"], answers["kernel"]
        distances = np.asarray(cells.distance(features))
        return Unseen(np.flatnonzero(asked), logits, features, distances, kernel, cells, choice)


def _stored_run(folder: Path) -> tuple[Workdir, Identity] | None:
    """Returns a run that has begun in a fit's folder, whose settings and data all the others share."""
    for workdir in map(Workdir, [folder, folder / _FINAL, *sorted(folder.glob(f"{layout.FOLDS}/*/"))]):
        if workdir.has_identity() and (identity := workdir.identity()):  # damage is named when that run's turn comes
            return workdir, identity
    return None


def stored_config(folder: Path) -> ConfigDict | None:
    """Returns the config of the `_stored_run`. It mends the final run's first, since there may be no fold."""
    for path in (folder, folder / _FINAL):
        Workdir(path).mend()
    found = _stored_run(folder)
    return found[1].config if found else None


def files_before_a_model(folder: Path) -> list[str]:
    """Returns patterns for what a fit's folder may hold while it has no model."""
    is_ours = _stored_run(folder) or Workdir(folder).has_identity()
    return ["*"] if is_ours else [layout.FOLDS, _FINAL, layout.TUNING]


def _final_path(folder: Path) -> Path:
    """Returns the work directory of the run on all sites. A run at the top of the folder is moved there first.

    Until the fit has written its model, that run opens in its new place, with the calibration that it had.
    """
    final = folder / _FINAL
    with files.writing_to(folder):
        has_run = (folder / layout.CONFIG).exists() or (folder / layout.CHECKPOINTS).exists()
        if has_run and not models.is_model(folder):
            console.note(f"Moving the final run from {folder} to {final}.")
            final.mkdir(exist_ok=True)
            for pattern in _OF_EARLIER_RUN:
                for path in list(folder.glob(pattern)):
                    if (final / path.name).exists():
                        console.note(f"Set {final / path.name} aside as {set_aside(final / path.name).name}.")
                    path.rename(final / path.name)
        (folder / layout.ESTIMATE).unlink(missing_ok=True)  # it is made again, as part of the summary
    return final


def _read_answers(run: Path) -> dict[str, np.ndarray]:
    """Returns no arrays if `answers.npz` is missing or damaged."""
    with contextlib.suppress(Exception), np.load(run / layout.ANSWERS) as stored:  # which fails in many ways
        return dict(stored)
    return {}


def _write_answers(run: Path, step: int, arrays: Mapping[str, Any]) -> None:
    files.write_atomically(run / layout.ANSWERS, as_npz({"step": step, **arrays}))
