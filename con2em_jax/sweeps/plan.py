"""From a sweep's blocks to its jobs, by the random search of Gulrajani and Lopez-Paz, arXiv 2007.01434."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.text import slug
from con2em_jax.config import user_code
from con2em_jax.config.defaults import flatten, unflatten
from con2em_jax.config.setting import Search
from con2em_jax.data.sources.catalog import all_but, find_targets
from con2em_jax.data.sources.locate import find_domain_names
from con2em_jax.evaluation.adapters import find_adapter
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import DIGITS, PHOTOS, ByDataset, Method, on_dataset
from con2em_jax.reports.runs import read_run
from con2em_jax.reports.selection import best_pick, best_step
from con2em_jax.storage import plans
from con2em_jax.sweeps.definition import method_keys, unknown_method_keys
from con2em_jax.training.configure import declaration, load_config, validate
from con2em_jax.training.requirements import check_method

_SEEDS_APART = 1000  # within a trial, so that they are no other trial's
_EACH = "each"  # as a block's sources, stands for every domain in turn
_WINNER = "winner"  # stands for a candidate until its search has ended

# The ranges that all methods share. Table II of Cao and Chen prints the batch size's base as 10.
_SEARCHES: ByDataset[Search | None] = {
    PHOTOS: {
        "train.learning_rate": lambda rng: 10 ** rng.uniform(-5, -3.5),
        "train.weight_decay": lambda rng: 10 ** rng.uniform(-6, -2),
        "train.batch_size": lambda rng: int(2 ** rng.uniform(3, 5.5)),
        "model.dropout": lambda rng: rng.choice([0, 0.1, 0.5]),
    },
    "domain_net": {"train.batch_size": lambda rng: int(2 ** rng.uniform(3, 5))},
    # Ours: one has eleven sources, and the other four times the pixels.
    ("fmow", "iwildcam"): {"train.batch_size": lambda rng: int(2 ** rng.uniform(2, 4))},
    DIGITS: {
        "train.learning_rate": lambda rng: 10 ** rng.uniform(-4.5, -2.5),
        "train.batch_size": lambda rng: int(2 ** rng.uniform(3, 9)),
    },
}

Settings = dict[str, Any]  # a whole config, by dotted key
Candidates = list[tuple[str, Settings]]  # a name and a config for each draw, point of the grid and seed


class Job(NamedTuple):
    """Describes one run of a sweep."""

    name: str  # its work directory beneath the sweep's: DATASET/METHOD/TARGET/trialT-CANDIDATE
    settings: Settings
    keep: str
    num_sources: int
    awaited_search: tuple["Job", ...] = ()  # under the budget protocol, the jobs whose winner it will repeat
    adapters: tuple[str, ...] = ()  # which adapt its model at test time, once it is trained

    @property
    def dataset(self) -> str:
        """Returns the DATASET of its name."""
        return self.name.split("/")[0]

    @property
    def row(self) -> str:
        """Returns the DATASET/METHOD of its name."""
        return "/".join(self.name.split("/")[:2])


def plan(blocks: Sequence[ConfigDict], folder: Path | None = None) -> list[Job]:
    """Returns all jobs of the sweep in `folder`, the defaults first. Raises for any that could not start."""
    jobs: dict[str, Job] = {}
    for block in blocks:
        if unknown := unknown_method_keys(block):
            raise unknown_name("setting of these methods", unknown[0], sorted(method_keys(*block.methods)))
        for dataset, method in itertools.product(block.datasets, block.methods):
            for job in _jobs(block, dataset, method, folder):
                if jobs.setdefault(job.name, job).settings != job.settings:
                    raise UserError(f"Two jobs with different settings would share {job.name}. Give a block a label.")
    return sorted(
        jobs.values(), key=lambda job: (bool(job.awaited_search), job.settings["draw"], job.settings["trial"])
    )


def repeat_of_winner(job: Job, folder: Path) -> Job | None:
    """Returns the job that takes the place of one whose search has ended, or None if all of that search diverged."""
    search = {tried.name: tried for tried in job.awaited_search}
    runs = filter(None, (read_run(folder / name, name) for name in search))
    if not (pick := best_pick(best_step(run, run.validation) for run in runs if run.state == "done")):
        return None
    winner = search[pick.run.name]
    parent, _, candidate = winner.name.rpartition("/trial0-")
    if not candidate.startswith("draw00"):  # another trial's draw of that number has other settings
        candidate = f"repeat-{candidate}"
    trial, seed = job.settings["trial"], job.settings["seed"]
    settings = winner.settings | {"trial": trial, "seed": seed}
    return winner._replace(name=f"{parent}/trial{trial}-{candidate}", settings=settings)


def _jobs(block: ConfigDict, dataset: str, method: str, folder: Path | None) -> Iterator[Job]:
    dataset_folder, grid = slug(Path(dataset).stem), _for_method(block.grid, method)
    fixed = _for_method(block.settings, method) | {"label": block.label}
    if folder:
        fixed |= plans.inherited_settings(folder, dataset_folder)
    config = validate(load_config(f"{dataset}:{method}", fixed))
    by_trial = [_candidates(block, method, flatten(config), trial) for trial in range(block.trials)]
    for _, settings in by_trial[0] if grid else ():
        validate(unflatten(settings))
    if block.protocol == "budget" and len(by_trial[0]) > 1:
        by_trial[1:] = [[(_WINNER, first_settings)] for (_, first_settings), *_ in by_trial[1:]]

    domains = find_domain_names(config.data, block.targets)
    target_sets = _target_sets(block, domains)
    for num_targets in sorted(set(map(len, target_sets))):
        _check_candidates(by_trial, list(grid), num_sources=len(domains) - num_targets)

    adapters = _adapters(block, method)
    method_folder = slug(f"{Path(method).stem}-{block.label}" if block.label else Path(method).stem)
    for targets in target_sets:
        held_out = [domains[index] for index in targets]
        first_trial: list[Job] = []
        for trial, candidates in enumerate(by_trial):
            for name, settings in candidates:
                job = Job(
                    name=f"{dataset_folder}/{method_folder}/{slug('+'.join(held_out))}/trial{trial}-{name}",
                    settings=settings | {"data.test_domains": ",".join(held_out)},
                    keep=block.keep,
                    num_sources=len(domains) - len(targets),
                    awaited_search=tuple(first_trial) if name == _WINNER else (),
                    adapters=adapters,
                )
                if trial == 0:
                    first_trial.append(job)
                yield job


def _adapters(block: ConfigDict, method: str) -> tuple[str, ...]:
    """Returns the block's adapters, with absolute paths. They leave out a method with its own way to predict."""
    for name in block.adapters:
        find_adapter(name)  # raises for a wrong name or a faulty file
    names = tuple(str(files.absolute(name)) if user_code.is_file(name) else name for name in block.adapters)
    return () if find_method(method).predict else names


def _for_method(values: Mapping[str, Any], method: str) -> dict[str, Any]:
    """A `method.*` key applies to the methods that have it."""
    known = method_keys(method)
    return {key: value for key, value in values.items() if key in known or not key.startswith("method.")}


def _candidates(block: ConfigDict, method: str, base: Settings, trial: int) -> Candidates:
    grid, given = _for_method(block.grid, method), block.settings | block.grid
    searchable = searches(find_method(method), base["data.name"])
    searched = {key: search for key, search in searchable.items() if key not in given}
    declared = {key: declaration(key, method) for key in [*searched, *grid]}

    draws = range(block.draws if searched else 1)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    candidates = []
    for number, (draw, point) in enumerate(itertools.product(draws, points)):
        chosen = draw_settings(searched, draw, trial) | point
        chosen = {key: declared[key].check(key, value) for key, value in chosen.items()}
        name = "-".join([f"draw{draw:02}", *(f"{key.rpartition('.')[2]}={chosen[key]}" for key in grid)])
        for repeat in range(block.seeds):
            seed = base["seed"] + trial + _SEEDS_APART * repeat
            settings = base | chosen | {"draw": number, "trial": trial, "seed": seed}
            candidates.append((slug(f"{name}-seed{seed}" if repeat else name), settings))
    return candidates


def _check_candidates(by_trial: Sequence[Candidates], grid: Sequence[str], num_sources: int) -> None:
    """Of all that is drawn, a method can only refuse the batch size. So one check serves many candidates."""
    keys = ("train.batch_size", *grid)
    distinct = {tuple(settings[key] for key in keys): settings for _, settings in itertools.chain(*by_trial)}
    for config in map(unflatten, distinct.values()):
        check_method(config, num_sources)


def _target_sets(block: ConfigDict, domains: Sequence[str]) -> list[tuple[int, ...]]:
    sources = domains if block.sources == (_EACH,) and _EACH not in domains else block.sources
    named = [*block.targets, *(all_but(names, domains) for names in sources)]
    asked = [tuple(find_targets(names, domains)) for names in named or domains]
    if () in asked:
        raise UserError("A sweep's target is empty. Name a domain, or leave targets out to hold out each in turn.")
    if block.selection == "leave_one_domain_out":
        if len(domains) < 3 or any(len(targets) > 1 for targets in asked):
            raise UserError("Leave-one-domain-out selection needs three domains or more, and single targets.")
        asked += [tuple(sorted({*targets, other})) for targets in asked for other in range(len(domains))]
    return list(dict.fromkeys(asked))


def searches(method: Method, dataset: str) -> dict[str, Search]:
    """Returns how each searched setting is drawn, by dotted key."""
    declared = on_dataset(dataset, _SEARCHES) | method.searches_on(dataset)
    return {key: search for key, search in declared.items() if search}


def draw_settings(searched: Mapping[str, Search], draw: int, trial: int) -> dict[str, Any]:
    """Draws a value for each setting. Draw 0 is the defaults, and each trial is a search of its own.

    A value follows from its key, the draw and the trial alone. So it stays when another setting is added, and all
    methods and targets meet the same learning rates.
    """
    seeds = {key: [draw, trial, zlib.crc32(key.encode())] for key in searched}
    return {key: search(np.random.default_rng(seeds[key])) for key, search in searched.items()} if draw else {}
