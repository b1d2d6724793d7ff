"""A process that runs jobs one after another, and its handle. Sharing it spares each job the imports and the tracing.

It reads a job as a line of JSON, and answers with a line once the job has ended. After a failure it exits, so the
next job gets a sound process. Nothing here imports JAX before it must: a `SlurmTask` holds the handle alone.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import submitit

FAILED = 1
_PATIENCE = 3600  # seconds; longer than any grace time that a cluster is likely to give
STOPPED = {status for number in (signal.SIGINT, signal.SIGTERM) for status in (-number, 128 + number)}


class Order(NamedTuple):
    """Holds all that a process needs for one job, in JSON's types."""

    workdir: str
    settings: Mapping[str, Any]
    keep: str
    copies: Mapping[str, str]  # of the user's files
    has_gpu: bool  # whether the job was given one
    adapters: Sequence[str] = ()


class Worker:
    """Starts a process that may use these cores, and hands it jobs."""

    def __init__(self, environment: Mapping[str, str] | None = None, cores: Collection[int] = ()) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | dict(environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if cores:
            os.sched_setaffinity(self._process.pid, cores)

    def run(self, order: Order) -> int:
        """Returns 0 if the job is done or has diverged. Otherwise the process has ended, with the status returned."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(order), file=self._process.stdin, flush=True)
        if self._process.stdout.readline():
            return 0
        return self.close() or FAILED

    def stop(self) -> None:
        """Asks the job in hand to save and exit."""
        self._process.terminate()

    def wait(self) -> int:
        """Returns the process's status once it has ended."""
        return self._process.wait()

    def close(self) -> int:
        """Tells the process that no job will follow, and returns its status."""
        for stream in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(BrokenPipeError):
                if stream:
                    stream.close()
        return self.wait()


class SlurmTask:
    """Runs one job in a process of its own, since submitit's signal handlers would break into a step or a save."""

    _worker: Worker | None = None

    def __call__(self, order: Order) -> None:
        self._worker = Worker()
        if status := self._worker.run(order):
            if status in STOPPED:
                # Slurm's SIGTERM made the job save. Slurm requeues a pre-empted task only if it ends it itself.
                time.sleep(_PATIENCE)
            raise RuntimeError(f"The job in {order.workdir} ended with status {status}.")
        self._worker.close()

    def checkpoint(self, order: Order) -> Any:
        """Makes the job save. submitit calls this shortly before the time limit, and then requeues the task."""
        if self._worker:
            self._worker.stop()
            self._worker.wait()
        return submitit.helpers.DelayedSubmission(SlurmTask(), order)


def _serve() -> None:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning of the time limit is for the task above us
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a user's file may print
    for line in sys.stdin:
        if not _attempt(Order(*json.loads(line))):
            os._exit(FAILED)
        os.write(answers, b"\n")


def _attempt(order: Order) -> bool:
    """Runs a job, and says whether it is done or has diverged."""
    from con2em_jax.base.errors import DivergedError, UserError
    from con2em_jax.config.defaults import unflatten
    from con2em_jax.runtime import console, determinism, hardware, programs
    from con2em_jax.storage import adaptations
    from con2em_jax.storage.workdir import Workdir
    from con2em_jax.sweeps import adapting, code_copies, outcomes
    from con2em_jax.training.run import train

    console.quieten_libraries()
    workdir = Path(order.workdir)
    outcomes.note_attempt(workdir)
    with (workdir / outcomes.LOG).open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
    start, error = time.monotonic(), None
    try:
        config = unflatten(code_copies.as_kept(order.settings, order.copies))
        hardware.configure_process()
        determinism.configure(config)
        if order.has_gpu:
            hardware.require_gpu()
        try:
            train(config, workdir)
            for adapter in order.adapters:
                if not adaptations.is_current(workdir, adapter, config.train.steps):
                    adapting.search(workdir, adapter, config.method.name, config.model.backbone)
        except DivergedError as divergence:
            console.note(f"Error: {divergence}")
        Workdir(workdir).cut_down(order.keep)
    except UserError as mistake:
        error = str(mistake)
        console.note(f"Error: {error}")
    except (Exception, SystemExit) as crash:
        console.note(traceback.format_exc())
        error = repr(crash)
    finally:
        outcomes.note_attempt(workdir, error, time.monotonic() - start)
    programs.forget_if_many()
    return error is None


if __name__ == "__main__":
    try:
        _serve()
    except KeyboardInterrupt as interruption:
        with contextlib.suppress(OSError):
            print(interruption, file=sys.stderr, flush=True)
        os._exit(128 + signal.SIGINT)
    except BrokenPipeError:  # the launcher was killed
        pass
    os._exit(0)
