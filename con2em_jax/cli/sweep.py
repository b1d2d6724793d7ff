"""What `con2em sweep` does. The status goes to standard output."""

import argparse
import dataclasses
import json
import os
import shlex
import signal
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from con2em_jax.base import files, text
from con2em_jax.base.errors import Interrupted, JobsFailedError, UserError
from con2em_jax.runtime import console
from con2em_jax.sweeps import cost
from con2em_jax.sweeps.local import Local
from con2em_jax.sweeps.outcomes import ENDED, STATES
from con2em_jax.sweeps.slurm import Request, Slurm
from con2em_jax.sweeps.sweep import Runner, Sweep

_BLOCK_FLAGS = ("datasets", "methods", "targets", "sources", "adapters", "trials", "seeds", "draws", "protocol", "keep")
_MOST_PROBLEMS = 20


def sweep(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Runs the jobs that are left, unless asked only to look, and prints how far all have come."""
    jax.config.update("jax_platforms", "cpu")  # for this process alone: the GPUs are the jobs'
    name = options.sweep or options.config
    if not name:
        raise UserError("Name a sweep: con2em sweep digits, or con2em sweep FILE.")
    folder = files.absolute(options.workdir or Path("runs", f"sweep-{Path(name).stem}"))
    runner = _runner(options, folder)
    work = Sweep.open(name, _given(options, _BLOCK_FLAGS), overrides, folder)

    only_looks = options.dry_run or options.status
    if not only_looks:
        _run(work, runner, options)
    status = work.status()
    if options.dry_run:
        left = work.left()
        status["disk_bytes"] = cost.disk_bytes(left, runner.at_once or len(left))
        status["job_hours"] = cost.job_hours(left, work.among("done"), folder)
    print(json.dumps(status, indent=2) if options.json else _format(status, runner.at_once))
    if status["failed"] and not only_looks:
        raise JobsFailedError(f"{text.counted(status['failed'], 'job')} failed. The same command tries again.")
    if status["done"] and not options.dry_run:
        console.note(f"For the tables and figures: con2em report {shlex.quote(os.path.relpath(folder))}")


def _given(options: argparse.Namespace, flags: Iterable[str]) -> dict[str, Any]:
    return {flag: getattr(options, flag) for flag in flags if getattr(options, flag) is not None}


def _runner(options: argparse.Namespace, folder: Path) -> Runner:
    request = _given(options, [field.name for field in dataclasses.fields(Request)])
    if options.jobs is not None and options.jobs < 1:
        raise UserError("--jobs must be at least 1.")
    if options.slurm:
        return Slurm(folder, options.jobs, Request(**request), options.detach)
    if request or options.detach:
        raise UserError(f"--{min(request, default='detach')} is for Slurm. Add --slurm, or leave it out.")
    return Local(folder, options.jobs)


def _run(work: Sweep, runner: Runner, options: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    watches_queue = options.slurm and not options.detach
    try:
        work.run(runner, busy=() if watches_queue else ("running", "queued"))
    except KeyboardInterrupt as error:
        fate = "Submitted jobs stay in Slurm's queue" if options.slurm else "The jobs in hand have saved"
        number = error.signal_number if isinstance(error, Interrupted) else signal.SIGINT
        raise Interrupted(number, f"Stopped. {fate}, and the same command goes on.") from None


def _interrupt(number: int, frame: Any) -> None:
    raise Interrupted(number, "Stopped.")


def _format(status: Mapping[str, Any], at_once: int | None) -> str:
    states = [state for state in STATES if status[state]]
    rows = [["", *states]]
    for name, counts in [*status["by_method"].items(), ("all", status)]:
        rows.append([name, *(f"{counts.get(state, 0):,}" for state in states)])
    left = status["jobs"] - sum(status[state] for state in ENDED)
    lines = [text.table(rows), "", f"{text.counted(status['jobs'], 'job')}, {left:,} left."]
    if left and "disk_bytes" in status:
        size = tqdm.format_sizeof(status["disk_bytes"], "B")
        lines.append(f"They need up to {size} of disk, besides the data. That depends on --keep.")
        lines.append(_format_hours(status["job_hours"], at_once=min(at_once or 1, left)))
    lines += status["problems"][:_MOST_PROBLEMS]
    if len(status["problems"]) > _MOST_PROBLEMS:
        lines.append(f"--status --json lists all {len(status['problems']):,}.")
    return "\n".join(lines)


def _format_hours(hours: float | None, at_once: int) -> str:
    if hours is None:
        return "The hours can be told once a job has run."
    together = f", or {hours / at_once:,.2f} with {at_once} at once" if at_once > 1 else ""
    return f"They take about {hours:,.2f} hours one after another{together}."
