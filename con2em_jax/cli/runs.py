"""What `con2em train` and `con2em eval` do. Results go to standard output.

Each imports JAX only once it runs, so that --help is instant.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from con2em_jax.base.errors import unknown_name
from con2em_jax.runtime import console

# What `con2em eval` may be told anew, and the argument of `evaluate` for each.
EVAL_SETTINGS = {
    "data.root": "root",
    "data.cache_dir": "cache_dir",
    "data.layout": "layout",
    "data.columns": "columns",
    "data.given_split": "given_split",
    "train.microbatch": "microbatch",
    "method.name": "method",
    "model.backbone": "backbone",
}


def train(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Loads the config, joins the other hosts if there are any, and trains."""
    from con2em_jax.config.files import split_name
    from con2em_jax.runtime import determinism, hardware, hosts
    from con2em_jax.training import run
    from con2em_jax.training.configure import load_config, validate

    hardware.configure_process()
    config = validate(load_config(options.config, overrides))
    determinism.configure(config)
    hosts.join(options.coordinator, options.num_processes, options.process_id)
    workdir = options.workdir
    if not workdir:
        workdir = Path("runs", "-".join(Path(part).stem for part in split_name(options.config) if part))
        console.note(f"Work directory: {workdir}")
    summary = run.train(config, workdir)
    if hosts.is_lead():
        _show(summary, options.json)


def eval(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Scores a stored model, on its own data or on a new site's."""
    from con2em_jax.config.defaults import SETTINGS
    from con2em_jax.evaluation.evaluate import evaluate
    from con2em_jax.runtime import hardware

    hardware.configure_process()
    of_adapter = {key.removeprefix("adapt."): text for key, text in overrides.items() if key.startswith("adapt.")}
    overrides = {key: text for key, text in overrides.items() if not key.startswith("adapt.")}
    if unknown := sorted(overrides.keys() - EVAL_SETTINGS):
        raise unknown_name("setting for eval", unknown[0], EVAL_SETTINGS)
    settings = {EVAL_SETTINGS[key]: SETTINGS[key].parse(key, text) for key, text in overrides.items()}
    settings |= {"adapt": options.adapt, "adapt_settings": of_adapter}
    hardware.announce_devices()
    _show(evaluate(options.workdir, options.step, data=options.data, **settings), options.json)


def _show(summary: Mapping[str, Any], as_json: bool) -> None:
    from con2em_jax.evaluation.summary import format_summary

    print(json.dumps(summary, indent=2) if as_json else format_summary(summary))
