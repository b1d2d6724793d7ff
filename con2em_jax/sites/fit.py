"""Estimates accuracy at a new site by holding out each in turn, and then trains on all."""

import os
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from con2em_jax import config as configs
from con2em_jax import console, files
from con2em_jax.data import checks, report
from con2em_jax.data.catalog import BENCHMARKS
from con2em_jax.data.locate import find_collection, is_one_site
from con2em_jax.data.prepare import Cache
from con2em_jax.data.splits import Splits, split
from con2em_jax.errors import UserError
from con2em_jax.models.weights import locate_weights
from con2em_jax.parallel import hardware
from con2em_jax.sites import page
from con2em_jax.sites.estimate import estimate
from con2em_jax.sites.folds import hold_out
from con2em_jax.storage import estimates, layout
from con2em_jax.storage.identity import config_differences, data_differences
from con2em_jax.storage.workdir import Workdir
from con2em_jax.text import printable
from con2em_jax.training.requirements import check_method
from con2em_jax.training.run import train_in


def fit(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """As `train` on all domains, after a run with each held out. The summary also holds the estimate for a new one.

    The model's probabilities are calibrated on the held-out domains, and `report.html` shows the evidence.
    """
    hardware.configure_process()
    config = configs.validate(config)
    if config.data.test_domains:
        raise UserError("fit holds out each site in turn. Leave data.test_domains empty.")
    if jax.process_count() > 1:
        raise UserError("fit runs on one host. Start a single process.")
    if config.data.name == "folder" and is_one_site(Path(config.data.root)):
        console.note(f"{printable(config.data.root)} names no sites, so its images are taken as one site's.")
        config.data.name = "site"

    home = Workdir(Path(workdir).expanduser(), beside=(layout.FOLDS, layout.ESTIMATE, layout.REPORT))
    with home.claim():
        stored = home.identity()
        if stored:
            home.refuse(config_differences(stored.config, config, max(home.checkpoints.steps(), default=0)))
        splits = _checked_splits(config, needs_weights=not stored)
        if stored:
            home.refuse(data_differences(stored.data, splits.dataset.describe()))
        if not (stored and estimates.read(home.path, config.train.steps) and (home.path / layout.REPORT).exists()):
            _estimate(config, splits, home.path)
            console.note("\nThe final model, on all sites.")
    return train_in(config, home, is_checked=True)


def _checked_splits(config: ConfigDict, needs_weights: bool) -> Splits:
    collection = find_collection(config.data.name, config.data.root, config.trial)
    for sources in {len(collection.domains), max(1, len(collection.domains) - 1)}:
        check_method(config, sources)
    if needs_weights and config.model.weights != "none":
        locate_weights(config.model.weights)
    return split(Cache.of(config.data).prepare(collection), [], config.trial, config.data.group_pattern)


def _estimate(config: ConfigDict, splits: Splits, workdir: Path) -> None:
    dataset, benchmark = splits.dataset, BENCHMARKS.get(config.data.name)
    held_out = range(len(dataset.domains)) if len(dataset.domains) > 1 else ()
    findings = checks.check(splits, benchmark)
    for site in held_out:  # now, so that no fold fails after an hour
        try:
            fold = split(dataset, [site], config.trial)
        except UserError as error:
            raise UserError(f"Cannot hold out {dataset.domains[site]!r}. {error}") from None
        if not any(finding.kind == "near_leak" for finding in findings):
            findings += [finding for finding in checks.check(fold, None) if finding.kind == "near_leak"]
    report.warn_of(findings)

    sites = []
    for site in held_out:
        console.note(f"\nHolding out {printable(dataset.domains[site])}, site {site + 1} of {len(held_out)}.")
        sites.append(hold_out(config, splits, site, workdir))
    found = estimate(splits, sites, findings)
    with files.writing_to(workdir):
        (workdir / layout.DONE).unlink(missing_ok=True)  # a finished model gets its summary anew
    files.write_atomically(workdir / layout.REPORT, page.render(config, splits, sites, findings, found))
    estimates.write(workdir, config.train.steps, found)
