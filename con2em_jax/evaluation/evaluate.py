"""Scores a restored model afresh: on its run's own split, or on the labelled images of a new site."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from con2em_jax import console
from con2em_jax.config import SETTINGS
from con2em_jax.data.catalog import find_targets
from con2em_jax.data.checks import check_new_sites
from con2em_jax.data.dataset import Dataset
from con2em_jax.data.locate import find_collection, find_sites
from con2em_jax.data.prepare import Cache
from con2em_jax.data.report import warn_of
from con2em_jax.data.splits import Part, Splits, split, unsplit
from con2em_jax.data.workers import count_workers
from con2em_jax.errors import UserError
from con2em_jax.evaluation import summary
from con2em_jax.evaluation.features import frozen_features
from con2em_jax.evaluation.model import PathLike
from con2em_jax.evaluation.predictor import Predictor, with_encoder
from con2em_jax.evaluation.restored import Restored, restore_run
from con2em_jax.evaluation.scores import Score, Scorer
from con2em_jax.files import absolute
from con2em_jax.models.encoders import Given
from con2em_jax.parallel.devices import Devices
from con2em_jax.parallel.memory import explain_exhaustion
from con2em_jax.storage import estimates, records
from con2em_jax.storage.identity import Identity, data_differences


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
) -> dict[str, Any]:
    """Scores a run afresh. Returns the keys of `summary.json`, with the `step` scored and figures `by_domain`.

    Args:
      workdir: the run.
      step: by default, the selected one.
      data: new images to score instead of the run's: a site's class folders, a folder of sites, or a manifest.
        The validation figures are then those that the run recorded.
      root: where the run's data is now, if it has moved.
      cache_dir: where to keep the prepared data, if not where the run did.
      microbatch: the most images that a device encodes at once, if not the run's `train.microbatch`.
      method: as for `restore`.
      backbone: as for `restore`.
    """
    path = Path(workdir).expanduser()
    identity = Identity.read(path)
    config = identity.config
    if microbatch is not None:
        config.train.microbatch = SETTINGS["train.microbatch"].check("train.microbatch", microbatch)
    model, cache = restore_run(identity, path, step, method, backbone), _cache(config.data, cache_dir)
    splits = _own_splits(identity, cache, root) if data is None else _new_sites(identity, cache, absolute(data))

    parts = splits.validation + splits.test
    scores = score_parts(model, splits, parts)
    written = records.read(path)
    recorded = next((record for record in written if record["step"] == model.step), {})
    selected = records.select(written)["step"] if written else model.step
    result = summary.summarise(splits, config.train.steps, selected, recorded | summary.figures(splits, parts, scores))
    roles = ["validation"] * len(splits.validation) + ["test"] * len(splits.test)
    by_domain = {
        splits.dataset.domains[part.domain]: summary.describe(score, role, splits.classes)
        for part, score, role in zip(parts, scores, roles, strict=True)
    }
    return result | estimates.read(path, config.train.steps) | {"step": model.step, "by_domain": by_domain}


def score_parts(model: Restored, splits: Splits, parts: Sequence[Part]) -> list[Score]:
    config, devices = model.config, Devices(tuple(jax.local_devices()))
    encoder, variables, features = model.encoder, model.variables, None
    if config.model.frozen:
        features = frozen_features(config, splits.dataset, model.encoder_variables)
        encoder, variables = Given(), with_encoder(variables, {})
    predictor = Predictor(encoder, model.method, config, devices)
    scorer = Scorer(predictor, splits, config.data.image_size, count_workers(config.data.workers), features)
    with explain_exhaustion(predictor.batch_size // devices.count):
        return scorer(devices.replicate(variables), parts)


def _cache(data: ConfigDict, cache_dir: PathLike | None) -> Cache:
    if cache_dir is not None:
        data.cache_dir = cache_dir and str(absolute(cache_dir))
    elif not Path(data.cache_dir).is_dir():  # the run's own may be on another machine
        data.cache_dir = ""
    return Cache.of(data)


def _own_splits(identity: Identity, cache: Cache, root: PathLike | None) -> Splits:
    config = identity.config
    dataset = (root is None and cache.find(identity.data["fingerprint"])) or _prepare_again(identity, cache, root)
    targets = find_targets(config.data.test_domains, dataset.domains)
    return split(dataset, targets, config.trial, config.data.group_pattern)


def _prepare_again(identity: Identity, cache: Cache, moved_to: PathLike | None) -> Dataset:
    config = identity.config
    if moved_to is None and not Path(config.data.root).exists():
        raise UserError(
            f"The run's data is no longer at {config.data.root}. Say where it is: --config.data.root=FOLDER."
        )
    root = str(absolute(moved_to)) if moved_to else config.data.root
    dataset = cache.prepare(find_collection(config.data.name, root, config.trial))
    if differences := data_differences(identity.data, dataset.describe()):
        listed = "".join(f"\n  {line}" for line in differences)
        raise UserError(
            f"{root or 'The data found'} is not the run's data:{listed}\nSay where that is: --config.data.root=FOLDER."
            " To score new images, use --data."
        )
    return dataset


def _new_sites(identity: Identity, cache: Cache, path: Path) -> Splits:
    splits = unsplit(cache.prepare(find_sites(path, identity.classes)), identity.classes)
    if cache.find(identity.data["fingerprint"]):
        warn_of(check_new_sites(splits, _own_splits(identity, cache, None)))
    else:
        console.note("The run's prepared data is not at hand, so the new images are not checked for leaks from it.")
        warn_of(check_new_sites(splits, None))
    return splits
