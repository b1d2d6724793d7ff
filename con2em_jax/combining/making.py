"""Makes one combination in one of the `WAYS`, scores it, and stores it as a model with its members beside it.

DiWA: Ramé et al., *Diverse Weight Averaging for Out-of-Distribution Generalization*, arXiv 2205.09739.
Ensembles: Arpit et al., *Ensemble of Averages*, arXiv 2110.10832.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.combining.members import MemberRun
from con2em_jax.evaluation import summary
from con2em_jax.evaluation.evaluate import training_task
from con2em_jax.evaluation.scores import score_parts
from con2em_jax.inference.predictor import MEMBERS
from con2em_jax.inference.restore import open_model
from con2em_jax.inference.stored import save_model
from con2em_jax.runtime.threads import count_workers
from con2em_jax.storage import combinations, details, identity, layout, models
from con2em_jax.storage.combinations import Combination
from con2em_jax.training.journal import details_of

MODEL_CODE_SETTINGS = ("method.name", "model.backbone")  # which may name a user's file that the runs need
MACHINE_SETTINGS = ("data.root", "data.cache_dir", "train.microbatch")  # which may differ from the runs'

Variables = dict[str, Any]
Judge = Callable[[Variables], float]  # the score on the sources' out parts, pooled
Combined = tuple[Variables, Sequence[MemberRun]]  # and the runs that were used


def make_combination(members: Sequence[MemberRun], way: str, given: Mapping[str, Any], folder: Path) -> str:
    """Combines runs of one kind into `folder`. Returns a line on how it turned out, which tells nothing of the targets.

    `given` has any of the `MACHINE_SETTINGS`, and those of the `MODEL_CODE_SETTINGS` that the runs need.
    """
    model, origin = open_model(
        members[0].path,
        method=given.get("method.name"),
        backbone=given.get("model.backbone"),
        settings={key: given[key] for key in MACHINE_SETTINGS if key in given},
    )
    config, metric, workers = origin.config, origin.config.train.select_by, count_workers(origin.config.data.workers)
    splits = training_task(origin).splits

    def validation_score(variables: Variables) -> float:
        """Pools accuracy over the images, as DiWA does. Another `train.select_by` is taken as a run takes it."""
        scores = score_parts(model.with_variables(variables), splits, splits.validation, workers)
        if metric == "accuracy":
            return sum(int(score.confusion.trace()) for score in scores) / sum(score.images for score in scores)
        return summary.figures(splits, splits.validation, scores)[f"val_{metric}"]

    variables, used = WAYS[way].combine(members, validation_score)
    step = max(member.identity.config.train.steps for member in members)
    combined = dataclasses.replace(model.with_variables(variables), step=step)
    parts = splits.validation + splits.test + splits.oracle
    scores = score_parts(combined, splits, parts, workers)
    figures = summary.figures(splits, parts, scores)

    account = Combination(
        way=way,
        label=f"{config.label} {WAYS[way].label}".strip(),
        step=step,
        runs=[member.checkpoint._asdict() | {"used": member in used} for member in members],
        scores=figures,
        first_run=identity.FORMAT.read(members[0].path / layout.CONFIG) or {},
    )
    beside: dict[str, str | bytes] = {
        combinations.NAME: combinations.FORMAT.text(account._asdict()),
        layout.SUMMARY: json.dumps(summary.summarise(splits, step, step, figures), indent=2) + "\n",
    }
    for detail in details_of(splits, parts, scores):
        beside[details.NAMES[type(detail)]] = details.as_npz(detail._asdict())
    source = models.mark_of(origin.source, way)  # an export of it must not pass for one of its first run
    combinations.set_aside_version_1(folder)
    save_model(combined, origin._replace(command="combine", source=source, record=figures), folder, beside)

    best = max(member.validation for member in members)
    validation = f"validation {summary.TITLES[metric]} {figures[f'val_{metric}']:.1%} (the best run has {best:.1%})"
    return f"{len(used)} of {len(members)} runs, {validation}"


def uniform(members: Sequence[MemberRun], judge: Judge) -> Combined:
    """Averages the weights of M runs: θ = (1/M) Σ θₘ."""
    del judge
    first = members[0].variables()
    total = _widened(first)
    for member in members[1:]:
        total = jax.tree.map(np.add, total, _read_like(first, member))
    return _mean(total, len(members), first), members


def restricted(members: Sequence[MemberRun], judge: Judge) -> Combined:
    """Goes from the best run to the worst. Each joins the mean if that then validates at least as well as before."""
    first, *others = sorted(members, key=lambda member: -round(member.validation, 12))
    mean, used = first.variables(), [first]
    total, best = _widened(mean), judge(mean)
    for member in others:
        enlarged = jax.tree.map(np.add, total, _read_like(mean, member))
        tried = _mean(enlarged, len(used) + 1, mean)
        if (score := judge(tried)) >= best:
            total, mean, best, used = enlarged, tried, score, [*used, member]
    return mean, used


def ensemble(members: Sequence[MemberRun], judge: Judge) -> Combined:
    """Stacks the weights of M runs, for a model whose logits are (1/M) Σ hₘ(fₘ(x))."""
    identity = members[0].identity
    has_one_encoder = identity.config.model.frozen and len({member.first_encoder for member in members}) == 1
    if has_one_encoder and not identity.has_predictor:
        return uniform(members, judge)  # on one encoder, the mean of affine heads gives just those
    first = members[0].variables()
    others = [_read_like(first, member) for member in members[1:]]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), first, *others)
    return {MEMBERS: stacked}, members


class Way(NamedTuple):
    """Describes a way to combine runs, and what it asks of them."""

    label: str  # of its rows in a report
    combine: Callable[[Sequence[MemberRun], Judge], Combined]
    needs_one_start: bool = False
    needs_validation: bool = False


WAYS = {
    "diwa": Way("DiWA", uniform, needs_one_start=True),
    "restricted": Way("DiWA restricted", restricted, needs_one_start=True, needs_validation=True),
    "ensemble": Way("ensemble", ensemble),
}


def _read_like(first: Variables, member: MemberRun) -> Variables:
    variables = member.variables()
    if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, first):
        raise UserError(f"{member.path} has weights of other shapes than its group's other runs. Move it elsewhere.")
    return variables


def _widened(variables: Variables) -> Variables:
    """In float64 the mean of equal weights is exact, so what no run trained stays as it was."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), variables)


def _mean(total: Variables, count: int, like: Variables) -> Variables:
    return jax.tree.map(lambda summed, leaf: np.asarray(summed / count, leaf.dtype), total, like)
