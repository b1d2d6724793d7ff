"""From a sweep's blocks to its jobs."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.text import slug
from con2em_jax.config.defaults import flatten, unflatten
from con2em_jax.config.own_photos import LATEST_READING, OWN_DATA
from con2em_jax.data.sources.catalog import find_targets
from con2em_jax.data.sources.locate import find_domain_names
from con2em_jax.methods import find_method
from con2em_jax.reports.runs import read_run
from con2em_jax.reports.selection import training_domain
from con2em_jax.storage.identity import stored_config
from con2em_jax.sweeps.definition import Block
from con2em_jax.sweeps.search import draw_settings, searches
from con2em_jax.training.configure import declaration, load_config, validate
from con2em_jax.training.first_head import check_head
from con2em_jax.training.requirements import check_method

_SEEDS_APART = 1000  # within a trial, so that they are no other trial's

Settings = dict[str, Any]  # a whole config, by dotted key


class Job(NamedTuple):
    name: str  # its work directory beneath the sweep's: DATASET/METHOD/TARGET/trialT-CANDIDATE
    settings: Settings
    keep: str
    num_sources: int
    repeats: tuple["Job", ...] = ()  # under the budget protocol: the search whose winner it will repeat

    @property
    def dataset(self) -> str:
        return self.name.split("/")[0]

    @property
    def row(self) -> str:
        """DATASET/METHOD."""
        return "/".join(self.name.split("/")[:2])


class Candidate(NamedTuple):
    """One draw at one point of the grid, with one seed."""

    name: str
    settings: Settings


def plan(blocks: Sequence[Block], folder: Path | None = None) -> list[Job]:
    """All jobs, the defaults first. Raises a `UserError` for any that could not start.

    New jobs get the reading of the data, and so the defaults, that earlier jobs in the sweep's `folder` had.
    """
    jobs: dict[str, Job] = {}
    for block in blocks:
        _check_method_keys(block)
        for dataset, method in itertools.product(block.datasets, block.methods):
            reading = _earlier_reading(folder, dataset) if folder else {}
            for job in _jobs(dataclasses.replace(block, settings=block.settings | reading), dataset, method):
                namesake = jobs.setdefault(job.name, job)
                if namesake.settings != job.settings:
                    raise UserError(f"Two jobs with different settings would share {job.name}. Give a block a label.")
    return sorted(jobs.values(), key=lambda job: (bool(job.repeats), job.settings["draw"], job.settings["trial"]))


def resolve(job: Job, folder: Path) -> Job | None:
    """The job that repeats the winner of its search, which must have ended. None if all of that diverged."""
    search = {tried.name: tried for tried in job.repeats}
    runs = {name: read_run(folder / name, name) for name in search}
    finished = {name: run for name, run in runs.items() if run and run.state == "done"}
    pick = training_domain({(): finished}, ())
    if not pick:
        return None
    winner = search[pick.run.name]
    cell, _, candidate = winner.name.rpartition("/trial0-")
    if not candidate.startswith("draw00"):  # another trial's draw of that number has other settings
        candidate = f"repeat-{candidate}"
    trial, seed = job.settings["trial"], job.settings["seed"]
    settings = winner.settings | {"trial": trial, "seed": seed}
    return winner._replace(name=f"{cell}/trial{trial}-{candidate}", settings=settings)


def _check_method_keys(block: Block) -> None:
    known = {f"method.{key}" for method in block.methods for key in find_method(method).settings}
    for key in block.settings | block.grid:
        if key.startswith("method.") and key not in known:
            raise unknown_name("setting of these methods", key, sorted(known))


def _jobs(block: Block, dataset: str, method: str) -> Iterator[Job]:
    fixed, grid = _for_method(block.settings, method), _for_method(block.grid, method)
    config = validate(load_config(f"{dataset}:{method}", fixed | {"label": block.label}))
    by_trial = [_candidates(block, method, flatten(config), trial) for trial in range(block.trials)]
    if grid:
        for candidate in by_trial[0]:
            validate(unflatten(candidate.settings))
    if block.protocol == "budget" and len(by_trial[0]) > 1:
        # Until its search has ended, a later trial is one job with the first candidate's settings.
        by_trial[1:] = [[Candidate("winner", candidates[0].settings)] for candidates in by_trial[1:]]

    domains = find_domain_names(config.data, block.targets)
    target_sets = _target_sets(block, domains)
    for num_targets in sorted(set(map(len, target_sets))):
        _check_candidates(by_trial, list(grid), len(domains) - num_targets)

    title = f"{Path(method).stem}-{block.label}" if block.label else Path(method).stem
    for targets in target_sets:
        held_out = [domains[index] for index in targets]
        cell = "/".join([_folder_name(dataset), slug(title), slug("+".join(held_out))])
        search: list[Job] = []
        for trial, candidates in enumerate(by_trial):
            for candidate in candidates:
                job = Job(
                    name=f"{cell}/trial{trial}-{candidate.name}",
                    settings=candidate.settings | {"data.test_domains": ",".join(held_out)},
                    keep=block.keep,
                    num_sources=len(domains) - len(targets),
                    repeats=tuple(search) if candidate.name == "winner" else (),
                )
                if trial == 0:
                    search.append(job)
                yield job


def _earlier_reading(folder: Path, dataset: str) -> Settings:
    """The `data.reading` of the jobs on this data set. If none has begun, an outdated one of other own photos."""
    if begun := stored_config(folder / _folder_name(dataset)):
        return {"data.reading": begun.data.reading}
    others = (config.data for config in map(stored_config, folder.glob("*/")) if config)
    outdated = [data.reading for data in others if data.name in OWN_DATA and data.reading < LATEST_READING]
    return {"data.reading": min(outdated)} if outdated else {}


def _folder_name(dataset: str) -> str:
    return slug(Path(dataset).stem)


def _for_method(values: Mapping[str, Any], method: str) -> dict[str, Any]:
    """A `method.*` key applies to the methods that have it."""
    own = {f"method.{key}" for key in find_method(method).settings}
    return {key: value for key, value in values.items() if key in own or not key.startswith("method.")}


def _candidates(block: Block, method: str, base: Settings, trial: int) -> list[Candidate]:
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
            place = {"draw": number, "trial": trial, "seed": base["seed"] + trial + _SEEDS_APART * repeat}
            candidates.append(Candidate(slug(f"{name}-seed{place['seed']}" if repeat else name), base | chosen | place))
    return candidates


def _check_candidates(by_trial: Sequence[Sequence[Candidate]], grid: Sequence[str], num_sources: int) -> None:
    """Of all that is drawn, a method can only refuse the batch size. So one check serves many candidates."""
    kinds = {}
    for candidate in itertools.chain.from_iterable(by_trial):
        kind = tuple(candidate.settings[key] for key in ("train.batch_size", *grid))
        kinds[kind] = candidate.settings
    for config in map(unflatten, kinds.values()):
        check_method(config, num_sources)
        check_head(config)


def _target_sets(block: Block, domains: Sequence[str]) -> list[tuple[int, ...]]:
    asked = [tuple(find_targets(names, domains)) for names in block.targets or domains]
    if () in asked:
        raise UserError("A sweep's target is empty. Name a domain, or leave targets out to hold out each in turn.")
    if block.selection == "leave_one_domain_out":
        if len(domains) < 3 or any(len(targets) > 1 for targets in asked):
            raise UserError("Leave-one-domain-out selection needs three domains or more, and single targets.")
        asked += [tuple(sorted({*targets, other})) for targets in asked for other in range(len(domains))]
    return list(dict.fromkeys(asked))
