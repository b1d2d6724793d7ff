"""What `con2em combine` does. The account goes to standard output."""

import argparse
import collections
import json
import os
import shlex
from collections.abc import Mapping
from typing import Any

from con2em_jax.base import files, text
from con2em_jax.base.errors import UserError, indented, unknown_name
from con2em_jax.combining import combine as combining
from con2em_jax.combining.making import MACHINE_SETTINGS, MODEL_CODE_SETTINGS, WAYS
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.runtime import console, hardware

_TOO_FEW = (
    "Nothing could be combined: that takes two finished runs or more of one method, target and trial. A sweep gets"
    " them from its draws, grid or seeds."
)


def combine(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Combines a sweep's runs, and prints what was made and which runs were left out."""
    allowed = [*MACHINE_SETTINGS, *MODEL_CODE_SETTINGS]
    if unknown := sorted(overrides.keys() - allowed):
        raise unknown_name("setting for combine", unknown[0], allowed)
    given = {key: SETTINGS[key].check(key, SETTINGS[key].parse(key, value)) for key, value in overrides.items()}
    given |= {key: str(files.absolute(given[key])) for key in ("data.root", "data.cache_dir") if given.get(key)}
    ways = list(dict.fromkeys(map(str.strip, options.ways.split(",")))) if options.ways else list(WAYS)
    hardware.configure_process()
    folder = files.local(options.folder)
    account = combining.combine(folder, ways, given)
    states = set(account["combinations"].values())
    if states - {"too few runs"} == {"needs your code"}:
        raise UserError(f"Nothing could be combined: the runs {combining.REASONS['code']}.")
    if states == {"too few runs"}:
        raise UserError(_TOO_FEW + indented(_omissions(account)))
    print(json.dumps(account, indent=2) if options.json else "\n".join([_table(account), *_omissions(account)]))
    console.note(f"For the tables and figures: con2em report {shlex.quote(os.path.relpath(folder))}")


def _table(account: Mapping[str, Any]) -> str:
    by_row: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, state in account["combinations"].items():
        _, dataset, method, *_ = name.split("/")
        by_row[f"{dataset}/{method} {name.rpartition('-')[2]}"][state] += 1
    states = [state for state in combining.STATES if state in account["combinations"].values()]
    rows = [[row, *(f"{counts[state]:,}" for state in states)] for row, counts in by_row.items()]
    return text.table([["", *states], *rows])


def _omissions(account: Mapping[str, Any]) -> list[str]:
    return [
        text.printable(f"Left out ({len(names):,}, such as {names[0]}): runs that {words}.")
        for reason, words in combining.REASONS.items()
        if (names := account["left_out"].get(reason))
    ]
