"""What `con2em train` and `con2em eval` do. Results go to standard output."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from con2em_jax import console
from con2em_jax.config import SETTINGS, validate
from con2em_jax.config_files import load_config
from con2em_jax.errors import unknown_name
from con2em_jax.evaluation.evaluate import evaluate
from con2em_jax.evaluation.summary import format_summary
from con2em_jax.parallel import cluster, hardware, hosts
from con2em_jax.training import run


def train(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    hardware.configure_process()
    config = validate(load_config(options.config, overrides))
    cluster.join(options.coordinator, options.num_processes, options.process_id)
    workdir = options.workdir
    if not workdir:
        workdir = Path("runs", Path(options.config).name.replace(".py", "").replace(":", "-"))
        console.note(f"Work directory: {workdir}")
    summary = run.train(config, workdir)
    if hosts.is_lead():
        _show(summary, options.json)


def eval(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    hardware.configure_process()
    allowed = ("data.root", "data.cache_dir", "train.microbatch")
    for key in overrides.keys() - allowed:
        raise unknown_name("setting for eval", key, allowed)
    settings = {key.partition(".")[2]: SETTINGS[key].parse(key, text) for key, text in overrides.items()}
    hardware.announce_devices()
    _show(evaluate(options.workdir, options.step, data=options.data, **settings), options.json)


def _show(summary: Mapping[str, Any], as_json: bool) -> None:
    print(json.dumps(summary, indent=2) if as_json else format_summary(summary))
