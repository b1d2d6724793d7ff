"""Makes one combination, scores it, and stores it as a finished run with a single record."""

import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from con2em_jax.base import files
from con2em_jax.combining.members import Member
from con2em_jax.combining.ways import WAYS, Variables
from con2em_jax.config.defaults import flatten, unflatten
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.data.task import Task
from con2em_jax.evaluation import summary
from con2em_jax.evaluation.evaluate import score_parts
from con2em_jax.evaluation.scores import Score
from con2em_jax.inference.from_run import load_run, visit
from con2em_jax.inference.model import Model
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers
from con2em_jax.storage import combinations
from con2em_jax.storage.checkpoints import PREDICTOR
from con2em_jax.storage.damage import set_aside
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.journal import details_of

OWN_CODE = ("method.name", "model.backbone")
HERE = ("data.root", "data.cache_dir", "train.microbatch")  # what may differ on this machine


class Maker:
    """For members of one kind. The first lends the combination its config, whatever settings the others had.

    `given` has any of the settings in `HERE`, and those of `OWN_CODE` that the members need.
    """

    def __init__(self, members: Sequence[Member], given: Mapping[str, Any]) -> None:
        self._members, self._first, self._given = members, members[0], given
        self._identity = visit(self._first.path)
        self._identity.config.update_from_flattened_dict({key: given[key] for key in HERE if key in given})

    def make(self, way: str, path: Path) -> str:
        """Returns a line on how it turned out, which tells nothing of the targets."""
        splits, steps = self._splits, max(member.identity.config.train.steps for member in self._members)
        variables, used = WAYS[way].combine(self._members, self._pooled_validation)
        parts = splits.validation + splits.test + splits.oracle
        scores = self._scores(variables, parts)

        config, metric = self._identity.config, self._identity.config.train.select_by
        label = f"{config.label} {WAYS[way].label}".strip()
        settings = flatten(config) | {"label": label, "draw": 0, "train.steps": steps, "train.eval_every": steps}
        args = {"algorithm": f"{self._identity.method_title} {label}", "hparams_seed": 0}
        record = {
            "step": steps,
            combinations.COUNT: len(self._members),
            "select_by": metric,
            **summary.figures(splits, parts, scores),
            "hparams": {},
            "args": self._first.record["args"] | args,
        }
        with files.writing_to(path.parent), files.scratch_folder(path.with_name(f".{path.name}")) as scratch:
            home = Workdir(scratch)
            dataclasses.replace(self._identity, config=unflatten(settings)).write(scratch)
            combinations.write(scratch, way, *([member.source for member in own] for own in (self._members, used)))
            home.save(steps, {PREDICTOR: variables}, {})
            home.add_record(record, *details_of(splits, parts, scores))
            home.finish(summary.summarise(splits, steps, steps, record))
            home.cut_down("model")
            _put(scratch, path)

        best = max(member.validation for member in self._members)
        validation = f"validation {summary.TITLES[metric]} {record[f'val_{metric}']:.1%} (the best run has {best:.1%})"
        return f"{len(used)} of {len(self._members)} runs, {validation}"

    def _pooled_validation(self, variables: Variables) -> float:
        """Accuracy, in which each image weighs the same. Another `train.select_by` is taken as a run takes it."""
        parts, metric = self._splits.validation, self._identity.config.train.select_by
        scores = self._scores(variables, parts)
        if metric == "accuracy":
            return sum(int(score.confusion.trace()) for score in scores) / sum(score.images for score in scores)
        return summary.figures(self._splits, parts, scores)[f"val_{metric}"]

    def _scores(self, variables: Variables, parts: Sequence[Part]) -> list[Score]:
        workers = count_workers(self._identity.config.data.workers)
        return score_parts(self._model.with_variables(variables), self._splits, parts, workers)

    @functools.cached_property
    def _model(self) -> Model:
        return load_run(self._first.path, self._identity, self._first.source.step, *map(self._given.get, OWN_CODE))

    @functools.cached_property
    def _splits(self) -> Splits:
        stored = self._identity.config.data, self._identity.config.trial, self._identity.data
        return (Task.cached(*stored) or Task.find_again(*stored)).splits


def _put(made: Path, path: Path) -> None:
    """An earlier combination makes way. It is deleted unless someone has added to it, as an export does."""
    earlier = set_aside(path) if path.exists() else None
    made.rename(path)
    if earlier and all((path / own.name).exists() for own in earlier.iterdir()):
        shutil.rmtree(earlier)
    elif earlier:
        console.note(f"The earlier {path.name} holds other files too, and is set aside as {earlier}.")
