"""Holds out one site, trains on the others, and keeps the answers for all of its images."""

import contextlib
import copy
import dataclasses
import io
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.text import slug
from con2em_jax.data.pipeline.splits import Part
from con2em_jax.data.task import Task
from con2em_jax.evaluation.evaluate import score_parts
from con2em_jax.inference.from_run import load_run
from con2em_jax.inference.network import Network
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers
from con2em_jax.sites.answers import Answers
from con2em_jax.storage import layout
from con2em_jax.storage.damage import set_aside
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.inputs import Inputs
from con2em_jax.training.run import Training


class Fold:
    """`config` and `task` are those of the final model, for which every site is a source, and `home` is its folder."""

    def __init__(self, config: ConfigDict, task: Task, site: int, home: Path) -> None:
        self._task, self._site = task, site
        self._config = copy.deepcopy(config)
        self._config.data.test_domains = task.domains[site]
        self._path = home / layout.FOLDS / slug(task.domains[site])
        self._workdir = Workdir(self._path)

    def mend(self) -> bool:
        """Does what takes no training. Returns whether the fold is then finished and whole."""
        self._workdir.mend()
        is_sound = self._workdir.has_identity() and not self._workdir.find_damage()
        return is_sound and self._stored_logits() is not None

    def answers(self, inputs: Inputs) -> Answers:
        self._workdir.mend()
        self._set_aside_if_lost()
        task = self._task.holding_out(self._site)
        # This also refuses a finished fold of another config or other data.
        Training(self._config, task, self._workdir, inputs, is_part_of_fit=True).complete()

        labels, logits = np.array(self._task.dataset.labels[self._site]), self._stored_logits()
        if logits is None:
            logits = self._score(labels, inputs)
            np.savez_compressed(content := io.BytesIO(), logits=logits)
            files.write_atomically(self._path / layout.ANSWERS, content.getvalue())
        self._workdir.cut_down("records")
        return Answers(logits, labels)

    def _score(self, labels: np.ndarray, inputs: Inputs) -> np.ndarray:
        config, splits = self._config, self._task.splits
        identity = dataclasses.replace(Identity.read(self._path), config=config)  # with this machine's free settings
        model = load_run(self._path, identity, None, config.method.name, config.model.backbone)
        assert isinstance(model.network, Network)
        extractor = model.network.extractor
        features = inputs.features(extractor, self._task.dataset) if extractor else None
        whole_site = Part(self._site, "in", np.arange(len(labels)), labels)
        (score,) = score_parts(model, splits, [whole_site], count_workers(config.data.workers), features)
        logits = np.full((len(labels), len(splits.classes)), -np.inf, np.float32)
        logits[:, [splits.classes.index(name) for name in model.classes]] = score.logits
        return logits

    def _stored_logits(self) -> np.ndarray | None:
        with contextlib.suppress(Exception), np.load(self._path / layout.ANSWERS) as stored:  # which fails in many ways
            return stored["logits"]
        return None

    def _set_aside_if_lost(self) -> None:
        """A fold without its config.json, or with neither answers nor weights, can only be trained again."""
        has_dropped_weights = (self._path / layout.DROPPED).exists()
        if not (has_dropped_weights or self._workdir.checkpoints.steps()):
            return
        if not self._workdir.has_identity():
            lost = layout.CONFIG
        elif has_dropped_weights and self._stored_logits() is None:
            lost = layout.ANSWERS
        else:
            return
        moved = set_aside(self._path)
        console.warn(f"{self._path / lost} is missing or damaged. The fold is set aside as {moved.name}, and redone.")
