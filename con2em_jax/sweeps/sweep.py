"""A sweep in its folder: what is left to do, and doing it."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import filelock

from con2em_jax import config as configs
from con2em_jax import console, files, text, user_code
from con2em_jax.data import checks, report
from con2em_jax.data.catalog import BENCHMARKS, find_targets
from con2em_jax.data.locate import find_collection
from con2em_jax.data.prepare import Cache
from con2em_jax.data.splits import split
from con2em_jax.errors import UserError
from con2em_jax.models.weights import load_weights, locate_weights
from con2em_jax.reports.tables import grouped
from con2em_jax.storage import layout, plans
from con2em_jax.storage.identity import Identity, data_differences
from con2em_jax.storage.workdir import Workdir
from con2em_jax.sweeps import outcomes, slurm
from con2em_jax.sweeps.outcomes import ENDED, STATES
from con2em_jax.sweeps.plan import Job, resolve
from con2em_jax.training.setup import encoder_shapes


class Runner(Protocol):
    at_once: int | None

    def run(self, jobs: Sequence[Job], ended: Callable[[Job], None]) -> None: ...


class Sweep:
    """`jobs` and their `states` are as of the last `look`."""

    def __init__(self, planned: Sequence[Job], folder: Path) -> None:
        files.refuse_pattern(folder, "--workdir")
        if folder.is_file() or (folder / layout.CONFIG).exists():
            raise UserError(f"{folder} is a file or a single run. Choose another --workdir for the sweep.")
        plans.read(folder)  # raises for a later format
        self.folder, self._planned = folder, planned
        self.look()

    def look(self) -> None:
        queued = slurm.in_queue(self.folder)
        self.jobs: list[Job] = []
        self.states: dict[str, str] = {}
        for planned in console.progress(self._planned, "Looking", unit="job"):
            is_decided = planned.repeats and all(self.states[own.name] in ENDED for own in planned.repeats)
            job = resolve(planned, self.folder) if is_decided else planned
            if job and job.name not in self.states:
                state = "waiting" if job.repeats else outcomes.state_of(job, self.folder)
                self.jobs.append(job)
                self.states[job.name] = "queued" if job.name in queued and state not in (*ENDED, "running") else state

    def among(self, *states: str) -> list[Job]:
        return [job for job in self.jobs if self.states[job.name] in states]

    def run(self, runner: Runner, busy: Sequence[str]) -> None:
        """Tries each job once that has not ended and is not `busy`. A search's winners follow when it has ended."""
        tried: set[str] = set()
        with self._claim():
            for job in self.among(*ENDED):
                Workdir(self.folder / job.name).cut_down(job.keep)
            while True:
                plans.write(self.folder, [job.name for job in self.jobs])
                due = self.among(*(state for state in STATES if state not in (*ENDED, *busy)))
                if not (due := [job for job in due if not job.repeats and job.name not in tried]):
                    return
                self._make_ready(due)
                tried |= {job.name for job in due}
                at_once = f", {runner.at_once} at once" if runner.at_once else ""
                console.note(
                    f"Running {text.counted(len(due), 'job')} of {len(self.jobs):,}{at_once}, in {self.folder}."
                )
                with console.progress(None, "Sweep", total=len(due), unit="job", smoothing=0) as bar:

                    def ended(job: Job) -> None:
                        console.note(self._outcome(job, outcomes.state_of(job, self.folder)))
                        bar.update()

                    runner.run(due, ended)
                self.look()

    def status(self) -> dict[str, Any]:
        by_group = {
            "/".join(group): dict(collections.Counter(self.states[job.name] for job in own))
            for group, own in grouped(self.jobs, lambda job: job.group).items()
        }
        return {
            "jobs": len(self.jobs),
            **{state: len(self.among(state)) for state in STATES},
            "by_method": by_group,
            "problems": [self._outcome(job, self.states[job.name]) for job in self.among("failed", "diverged")],
        }

    def _outcome(self, job: Job, state: str) -> str:
        path = self.folder / job.name
        attempt = outcomes.last_attempt(path)
        if state == "done":
            return f"{job.name}: done in {attempt.get('seconds', 0):,.0f} s"
        cause = f" {attempt['error'].splitlines()[0]}" if state == "failed" else ""
        return text.printable(f"{job.name}: {state}.{cause} Log: {path / outcomes.LOG}")

    @contextlib.contextmanager
    def _claim(self) -> Iterator[None]:
        with files.writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            if (self.folder / plans.NAME).exists() and not plans.read(self.folder):
                raise UserError(
                    f"{self.folder / plans.NAME} is not ours, and was left alone. Choose another --workdir."
                )
            lock = filelock.FileLock(self.folder / ".sweep.lock")
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise UserError(f"Another sweep is running in {self.folder}. Watch it with --status.") from None
        try:
            yield
        finally:
            lock.release()

    def _make_ready(self, jobs: Sequence[Job]) -> None:
        """Prepares the data and fetches the weights here, since a cluster's nodes are often offline."""
        finished = {_data(job): job for job in self.among("done")}
        for key, (job, *_) in grouped(jobs, _data).items():
            config = configs.unflatten(job.settings)
            dataset = Cache.of(config.data).prepare(find_collection(config.data.name, config.data.root, config.trial))
            if key in finished:
                stored = Identity.read(self.folder / finished[key].name).data
                if differences := data_differences(stored, dataset.describe()):
                    listed = "".join(f"\n  {line}" for line in differences)
                    raise UserError(f"The data has changed since the sweep began:{listed}\nChoose a new --workdir.")
            targets = find_targets(config.data.test_domains, dataset.domains)
            splits = split(dataset, targets, config.trial, config.data.group_pattern)
            report.warn_of(checks.check(splits, BENCHMARKS.get(config.data.name)))
        for job, *_ in grouped(
            jobs, lambda job: (job.settings["model.weights"], job.settings["model.backbone"])
        ).values():
            config = configs.unflatten(job.settings)
            if config.model.weights != "none":
                own_names = user_code.is_file(config.model.backbone)
                load_weights(locate_weights(config.model.weights), encoder_shapes(config)[1], own_names=own_names)


def _data(job: Job) -> tuple[Any, ...]:
    """Equal for jobs with the same prepared data. ColoredMNIST is coloured anew in each trial."""
    name, *rest = (job.settings[f"data.{key}"] for key in ("name", "root", "cache_dir", "image_size"))
    return name, *rest, job.settings["trial"] if name == "colored_mnist" else 0
