"""Runs jobs on this machine: one for each GPU, or a set number at once."""

import math
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from con2em_jax.base.errors import UserError
from con2em_jax.runtime import hardware
from con2em_jax.sweeps import outcomes
from con2em_jax.sweeps.code_copies import Copies
from con2em_jax.sweeps.plan import Job
from con2em_jax.sweeps.worker import STOPPED, Order, Worker

_USABLE_MEMORY = 0.85  # of a GPU that jobs share; each also needs room outside JAX's pool

Slot = tuple[dict[str, str], list[int]]  # a job's environment variables, and its cores, or none for all


def share_machine(count: int, gpus: Sequence[str], cores: Sequence[int]) -> list[Slot]:
    """Divides GPUs and cores among jobs, since XLA and the input pipeline start a thread for every core they see."""
    slots = []
    for index in range(count):
        environment = {}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
            if (jobs_on_gpu := math.ceil(count / len(gpus))) > 1:
                environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{_USABLE_MEMORY / jobs_on_gpu:.2f}"
        slots.append((environment, list(cores[index::count]) if 1 < count <= len(cores) else []))
    return slots


class Local:
    """Runs a sweep's jobs in processes of this machine."""

    def __init__(self, folder: Path, at_once: int | None) -> None:
        self._folder = folder
        self._gpus = [] if hardware.environment_asks_for_cpu() else hardware.visible_gpus()
        self.at_once = at_once or len(self._gpus) or 1

    def check(self) -> None:
        """Raises if the jobs would leave this machine's GPUs idle."""
        if self._gpus and not hardware.has_plugin():
            raise UserError(
                f"This machine has a GPU, and this JAX is for the CPU alone. {hardware.INSTALL_CUDA}"
                " To sweep on the CPU, set JAX_PLATFORMS=cpu."
            )

    def run(self, jobs: Sequence[Job], copies: Copies, ended: Callable[[Job], None]) -> None:
        """Runs the jobs, and calls `ended` after each. If it is interrupted, those in hand save before it returns."""
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        slots = share_machine(min(self.at_once, len(jobs)), self._gpus, cores)
        waiting, workers = iter(jobs), list[Worker]()
        stopping, lock = threading.Event(), threading.Lock()

        def serve(slot: Slot) -> None:
            worker, is_deterministic = None, False
            while True:
                with lock:
                    if stopping.is_set() or not (job := next(waiting, None)):
                        break
                    if worker and job.settings["train.deterministic"] != is_deterministic:  # it holds for a process
                        worker.close()
                        worker = None
                    is_deterministic = job.settings["train.deterministic"]
                    if worker is None:
                        worker = Worker(*slot)
                        workers.append(worker)
                workdir = self._folder / job.name
                order = Order(str(workdir), job.settings, job.keep, copies, bool(self._gpus), job.adapters)
                if status := worker.run(order):
                    worker = None
                    if status in STOPPED:
                        stopping.wait(1)  # Ctrl-C may reach a job before it reaches us
                    elif not outcomes.last_attempt(workdir).get("error"):
                        outcomes.note_attempt(workdir, _describe_exit(status))
                with lock:
                    if not stopping.is_set():
                        ended(job)
            if worker:
                worker.close()

        with ThreadPoolExecutor(len(slots)) as pool:
            try:
                for serving in [pool.submit(serve, slot) for slot in slots]:
                    serving.result()
            finally:
                with lock:
                    stopping.set()
                    for worker in workers:
                        worker.stop()


def _describe_exit(status: int) -> str:
    """Gives the cause for a process that died without a word."""
    if status == -signal.SIGKILL:
        return "It was killed, perhaps for lack of memory."
    return f"Its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}."
