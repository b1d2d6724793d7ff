"""The recipes of `fit` that use the trainer: a run with each site held out, and then one on all."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.replacing import replace_files
from con2em_jax.base.text import printable
from con2em_jax.data.pipeline.copies import copies_across_sites
from con2em_jax.data.sources.locate import is_one_site
from con2em_jax.data.task import Task
from con2em_jax.encoders.catalog import description_for, encoder_of
from con2em_jax.runtime import console, determinism, hardware
from con2em_jax.sites import page, sheets
from con2em_jax.sites.calibration import fair_temperatures
from con2em_jax.sites.estimate import estimate
from con2em_jax.sites.evidence import Evidence, findings_of
from con2em_jax.sites.folds import Fold
from con2em_jax.sites.verdict import verdict
from con2em_jax.storage import estimates, layout
from con2em_jax.storage.damage import DamagedError, set_aside
from con2em_jax.storage.identity import Identity, config_differences, data_differences, stored_config
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.configure import earlier_defaults, validate
from con2em_jax.training.inputs import Inputs
from con2em_jax.training.requirements import check_method, warn_of_idleness
from con2em_jax.training.run import Training, introduce
from con2em_jax.training.same_code import check_same_code


def fit(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """As `train` on all domains, after a run with each held out. The summary also holds the estimate for a new one.

    The model's probabilities are calibrated on the held-out domains, and `report.html` shows the evidence.
    """
    config = started(config)
    home = Workdir(files.local(workdir), beside=(layout.FOLDS, layout.ESTIMATE, layout.REPORT, "wrong_labels*.csv"))
    home.mend()
    config.update_from_flattened_dict(earlier_defaults(config, stored_config(home.path)))
    config.model.description = description_for(config.model, stored_config(home.path))
    if config.data.name == "folder" and is_one_site(config.data):
        console.note(f"{printable(config.data.root)} names no sites, so its images are taken as one site's.")
        config.data.name = "site"

    inputs = Inputs(config)
    with home.claim():
        stored = home.identity()
        task = _checked_task(config, home, stored)
        found = _stored_estimate(config, task, home.path) if stored else {}
        if found:
            console.note(f"The estimate in {home.path} is made already.")
        else:
            found = _estimate(config, task, home, inputs)
            console.note("\nThe final model, on all sites.")
    temperature = estimates.temperature(found)
    return Training(config, task, home, inputs, is_part_of_fit=True, temperature=temperature).complete()


def started(config: ConfigDict) -> ConfigDict:
    """Starts JAX for a fit, and returns a checked copy of its config."""
    hardware.configure_process()
    determinism.configure(config)
    hardware.start_devices()
    config = validate(config)
    if config.data.test_domains:
        raise UserError("fit holds out each site in turn. Leave data.test_domains empty.")
    if jax.process_count() > 1:
        raise UserError("fit runs on one host. Start a single process.")
    return config


def _checked_task(config: ConfigDict, home: Workdir, stored: Identity | None) -> Task:
    """All that can be refused is refused here, so that no fold fails after an hour."""
    if stored:
        home.refuse(config_differences(stored.config, config, max(home.checkpoints.steps(), default=0)))
        check_same_code(stored, config, home)
    task = Task.find(config.data, config.trial)
    for sources in {task.num_sources, max(1, task.num_sources - 1)}:
        check_method(config, sources)
    if stored:
        home.refuse(data_differences(stored.data, task.dataset.describe()))
    elif config.model.weights != "none":
        encoder_of(config).locate(config.model.weights)
    return task


def _held_out(task: Task) -> range:
    return range(len(task.domains) if len(task.domains) > 1 else 0)


def _stored_estimate(config: ConfigDict, task: Task, home: Path) -> dict[str, Any]:
    """Empty if it, its page or a fold has to be made again. The stored answers of the other folds make that quick."""
    try:
        found = estimates.read(home, config.train.steps)
    except DamagedError as error:
        console.warn(f"{error.cause} It is set aside as {set_aside(home / layout.ESTIMATE).name}, and made again.")
        return {}
    if (home / layout.FOLDS).exists() and not (home / layout.ESTIMATE).exists():
        console.warn(f"{home / layout.ESTIMATE} is missing, and is made again.")
    if not found or not (home / layout.REPORT).exists():
        return {}
    for site in _held_out(task):
        if not Fold(config, task, site, home).mend():
            console.warn(f"the fold of {printable(task.domains[site])} is missing or damaged.")
            return {}
    return found


def _estimate(config: ConfigDict, task: Task, home: Workdir, inputs: Inputs) -> dict[str, Any]:
    held_out = _held_out(task)
    _check_splits(task, held_out)
    findings = findings_of(task)
    introduce(task, findings)
    warn_of_idleness(config, max(1, task.num_sources - 1))

    sites = []
    for site in held_out:
        console.note(f"\nHolding out {printable(task.domains[site])}, site {site + 1} of {len(held_out)}.")
        sites.append(Fold(config, task, site, home.path).answers(inputs))
        home.check_claim()
    rows, temperatures = [np.arange(size) for size in task.dataset.sizes.values()], fair_temperatures(sites)
    evidence = Evidence(task.splits, rows, sites, temperatures, findings).suspecting(sites, temperatures)
    evidence = evidence.without_copies(copies_across_sites(task.dataset, rows))
    sheet = sheets.place(home.path, layout.SUSPECTS, evidence.suspects_csv())
    evidence = evidence._replace(temperatures=fair_temperatures(evidence.answers), suspects_file=sheet.name)
    found = estimate(evidence)
    found = verdict(evidence, found) | found
    name = config.data.root.rpartition("/")[2] or config.data.name
    report = page.render(name, evidence, found)

    home.reopen()  # a finished model gets its calibration and summary anew
    replace_files(home.path, {layout.REPORT: report, **sheet.contents})
    estimates.write(home.path, config.train.steps, found)
    return found


def _check_splits(task: Task, held_out: range) -> None:
    """Raises for a fold that can't be split."""
    _ = task.splits  # a fault of the whole is no fold's
    for site in console.progress(held_out, "Checking the folds", unit="site"):
        try:
            _ = task.holding_out(site).splits
        except UserError as error:
            raise UserError(f"Cannot hold out {task.domains[site]!r}. {error}") from None
