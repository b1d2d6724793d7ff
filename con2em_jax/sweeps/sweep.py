"""A sweep in its folder: what is left to do, and doing it."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from con2em_jax.base import files, text
from con2em_jax.base.errors import UserError, indented
from con2em_jax.base.grouping import grouped
from con2em_jax.config.defaults import unflatten
from con2em_jax.data.checks import listing
from con2em_jax.data.task import Task
from con2em_jax.encoders.catalog import encoder_of
from con2em_jax.methods import find_method
from con2em_jax.runtime import console, locks
from con2em_jax.storage import layout, plans
from con2em_jax.storage.identity import Identity, data_differences
from con2em_jax.storage.workdir import Workdir
from con2em_jax.sweeps import code_copies, outcomes, slurm
from con2em_jax.sweeps.code_copies import Copies
from con2em_jax.sweeps.definition import load_sweep
from con2em_jax.sweeps.local import Local
from con2em_jax.sweeps.outcomes import ENDED, STATES
from con2em_jax.sweeps.plan import Job, plan, repeat_of_winner
from con2em_jax.training.options.teacher import teacher_of, teacher_weights

Runner = Local | slurm.Slurm


class Sweep:
    """Holds a sweep's `jobs` and their `states`, as they were when it last looked at its folder."""

    def __init__(self, planned: Sequence[Job], folder: Path) -> None:
        files.refuse_pattern(folder, "--workdir")
        if folder.is_file() or (folder / layout.CONFIG).exists():
            raise UserError(f"{folder} is a file or a single run. Choose another --workdir for the sweep.")
        plans.read(folder)  # raises for a later format
        self.folder, self._planned = folder, planned
        self.look()

    @classmethod
    def open(cls, name: str, flags: Mapping[str, Any], settings: Mapping[str, str], folder: Path) -> "Sweep":
        """Plans the sweep of a file, as `load_sweep` takes it."""
        return cls(plan(load_sweep(name, flags, settings), folder), folder)

    def look(self) -> None:
        """Reads the state of each job from the folder, and from Slurm's queue."""
        queued = slurm.in_queue(self.folder)
        self.jobs: list[Job] = []
        self.states: dict[str, str] = {}
        for planned in console.progress(self._planned, "Looking", unit="job"):
            search = planned.awaited_search
            has_winner = search and all(self.states[tried.name] in ENDED for tried in search)
            job = repeat_of_winner(planned, self.folder) if has_winner else planned
            if job and job.name not in self.states:
                state = "waiting" if job.awaited_search else outcomes.state_of(job, self.folder)
                if job.name in queued and state not in (*ENDED, "running"):
                    state = "queued"
                self.jobs.append(job)
                self.states[job.name] = state

    def among(self, *states: str) -> list[Job]:
        """Returns the jobs that are in any of these states."""
        return [job for job in self.jobs if self.states[job.name] in states]

    def left(self) -> list[Job]:
        """Returns the jobs that have not ended."""
        return [job for job in self.jobs if self.states[job.name] not in ENDED]

    def run(self, runner: Runner, busy: Sequence[str]) -> None:
        """Tries each job once that has not ended and is not `busy`. A search's winners follow when it has ended."""
        if self.left():
            runner.check()
        tried: set[str] = set()
        if (self.folder / plans.NAME).exists() and not plans.read(self.folder):
            raise UserError(f"{self.folder / plans.NAME} is not ours, and was left alone. Choose another --workdir.")
        refusal = f"Another sweep is running in {self.folder}. Watch it with --status."
        with locks.alone(self.folder / ".sweep.lock", refusal):
            copies = self._keep_code()
            for job in self.among(*ENDED):
                Workdir(self.folder / job.name).cut_down(job.keep)
            while True:
                plans.write(self.folder, [job.name for job in self.jobs])
                idle = [job for job in self.left() if self.states[job.name] not in busy]
                due = [job for job in idle if not job.awaited_search and job.name not in tried]
                if not due:
                    break
                self._prepare_data(due)
                _fetch_weights(due, copies)
                self._run_round(runner, due, copies)
                tried |= {job.name for job in due}
                self.look()
            if tried:
                code_copies.review(copies, self.folder)

    def status(self) -> dict[str, Any]:
        """Counts the jobs in each state, and describes those that failed or diverged."""
        by_row = {
            row: dict(collections.Counter(self.states[job.name] for job in jobs))
            for row, jobs in grouped(self.jobs, lambda job: job.row).items()
        }
        return {
            "jobs": len(self.jobs),
            **{state: len(self.among(state)) for state in STATES},
            "by_method": by_row,
            "problems": [self._outcome(job, self.states[job.name]) for job in self.among("failed", "diverged")],
        }

    def _run_round(self, runner: Runner, due: Sequence[Job], copies: Copies) -> None:
        at_once = f", {runner.at_once} at once" if runner.at_once else ""
        console.note(f"Running {text.counted(len(due), 'job')} of {len(self.jobs):,}{at_once}, in {self.folder}.")
        with console.progress(None, "Sweep", total=len(due), unit="job", smoothing=0) as bar:

            def ended(job: Job) -> None:
                console.note(self._outcome(job, outcomes.state_of(job, self.folder)))
                bar.update()

            runner.run(due, copies, ended)

    def _outcome(self, job: Job, state: str) -> str:
        path = self.folder / job.name
        attempt = outcomes.last_attempt(path)
        if state == "done":
            return f"{job.name}: done in {attempt.get('seconds', 0):,.0f} s"
        cause = f" {attempt['error'].splitlines()[0]}" if state == "failed" else ""
        return text.printable(f"{job.name}: {state}.{cause} Log: {path / outcomes.LOG}")

    def _keep_code(self) -> Copies:
        """Copies the user's files, unless earlier jobs have another version of them."""
        named = code_copies.files_of(job.settings for job in self.jobs)
        code_copies.check_begun(named, self.folder)
        in_hand = code_copies.files_of(job.settings for job in self.among("queued", "running"))
        code_copies.check_queued(in_hand, self.folder)
        return code_copies.keep(named, self.folder)

    def _prepare_data(self, jobs: Sequence[Job]) -> None:
        """Prepares the data once for all jobs, so that a change to it is seen before any runs."""
        finished = {_data_key(job): job for job in self.among("done")}
        for key, alike in grouped(jobs, _data_key).items():
            task = Task.find(unflatten(alike[0].settings).data, alike[0].settings["trial"])
            if key in finished:
                stored = Identity.read(self.folder / finished[key].name).data
                if differences := data_differences(stored, task.dataset.describe()):
                    raise UserError(
                        f"The data has changed since the sweep began:{indented(differences)}\nChoose a new --workdir."
                    )
            listing.warn_of(task.findings())


def _fetch_weights(jobs: Sequence[Job], copies: Copies) -> None:
    """Fetches them before the jobs do, since a cluster's nodes are often offline. Raises if they don't fit."""
    by_encoder = {(job.settings["model.backbone"], job.settings["model.weights"]): job for job in jobs}
    for (_, weights), job in by_encoder.items():
        if weights != "none":
            encoder = encoder_of(unflatten(code_copies.as_kept(job.settings, copies)))
            encoder.pretrained(encoder.locate(weights))
    for job in {(job.settings["method.name"], job.settings["model.teacher"]): job for job in jobs}.values():
        config = unflatten(code_copies.as_kept(job.settings, copies))
        if find_method(config.method.name).needs_teacher:
            teacher_weights(config, teacher_of(config, encoder_of(config)), ["any class"])


def _data_key(job: Job) -> tuple[Any, ...]:
    """Returns a key that is equal for jobs with the same prepared data. ColoredMNIST is coloured anew in each trial."""
    name, *rest = (job.settings[f"data.{key}"] for key in ("name", "root", "cache_dir", "image_size"))
    return name, *rest, job.settings["trial"] if name == "colored_mnist" else 0
