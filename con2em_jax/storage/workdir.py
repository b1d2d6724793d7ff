"""A work directory, as the one process that trains in it sees it.

A checkpoint is saved before its step is evaluated and recorded, and others are deleted only after that. So wherever a
run is killed, the records up to the newest checkpoint are true, and the step that they select is still there.
"""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from con2em_jax.base import files
from con2em_jax.base.errors import DivergedError, UserError, indented
from con2em_jax.config import neighbours, user_code
from con2em_jax.runtime import console, locks
from con2em_jax.storage import details, records, results, spare_copies
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, Checkpoints
from con2em_jax.storage.damage import UNUSED, DamagedError, set_aside
from con2em_jax.storage.formats import LaterFormatError
from con2em_jax.storage.identity import FORMAT, Identity
from con2em_jax.storage.layout import ANSWERS, CODE, CONFIG, DIVERGED, DONE, DROPPED, LOCK, PROBE, RECORDS, SUMMARY

KEEP = ("all", "model", "records")  # what a run that has ended can be cut down to
# What may be in a directory that holds no run: a scheduler's early logs, and what is left of a run that was set aside.
_HARMLESS = ("*.log", "*.out", "*.err", f"*{files.PARTIAL}", f"*{UNUSED}*", spare_copies.NAME)
_OF_ENDED_RUN = (*results.NAMES, DONE, ANSWERS, DROPPED)


class Resumed(NamedTuple):
    step: int
    trees: dict[str, Any]  # by item
    progress: dict[str, Any]


class Workdir:
    """`beside` has patterns for the files that may be there before the run begins."""

    def __init__(self, path: Path, beside: Collection[str] = ()) -> None:
        self.path, self._beside = path, beside
        self.checkpoints = Checkpoints(path)
        self.records: list[records.Record] = []
        self._lock: locks.Held | None = None
        self._damage_named: set[str] = set()

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Creates and locks the directory."""
        files.refuse_pattern(self.path, "--workdir")
        with files.writing_to(self.path):
            self._refuse_foreign()
        with self._locked():
            try:
                yield
            except Exception:
                self.check_claim()  # a deletion has many symptoms
                raise

    def check_claim(self) -> None:
        """Raises if the directory is no longer the one that was claimed."""
        if self._lock and not self._lock.is_in_place():
            raise self._gone()

    def is_busy(self) -> bool:
        """Whether a process is training here."""
        return locks.is_held(self.path / LOCK)

    def mend(self) -> None:
        """Puts back a lost or damaged `config.json` from the newest checkpoint that has it."""
        if (self.path / spare_copies.NAME).is_file():
            self._retire_spare_copies()
        if self.has_identity() or not (copy := self.checkpoints.newest_progress().get("identity")):
            return
        with self._locked():
            path = self.path / CONFIG
            fault = (
                f"was damaged or edited, and is set aside as {set_aside(path).name}" if path.exists() else "was lost"
            )
            files.write_atomically(path, copy)
            console.warn(f"{path} {fault}. It is put back from a checkpoint.")
            if self._kept() == "all":
                self.reopen()  # a fit may have calibrated the model since that checkpoint

    def has_identity(self) -> bool:
        """Whether `config.json` is there, and sound."""
        try:
            Identity.read(self.path)
        except LaterFormatError:
            raise
        except UserError:
            return False
        return True

    def identity(self) -> Identity | None:
        """The run that the directory holds. One that ended before it saved anything binds nobody."""
        begun = self.checkpoints.steps() or any((self.path / name).exists() for name in (RECORDS, DIVERGED))
        return Identity.read(self.path) if begun else None

    def keep_code(self, named: Iterable[str]) -> None:
        """Copies the user's files, and those that they import, so that there is a way back from an edit."""
        with files.writing_to(self.path):
            (self.path / PROBE).unlink(missing_ok=True)  # that of an earlier start, which may have had another encoder
        for file in filter(user_code.is_file, named):
            neighbours.read(files.absolute(file)).copy_to(self.path / CODE)

    def refuse(self, differences: list[str]) -> None:
        """Raises if there are any between the directory's run and the one asked for."""
        if differences:
            cure = "Change these back, or choose a new --workdir."
            raise UserError(f"{self.path} holds a different run:{indented(differences)}\n{cure}")

    def outcome(self, steps: int) -> dict[str, Any] | None:
        """The summary, if the run has finished `steps` updates. Raises if it diverged."""
        if (self.path / DIVERGED).exists():
            raise DivergedError((self.path / DIVERGED).read_text(encoding="utf-8").strip())
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # a lost summary is made again
            summary = json.loads((self.path / SUMMARY).read_bytes())
            if (self.path / DONE).exists() and summary["steps"] == steps:
                return summary
        return None

    def find_damage(self) -> str | None:
        """What is wrong with a run that has finished, in its records or in the weights that it should have kept."""
        train = Identity.read(self.path).config.train
        if damaged := results.damaged(self.path):
            return f"{self.path / damaged[0]} is missing or damaged, or differs from its checksum in {DONE}."
        if not self.outcome(train.steps):
            return f"{self.path / (SUMMARY if (self.path / DONE).exists() else DONE)} is missing or damaged."
        kept, written = self._kept(), records.salvage(self.path)
        try:
            records.check_complete(self.path, written, train.eval_every, before=train.steps, last=train.steps)
            if kept == "all":
                self.checkpoints.verify(train.steps, [PREDICTOR, TRAINING])
            if kept != "records":
                self.checkpoints.verify(records.select(written)["step"], [PREDICTOR])
        except DamagedError as error:
            return error.cause
        return None

    def resume(self) -> Resumed | None:
        """Winds the directory back to its newest sound checkpoint. If it has none, only `start_over` is left."""
        is_cut_down = self._kept() != "all"
        if (is_cut_down or (self.path / DONE).exists()) and (damage := self.find_damage()):
            self._name(damage)
        elif is_cut_down:
            raise UserError(f"{self.path} cannot go on: its optimizer state was dropped. Choose a new --workdir.")
        self.checkpoints.remove_leftovers()
        for step in [] if is_cut_down else reversed(self.checkpoints.steps()):
            try:
                return self._wind_back(step)
            except DamagedError as error:
                self._name(error.cause)
        return None

    def start_over(self) -> None:
        """Sets aside whatever is left of a run that can't be resumed."""
        left = [self.path / name for name in _OF_ENDED_RUN if (self.path / name).exists()]
        if self.checkpoints.steps():
            left.append(self.checkpoints.folder)
        if left:
            console.warn(f"{self.path} has no checkpoint to go on from, so its run starts again.")
        for path in left:
            console.note(f"Set {path.name} aside as {set_aside(path).name}.")

    def reopen(self) -> None:
        """Makes a finished run one that has only to finish again."""
        with files.writing_to(self.path):
            (self.path / DONE).unlink(missing_ok=True)

    def save(self, step: int, trees: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """A checkpoint has `config.json` and the records before it too, so that damage to those costs no training."""
        self._check_present()
        earlier = [record for record in self.records if record["step"] < step]
        identity = (self.path / CONFIG).read_text(encoding="utf-8")
        self.checkpoints.save(step, trees, {**progress, "records": earlier, "identity": identity})

    def add_record(self, record: records.Record, *found: details.Confusion | details.Sample) -> None:
        """The details wait in their step's checkpoint, until it is known which step is selected."""
        self._check_present()
        for detail in found:
            details.write(self.checkpoints.folder / str(record["step"]), detail)
        self.records.append(record)
        records.write(self.path, self.records)
        self.prune()

    def prune(self, latest: int = 2) -> None:
        """Keeps the latest checkpoints and what each would select. The second is there in case the first is damaged."""
        newest = self.checkpoints.steps()[-latest:]
        keep = set(newest)
        for step in newest:
            if earlier := [record for record in self.records if record["step"] <= step]:
                keep.add(records.select(earlier)["step"])
        with files.writing_to(self.path):
            self.checkpoints.keep_only(keep)

    def finish(self, summary: dict[str, Any]) -> None:
        """Raises rather than call a run done whose model is gone."""
        self._check_present()
        selected = summary["selected_step"]
        try:
            self.checkpoints.verify(selected, [PREDICTOR])
        except DamagedError as error:
            raise UserError(str(error)) from error  # which other hosts can be told
        self.prune(latest=1)
        folder = self.checkpoints.folder / str(selected)
        for detail in (details.read(folder, details.Confusion), details.read(folder, details.Sample)):
            if detail is not None:
                details.write(self.path, detail)
        files.write_atomically(self.path / SUMMARY, json.dumps(summary, indent=2) + "\n")
        results.mark_done(self.path)

    def cut_down(self, keep: str) -> None:
        """Frees the space of a run that has ended: all but the selected "model", or all but the "records"."""
        if keep == "all" or not self.checkpoints.steps():
            return
        has_model = keep == "model" and (self.path / DONE).exists()
        selected = [records.select(records.read(self.path))["step"]] if has_model else []
        files.write_atomically(self.path / DROPPED, "model\n" if has_model else "records\n")
        with files.writing_to(self.path):
            self.checkpoints.keep_only(selected)
            for step in selected:
                self.checkpoints.drop_training(step)

    def mark_diverged(self, message: str) -> None:
        files.write_atomically(self.path / DIVERGED, message + "\n")

    def _wind_back(self, step: int) -> Resumed:
        """Changes nothing unless the run can go on from `step`."""
        trees, progress = self.checkpoints.restore(step, [PREDICTOR, TRAINING])
        progress.pop("identity", None)
        written = [] if RECORDS in results.damaged(self.path) else records.salvage(self.path)
        # A checkpoint of format version 1 has no records.
        earlier = progress.pop("records", [record for record in written if record["step"] < step])
        records.check_complete(self.path, earlier, Identity.read(self.path).config.train.eval_every, before=step)
        kept = earlier + [record for record in written if record["step"] == step]
        if kept and (selected := records.select(kept)["step"]) != step:
            self.checkpoints.verify(selected, [PREDICTOR])  # the run could end on it

        if not records.begins_with(self.path, kept):
            self._name(f"{self.path / RECORDS} is cut short or damaged.")
        self.reopen()
        self._clear_result()
        if (self.path / RECORDS).exists() and not records.holds_only(self.path, kept):
            console.note(f"Set {RECORDS} aside as {set_aside(self.path / RECORDS).name}.")
        records.write(self.path, kept)
        for later in self.checkpoints.steps():
            if later > step:
                moved = set_aside(self.checkpoints.folder / str(later))
                console.note(f"Set the checkpoint of step {later} aside as {moved.name}.")
        self.records = kept
        return Resumed(step, trees, progress)

    def _clear_result(self) -> None:
        """After damage, the result that is made again may be another, so the old one is kept."""
        for name in (SUMMARY, *details.NAMES.values()):
            if self._damage_named and (self.path / name).exists():
                set_aside(self.path / name)
            with files.writing_to(self.path):
                (self.path / name).unlink(missing_ok=True)

    def _retire_spare_copies(self) -> None:
        with self._locked():
            for name in spare_copies.put_back(self.path):
                console.warn(f"{self.path / name} was missing or damaged. It is put back from its spare copy.")
            content = FORMAT.read(self.path / CONFIG) if self.has_identity() else None
            with files.writing_to(self.path):
                (self.path / spare_copies.NAME).unlink()
            if content:
                FORMAT.write(self.path / CONFIG, content | {"format_version": FORMAT.version})

    def _name(self, damage: str) -> None:
        if damage not in self._damage_named:
            console.warn(damage)
        self._damage_named.add(damage)

    def _kept(self) -> str:
        """One of `KEEP`."""
        if not (self.path / DROPPED).exists():
            return "all"
        return "model" if (self.path / DROPPED).read_bytes().strip() == b"model" else "records"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        refusal = f"Another process is training in {self.path}. Wait for it, or choose another --workdir."
        with locks.alone(self.path / LOCK, refusal) as self._lock:
            yield

    def _check_present(self) -> None:
        self.check_claim()
        if not (self.path / CONFIG).exists():  # `rm -r run/*` spares the lock
            raise self._gone()

    def _gone(self) -> UserError:
        return UserError(
            f"{self.path} was deleted, emptied or moved while its run was under way. The same command starts it"
            " again. If it was moved, give its new place as --workdir."
        )

    def _refuse_foreign(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--workdir must be a folder, and {self.path} is a file.")
        allowed = (*_HARMLESS, *self._beside)
        names = sorted(path.name for path in self.path.glob("[!.]*") if not any(map(path.match, allowed)))
        if CONFIG in names:
            Identity.read(self.path)  # raises unless it is ours
        elif names:
            raise UserError(
                f"{self.path} holds files that are not a run's, such as {names[0]!r}. They were left alone."
                " Choose a new or empty --workdir."
            )
