"""Scores a restored model afresh: on its run's own task, or on the labelled images of a new site."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike, absolute, local
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.config.own_photos import OWN_DATA
from con2em_jax.data.checks.findings import check_new_sites, left_out
from con2em_jax.data.checks.listing import introduce, warn_of
from con2em_jax.data.images.reading import stored_side
from con2em_jax.data.pipeline.dataset import Place
from con2em_jax.data.pipeline.familiar import check_some_are_fresh, repeats_of_training
from con2em_jax.data.pipeline.groups import group_by_pattern
from con2em_jax.data.pipeline.prepare import Cache
from con2em_jax.data.pipeline.splits import Part, Splits, in_groups_of_training, unsplit, without_seen
from con2em_jax.data.sources.locate import find_sites
from con2em_jax.data.sources.options import Options, parse_columns, parse_layout
from con2em_jax.data.task import Task
from con2em_jax.evaluation import summary
from con2em_jax.evaluation.scores import Score, Scorer
from con2em_jax.features.datasets import Features, dataset_features
from con2em_jax.inference.from_run import load_run, visit
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.solved import Origin, load_solved
from con2em_jax.runtime import console
from con2em_jax.runtime.memory import explain_exhaustion
from con2em_jax.runtime.threads import count_workers
from con2em_jax.storage import estimates, models, records
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.layout import SUMMARY


def evaluate(
    workdir: PathLike,
    step: int | None = None,
    *,
    data: PathLike | None = None,
    root: PathLike | None = None,
    cache_dir: PathLike | None = None,
    microbatch: int | None = None,
    method: PathLike | None = None,
    backbone: PathLike | None = None,
    layout: str = "",
    columns: str = "",
    given_split: bool = False,
) -> dict[str, Any]:
    """Scores a run afresh. Returns the keys of `summary.json`, with the `step` scored and figures `by_domain`.

    Args:
      workdir: the run.
      step: by default, the selected one.
      data: new images to score instead of the run's: a site's class folders, a folder of sites, or a label file.
        The validation figures are then those that the run recorded.
      root: where the run's data is now, if it has moved.
      cache_dir: where to keep the prepared data, if not where the run did.
      microbatch: the most images that a device encodes at once, if not the run's `train.microbatch`.
      method: as for `restore`.
      backbone: as for `restore`.
      layout: the folder levels of `data`, as the setting `data.layout` names them.
      columns: the columns of its label file, as `data.columns` names them.
      given_split: score only the images that `data` itself sets aside for testing.
    """
    given_split = SETTINGS["data.given_split"].check("data.given_split", given_split)
    options = Options(layout=parse_layout(layout), columns=parse_columns(columns), given_split=given_split)
    if options.are_given and data is None:
        raise UserError("--layout, --columns and data.given_split describe new images here. Name those with --data.")
    path = local(workdir)
    identity = Origin.read(path) if models.is_model(path) else visit(path)
    config = identity.config
    if microbatch is not None:
        config.train.microbatch = SETTINGS["train.microbatch"].check("train.microbatch", microbatch)
    if cache_dir is not None:
        config.data.cache_dir = cache_dir and str(absolute(cache_dir))
    if isinstance(identity, Identity):
        model, written = load_run(path, identity, step, method, backbone), records.read(path)
        splits = _own_task(identity, root).splits if data is None else _new_sites(model, identity, data, options)
        steps, recorded = config.train.steps, next((record for record in written if record["step"] == model.step), {})
        known = estimates.read(path, steps)
    elif data is None:
        return _own_scores(path, identity)
    else:
        model, written = load_solved(path, step, backbone, config), []
        splits, steps, recorded, known = _new_sites(model, identity, data, options), 0, {}, {}

    parts = splits.validation + splits.test
    scores = score_parts(model, splits, parts, count_workers(config.data.workers))
    selected = records.select(written)["step"] if written else model.step
    result = summary.summarise(splits, steps, selected, recorded | summary.figures(splits, parts, scores))
    roles = ["validation"] * len(splits.validation) + ["test"] * len(splits.test)
    by_domain = {
        splits.dataset.domains[part.domain]: summary.describe(score, role, splits.classes)
        for part, score, role in zip(parts, scores, roles, strict=True)
    }
    return result | known | {"step": model.step, "by_domain": by_domain}


def score_parts(
    model: Model, splits: Splits, parts: Sequence[Part], workers: int, features: Features | None = None
) -> list[Score]:
    """Their logits are not calibrated. A caller that has a frozen encoder's `features` at hand may give them."""
    network = model.network
    assert isinstance(network, Network)
    if features is None and network.extractor:
        features = dataset_features(network.extractor, splits.dataset, workers)
    predictor = network.predictor(network.microbatch)
    with explain_exhaustion(predictor.batch_size // predictor.devices.count):
        return Scorer(predictor, splits, workers, features or ())(network.on_devices, parts)


def _own_task(identity: Identity, moved_to: PathLike | None) -> Task:
    data, trial = identity.config.data, identity.config.trial
    if moved_to:
        data.root = str(absolute(moved_to))
    elif task := Task.cached(data, trial, identity.data):
        return task
    return Task.find_again(data, trial, identity.data)


def _own_scores(folder: Path, origin: Origin) -> dict[str, Any]:
    """A solved model has seen all its pictures, so the scores that count are those that its fit made."""
    if origin.adapted:
        raise UserError("An adapted model has no labelled images of its own. Name some with --data.")
    console.note("This model learned from all of its images, so these are its fit's scores. --data scores others.")
    try:
        return json.loads((folder / SUMMARY).read_bytes()) | {"step": 0}
    except (OSError, ValueError, TypeError) as error:
        raise models.damaged(folder / SUMMARY, error) from error


def _new_sites(model: Model, identity: Identity | Origin, path: PathLike, options: Options) -> Splits:
    data = identity.config.data
    if not options.are_given:
        options = Options(reading=data.reading)
    collection = find_sites(absolute(path), model.classes, options)
    introduce(collection)
    # A benchmark's model shrinks no photo, but a lossless copy of a whole one would be ten times its file.
    side = model.reading.shrink_side or stored_side(model.network.image_size)
    reading = dataclasses.replace(model.reading.for_new_pictures(), shrink_side=side)
    sites = unsplit(dataclasses.replace(Cache.of(data), reading=reading).prepare(collection), model.classes)
    repeats, acquainted = _met_in_training(sites, identity)
    # A site may be wholly in known groups because it numbers its groups alike, and must still lose its repeats.
    sites = without_seen(without_seen(sites, repeats), acquainted)
    warn_of(check_new_sites(sites, repeats | acquainted) + left_out(collection.account))
    return sites


def _met_in_training(sites: Splits, identity: Identity | Origin) -> tuple[set[Place], set[Place]]:
    """The pictures that repeat a shot which the model has learned from, and those in a group that it has."""
    new = sites.dataset
    labelled = set(identity.adapted["labelled"] if isinstance(identity, Origin) and identity.adapted else ())
    taught = {(domain, row) for domain, row in new.places if new.digests[domain][row] in labelled}
    if (run := _training_splits(identity)) is None:
        console.note("The run's data is not at hand, so the new images are not checked for copies of it.")
        return taught, set()
    with contextlib.suppress(UserError):  # the new files may be named otherwise
        new = group_by_pattern(new, identity.config.data.group_pattern)
    repeats = repeats_of_training(new, run)
    check_some_are_fresh(sites, run, repeats)
    return taught | repeats, in_groups_of_training(new, run)


def _training_splits(identity: Identity | Origin) -> Splits | None:
    """From the cache. A user's own files are read again if it has lost them."""
    stored = identity.config.data, identity.config.trial, identity.data
    task = Task.cached(*stored) if identity.data else None
    if task is None and identity.data and identity.config.data.name in OWN_DATA:
        with contextlib.suppress(UserError):  # they have moved or changed
            task = Task.find_again(*stored)
    return task.splits if task else None
