"""Scores a model afresh: on the task that it was trained for, or on the labelled images of a new site."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike, absolute, local
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.config.user_photos import USER_DATA
from con2em_jax.data.checks.findings import check_new_sites, left_out
from con2em_jax.data.checks.listing import introduce, warn_of
from con2em_jax.data.images.reading import stored_side
from con2em_jax.data.pipeline.dataset import Place
from con2em_jax.data.pipeline.familiar import check_some_are_fresh, repeats_of_training
from con2em_jax.data.pipeline.groups import group_by_pattern
from con2em_jax.data.pipeline.prepare import Cache
from con2em_jax.data.pipeline.splits import Splits, in_groups_of_training, unsplit, without_seen
from con2em_jax.data.sources.locate import find_sites
from con2em_jax.data.sources.options import Options, parse_columns, parse_layout
from con2em_jax.data.sources.plain_table import as_path
from con2em_jax.data.task import Task
from con2em_jax.evaluation import summary
from con2em_jax.evaluation.adapters import find_adapter
from con2em_jax.evaluation.adapters.stream import Stream, settings_of
from con2em_jax.evaluation.scores import score_parts
from con2em_jax.inference.model import Model
from con2em_jax.inference.restore import open_model, origin_of
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers
from con2em_jax.storage import models, records, workdir_upgrades
from con2em_jax.storage.layout import SUMMARY
from con2em_jax.storage.models import Origin


def evaluate(
    workdir: PathLike,
    step: int | None = None,
    *,
    data: Any = None,
    root: PathLike | None = None,
    cache_dir: PathLike | None = None,
    microbatch: int | None = None,
    method: PathLike | None = None,
    backbone: PathLike | None = None,
    layout: str = "",
    columns: str = "",
    given_split: bool = False,
    adapt: PathLike | None = None,
    adapt_settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Scores a model afresh. Returns the keys of `summary.json`, with the `step` scored and figures `by_domain`.

    Args:
      workdir: a run, or any other folder that `restore` takes. A fit has seen all its images, so without `data` it
        gives the scores that it made on held-out sites.
      step: by default, the selected one.
      data: new images to score instead of the run's: a site's class folders, a folder of sites, a label file,
        or such a table from pandas or Arrow. The validation figures are then those that the run recorded.
      root: where the run's data is now, if it has moved.
      cache_dir: where to keep the prepared data, if not where the run did.
      microbatch: the most images that a device encodes at once, if not the run's `train.microbatch`.
      method: as for `restore`.
      backbone: as for `restore`.
      layout: the folder levels of `data`, as the setting `data.layout` names them.
      columns: the columns of its label file, as `data.columns` names them.
      given_split: score only the images that `data` itself sets aside for testing.
      adapt: an adapter or its file, which adapts a run's model to each domain while it is scored.
      adapt_settings: the adapter's, where they are not its defaults.
    """
    if adapt_settings and not adapt:
        raise UserError("The settings adapt.* are an adapter's. Name it with --adapt.")
    adapter = find_adapter(str(adapt)) if adapt else None
    adapt_settings = settings_of(adapter, adapt_settings or {}) if adapter else {}
    given_split = SETTINGS["data.given_split"].check("data.given_split", given_split)
    options = Options(layout=parse_layout(layout), columns=parse_columns(columns), given_split=given_split)
    if options.are_given and data is None:
        raise UserError("--layout, --columns and data.given_split describe new images here. Name those with --data.")
    folder = local(workdir)
    if (origin := origin_of(folder)).command not in ("train", "combine"):
        if adapter:
            raise UserError("--adapt acts on a run of `con2em train`. To carry a fit to a site, use `con2em adapt`.")
        if data is None:
            return _scores_of_fit(folder, origin)
    settings: dict[str, Any] = {}
    if microbatch is not None:
        settings["train.microbatch"] = SETTINGS["train.microbatch"].check("train.microbatch", microbatch)
    if cache_dir is not None:
        settings["data.cache_dir"] = cache_dir and str(absolute(cache_dir))
    model, origin = open_model(folder, step, method=method, backbone=backbone, settings=settings)

    if data is None:
        splits = training_task(origin, root).splits
    else:
        with tempfile.TemporaryDirectory() as scratch:
            splits = _new_sites(model, origin, as_path(data, Path(scratch)), options)
    parts = splits.validation + splits.test
    workers = count_workers(origin.config.data.workers)
    if adapter:
        scores = Stream(str(adapt), model, splits, workers).scores(parts, adapt_settings)
    else:
        scores = score_parts(model, splits, parts, workers)

    history = records.read(folder)  # which only a run has
    recorded = next((record for record in history if record["step"] == model.step), origin.record)
    selected_step = records.select(history)["step"] if history else model.step
    steps = origin.config.train.steps if history else model.step
    result = summary.summarise(splits, steps, selected_step, {**recorded, **summary.figures(splits, parts, scores)})
    if adapter:
        result["adapter"] = {"title": adapter.title, "settings": adapt_settings}
    roles = ["validation"] * len(splits.validation) + ["test"] * len(splits.test)
    by_domain = {
        splits.dataset.domains[part.domain]: summary.describe(score, role, splits.classes)
        for part, score, role in zip(parts, scores, roles, strict=True)
    }
    return result | workdir_upgrades.read_estimate(folder, steps) | {"step": model.step, "by_domain": by_domain}


def training_task(origin: Origin, moved_to: PathLike | None = None) -> Task:
    """Returns the task that a model was trained for, from the cache if it is there and its data has not moved."""
    data, trial = origin.config.data, origin.config.trial
    if moved_to:
        data.root = str(absolute(moved_to))
    elif task := Task.cached(data, trial, origin.data):
        return task
    return Task.find_again(data, trial, origin.data)


def _scores_of_fit(folder: Path, origin: Origin) -> dict[str, Any]:
    """Returns the scores that a fit made on held-out sites, since its model has seen all of its pictures."""
    if origin.command != "fit":
        raise UserError("An adapted or exported model has no labelled images of its own. Name some with --data.")
    console.note("This model learned from all of its images, so these are its fit's scores. --data scores others.")
    try:
        scores = json.loads((folder / SUMMARY).read_bytes())
        return scores | {"step": scores["selected_step"]}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise models.damaged(folder / SUMMARY, error) from error


def _new_sites(model: Model, origin: Origin, path: PathLike, options: Options) -> Splits:
    data = origin.config.data
    if not options.are_given:
        options = Options(reading=data.reading)
    options = dataclasses.replace(options, has_group_pattern=bool(data.group_pattern))
    collection = find_sites(absolute(path), model.classes, options)
    introduce(collection)
    # A benchmark's model shrinks no photo, but a lossless copy of a whole one would be ten times its file.
    side = model.reading.shrink_side or stored_side(model.network.image_size)
    reading = dataclasses.replace(model.reading.for_new_pictures(), shrink_side=side)
    sites = unsplit(dataclasses.replace(Cache.of(data), reading=reading).prepare(collection), model.classes)
    repeats, acquainted = _met_in_training(sites, origin)
    # A site may be wholly in known groups because it numbers its groups alike, and must still lose its repeats.
    sites = without_seen(without_seen(sites, repeats), acquainted)
    warn_of(check_new_sites(sites, repeats | acquainted) + left_out(collection.account))
    return sites


def _met_in_training(sites: Splits, origin: Origin) -> tuple[set[Place], set[Place]]:
    """Returns the pictures that repeat a shot which the model has learned from, and those in a group that it has."""
    new = sites.dataset
    labelled = set(origin.adapted["labelled"] if origin.adapted else ())
    taught = {(domain, row) for domain, row in new.places if new.digests[domain][row] in labelled}
    if (run := _training_splits(origin)) is None:
        console.note("The run's data is not at hand, so the new images are not checked for copies of it.")
        return taught, set()
    with contextlib.suppress(UserError):  # the new files may be named otherwise
        new = group_by_pattern(new, origin.config.data.group_pattern)
    repeats = repeats_of_training(new, run)
    check_some_are_fresh(sites, run, repeats)
    return taught | repeats, in_groups_of_training(new, run)


def _training_splits(origin: Origin) -> Splits | None:
    """Returns them from the cache, or if that has lost them from the user's files, or else None."""
    stored = origin.config.data, origin.config.trial, origin.data
    task = Task.cached(*stored) if origin.data else None
    if task is None and origin.data and origin.config.data.name in USER_DATA:
        with contextlib.suppress(UserError):  # they have moved or changed
            task = Task.find_again(*stored)
    return task.splits if task else None
