"""From the flags of DomainBed's `train` script to the config that they stand for."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.config import user_code
from con2em_jax.data.pipeline.splits import domainbed_seed
from con2em_jax.data.sources import spawrious
from con2em_jax.data.sources.catalog import BENCHMARKS, FROM_MNIST
from con2em_jax.domainbed.names import Fixed, Meaning, Renamed, meanings
from con2em_jax.methods import METHODS, find_method
from con2em_jax.runtime import console
from con2em_jax.sweeps.plan import searches
from con2em_jax.training.configure import declaration

_STEPS = 5001
_DATASETS = {benchmark.title: name for name, benchmark in BENCHMARKS.items() if not benchmark.official_metric}
_WILDS = {"WILDSCamelyon": "camelyon17", "WILDSFMoW": "fmow"}
# The switches that choose the network and the augmentation for photos, with DomainBed's defaults.
_SWITCHES = {"data_augmentation": True, "resnet18": False, "resnet50_augmix": True, "freeze_bn": False}
_UNAUGMENTED = {"data.crop_area": 1.0, "data.flip": False, "data.colour_jitter": 0.0, "data.greyscale": 0.0}


def translate(flags: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Returns the `--config`, and its settings by dotted key. Raises for whatever we can't honour."""
    _refuse_unsupported(flags)
    dataset, method = _dataset(flags.dataset), _method(flags.algorithm)
    hparams, known = _hparams(flags.hparams), meanings(method, find_method(method).settings)
    if unknown := sorted(hparams.keys() - known - _SWITCHES.keys()):
        raise unknown_name(f"hyperparameter of {flags.algorithm}", unknown[0], [*known, *_SWITCHES])
    if method == "transfer" and flags.hparams_seed and "gda" not in hparams:
        raise UserError('DomainBed\'s search sets gda for Transfer, which we lack. Add "gda": false to --hparams.')
    if method == "adrmx" and dataset not in FROM_MNIST and not hparams.get("freeze_bn"):
        raise UserError("ADRMX's two encoders can't have live batch norm here. Add \"freeze_bn\": true to --hparams.")

    domains = list(BENCHMARKS[dataset].domains)
    if not all(0 <= index < len(domains) for index in flags.test_envs):
        numbered = ", ".join(f"{index} ({name})" for index, name in enumerate(domains))
        raise UserError(f"--test_envs must be among {numbered}.")
    settings = {
        "data.name": dataset,
        "data.root": flags.data_dir or "",
        "data.test_domains": ",".join(domains[index] for index in sorted(set(flags.test_envs))),
        "data.holdout": flags.holdout_fraction,
        "seed": flags.seed,
        "trial": flags.trial_seed,
        "draw": flags.hparams_seed,
        "train.steps": flags.steps or _STEPS,
    }
    if flags.checkpoint_freq:
        settings["train.eval_every"] = flags.checkpoint_freq
    if flags.hparams_seed:
        settings |= _drawn(method, dataset, known, domainbed_seed(flags.hparams_seed, flags.trial_seed))
    settings |= _given(method, known, hparams)
    if dataset in FROM_MNIST:  # DomainBed's network for digits has no dropout
        settings.pop("model.dropout", None)
    else:
        settings |= _for_photos(_SWITCHES | hparams)
    return f"{'spawrious' if dataset in spawrious.TASKS else dataset}:{method}", settings


def _refuse_unsupported(flags: argparse.Namespace) -> None:
    if flags.task != "domain_generalization" or flags.uda_holdout_fraction:
        raise UserError(
            "--task=domain_adaptation and --uda_holdout_fraction are not supported: no run trains on a target's"
            " pictures. To adapt a stored run, use `con2em eval --adapt`."
        )
    if flags.save_model_every_checkpoint:
        raise UserError("--save_model_every_checkpoint is not supported. A run keeps its selected and its last steps.")


def _dataset(title: str) -> str:
    if title in _WILDS:
        raise UserError(
            f"--dataset={title} is not supported: DomainBed pools WILDS's splits, and we keep them. For the official"
            f" split, use `con2em train --config={_WILDS[title]}`."
        )
    if title not in _DATASETS:
        raise unknown_name("--dataset", title, _DATASETS)
    return _DATASETS[title]


def _method(title: str) -> str:
    if user_code.is_file(title):
        return title
    by_title = {find_method(name).title: name for name in METHODS}
    if title not in by_title:
        raise unknown_name("--algorithm", title, by_title)
    return by_title[title]


def _hparams(text: str | None) -> dict[str, Any]:
    try:
        hparams = json.loads(text or "{}")
    except (ValueError, RecursionError):
        hparams = None
    if not isinstance(hparams, dict):
        raise UserError("""--hparams must be a JSON object in single quotes, such as '{"lr": 1e-4}'.""")
    return hparams


class _TheirGenerator(np.random.RandomState):
    """DomainBed's random numbers, under the names that our searches call."""

    integers = np.random.RandomState.randint


def _drawn(method: str, dataset: str, known: Mapping[str, Meaning], seed: int) -> dict[str, Any]:
    """Draws from our searches, which have DomainBed's ranges, with the seed that it gives each hyperparameter."""
    their_name = {meaning.key: name for name, meaning in known.items() if isinstance(meaning, Renamed)}
    drawn = {}
    for key, search in searches(find_method(method), dataset).items():
        generator: Any = _TheirGenerator(domainbed_seed(seed, their_name.get(key, key)))
        drawn[key] = declaration(key, method).check(key, search(generator))
    return drawn


def _given(method: str, known: Mapping[str, Meaning], hparams: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for name, value in hparams.items():
        meaning = known.get(name)
        if isinstance(meaning, Fixed) and value != meaning.value:
            raise UserError(f"The hyperparameter {name} can only be {json.dumps(meaning.value)} here. Leave it out.")
        if isinstance(meaning, Renamed):
            try:
                settings[meaning.key] = declaration(meaning.key, method).check(name, meaning.convert(value))
            except (KeyError, TypeError):
                raise UserError(f"The hyperparameter {name} can't be {json.dumps(value)} here.") from None
        elif name in known and meaning is None:
            console.warn(f"the hyperparameter {name} has no effect on this algorithm, here as in DomainBed.")
    return settings


def _for_photos(switches: Mapping[str, Any]) -> dict[str, Any]:
    if switches["resnet50_augmix"]:
        if switches["resnet18"]:
            console.warn('as in DomainBed, resnet18 has no effect without "resnet50_augmix": false.')
        network = {"model.weights": "timm/resnet50.ram_in1k"}
    elif switches["resnet18"]:
        network = {"model.backbone": "resnet18", "model.weights": "timm/resnet18.tv_in1k"}
    else:
        network = {"model.weights": "timm/resnet50.tv_in1k"}
    network["model.batch_norm"] = "frozen" if switches["freeze_bn"] else "live"
    return network | ({} if switches["data_augmentation"] else _UNAUGMENTED)
