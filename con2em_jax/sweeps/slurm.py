"""Runs jobs on Slurm, as arrays, through submitit."""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted
from con2em_jax.runtime import console, hardware
from con2em_jax.sweeps import outcomes
from con2em_jax.sweeps.code_copies import Copies
from con2em_jax.sweeps.plan import Job
from con2em_jax.sweeps.worker import Order, SlurmTask

_HOME, _LEDGER = "slurm", "submitted.json"
_DEFAULT_ARRAY_SIZE = 1001  # Slurm's own
_MOST_TIMEOUTS = 50  # of one job, each of which requeues it
_QUEUE_IS_FULL = re.compile(r"MaxSubmit|submit limit|MaxJob|queue full|temporarily unable", re.IGNORECASE)
# An allocation's variables, and those among them that lead to the cluster. SBATCH_* are the user's own defaults.
_OF_ALLOCATION = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "CUDA_VISIBLE_DEVICES")
_OF_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class Request:
    """Says what each job asks for. None leaves the choice to the cluster."""

    partition: str | None = None
    account: str | None = None
    time: str = "4:00:00"
    gpus: int = 1
    cpus: int | None = 8
    memory: str | None = None
    sbatch: Sequence[str] = ()  # further options, as "qos=long"

    def parameters(self) -> dict[str, Any]:
        """Returns the request as submitit takes it."""
        further: dict[str, str | bool] = {"requeue": True}
        for option in self.sbatch:
            name, _, value = option.lstrip("-").partition("=")
            further[name] = value or True
        return {
            "job_name": "con2em",
            "partition": self.partition,
            "account": self.account,
            "time": minutes(self.time),
            "gpus_per_node": self.gpus or None,
            "ntasks_per_node": 1,  # or srun starts the job as often as its CPUs fit into a larger allocation
            "cpus_per_task": self.cpus,
            "srun_args": [f"--cpus-per-task={self.cpus}"] if self.cpus else [],  # Slurm 22.05 and 23.02 drop it
            "mem": self.memory,
            "wckey": None,
            "stderr_to_stdout": True,
            "additional_parameters": further,
        }


def minutes(limit: str) -> int:
    """Reads a time in any of sbatch's forms, and rounds it up to minutes."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        raise UserError(f"--time must be MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS, not {limit!r}.")
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    starts_with_hours = days or len(fields) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = 86400 * int(days or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))
    return math.ceil(seconds / 60)


def in_queue(folder: Path) -> dict[str, str]:
    """Returns the Slurm id of each of the sweep's jobs that is pending or running."""
    ledger = _ledger(folder)
    if not ledger or not shutil.which("squeue"):
        return {}
    alive = set(_ask("squeue", "--me", "--noheader", "--array", "--all", "--format=%i").split())
    return {name: slurm_id for name, slurm_id in ledger.items() if slurm_id in alive}


class Slurm:
    """Submits a sweep's jobs, and keeps a ledger of their ids."""

    def __init__(self, folder: Path, at_once: int | None, request: Request, detach: bool) -> None:
        self._folder, self.at_once, self._detach = folder, at_once, detach
        self._parameters, self._asks_for_gpus = request.parameters(), request.gpus > 0

    def check(self) -> None:
        """Raises if the jobs would waste their GPUs. They get this Python and environment, so a login node can tell."""
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise UserError("Slurm's commands are not on the PATH. Run this on a login node, or leave out --slurm.")
        if self._asks_for_gpus and hardware.environment_asks_for_cpu():
            raise UserError("The jobs would hold GPUs and inherit JAX_PLATFORMS=cpu. Unset that, or add --gpus=0.")
        if self._asks_for_gpus and not hardware.has_plugin():
            raise UserError(
                f"The jobs would hold GPUs, and this JAX is for the CPU alone. {hardware.INSTALL_CUDA}"
                " To sweep on CPUs, add --gpus=0."
            )

    def run(self, jobs: Sequence[Job], copies: Copies, ended: Callable[[Job], None]) -> None:
        """Submits the jobs that are not in the queue yet, and unless detached, calls `ended` as each leaves it."""
        queued = in_queue(self._folder)
        watched = [job for job in jobs if job.name in queued]
        unsent = [job for job in jobs if job.name not in queued]
        pause = 1.0
        while watched or unsent:
            sent = self._submit(unsent, copies, list(queued.values())) if unsent else 0
            watched, unsent = watched + unsent[:sent], unsent[sent:]
            if self._detach:
                if unsent:
                    console.note(f"The queue has no room for {counted(len(unsent), 'more job')}. Run this again later.")
                return
            pause = min(60, 1.2 * pause)
            time.sleep(pause)
            with contextlib.suppress(UserError):  # a busy controller may not answer
                queued = in_queue(self._folder)
                for job in watched:
                    if job.name not in queued:
                        self._note_silent_end(job)
                        ended(job)
                watched = [job for job in watched if job.name in queued]

    def _note_silent_end(self, job: Job) -> None:
        if outcomes.state_of(job, self._folder) in ("stopped", "waiting"):
            log = self._folder / _HOME / f"{_ledger(self._folder)[job.name]}_0_log.out"
            outcomes.note_attempt(self._folder / job.name, f"Slurm ended it. See also {log}.")

    def _submit(self, jobs: Sequence[Job], copies: Copies, queued: list[str]) -> int:
        """Submits as many of the first jobs as the cluster takes, and returns their number."""
        size, sent = _largest_array(), 0
        while chunk := jobs[sent : sent + size]:
            try:
                ids = self._submit_array(chunk, copies, last_queued=queued[-1] if queued else None)
            except submitit.core.utils.FailedJobError as error:
                cannot_ever_fit = len(chunk) == 1 and not queued
                if cannot_ever_fit or not _QUEUE_IS_FULL.search(str(error)):
                    raise UserError(f"Slurm refused the jobs. Check --partition, --gpus and so on.\n{error}") from None
                if len(chunk) == 1:
                    break
                size = len(chunk) // 2
                continue
            ledger = _ledger(self._folder) | {job.name: slurm_id for job, slurm_id in zip(chunk, ids, strict=True)}
            files.write_atomically(self._folder / _HOME / _LEDGER, json.dumps(ledger, indent=1))
            console.note(f"Submitted {counted(len(chunk), 'job')} as Slurm job {_array_of(ids[0])}.")
            queued, sent = [*queued, *ids], sent + len(chunk)
        return sent

    def _submit_array(self, jobs: Sequence[Job], copies: Copies, last_queued: str | None) -> list[str]:
        # The limit on running jobs holds within an array, so with one, each array waits for the last.
        after = f"afterany:{_array_of(last_queued)}" if self.at_once and last_queued else None
        executor = submitit.SlurmExecutor(self._folder / _HOME, max_num_timeout=_MOST_TIMEOUTS)
        executor.update_parameters(**self._parameters, array_parallelism=self.at_once or len(jobs), dependency=after)
        orders = [
            Order(str(self._folder / job.name), job.settings, job.keep, copies, self._asks_for_gpus, job.adapters)
            for job in jobs
        ]
        with outside_allocation():
            return [submitted.job_id for submitted in executor.map_array(SlurmTask(), orders)]


@contextlib.contextmanager
def outside_allocation() -> Iterator[None]:
    """Hides the allocation that this process runs in, if any. A new job's srun would ask for its tasks and GPUs.

    submitit's `clean_env` would hide SLURM_CONF and the user's SBATCH_* too.
    """
    names = [name for name in os.environ if name.startswith(_OF_ALLOCATION) and name not in _OF_CLUSTER]
    hidden = {name: os.environ.pop(name) for name in names} if "SLURM_JOB_ID" in os.environ else {}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _array_of(slurm_id: str) -> str:
    return slurm_id.partition("_")[0]


def _ledger(folder: Path) -> dict[str, str]:
    path = folder / _HOME / _LEDGER
    return json.loads(path.read_bytes()) if path.exists() else {}


def _largest_array() -> int:
    settings = _ask("scontrol", "show", "config") if shutil.which("scontrol") else ""
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", settings)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_SIZE))


def _ask(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise UserError(f"{command[0]} failed: {result.stderr.strip()} Try again when Slurm answers.")
    return result.stdout
