"""Orbax checkpoints, as `checkpoints/<step>/`.

Each has two items: `predictor` holds the parameters and frozen statistics, and `training` the optimizer's and the
method's state. Beside them, `progress.json` has what the loop needs to go on, and a checksum of each file. These are
checked before Orbax reads anything: it would load a flipped bit without complaint, and when it does fail, it leaves
reads running that end with "Event loop is closed". Format version 1 has a checksum of each item's arrays instead.
"""

import contextlib
import json
import re
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from flax import serialization, traverse_util

from con2em_jax.base import files
from con2em_jax.base.errors import UserError, first_line
from con2em_jax.storage import seals
from con2em_jax.storage.damage import DamagedError
from con2em_jax.storage.layout import CHECKPOINTS

PREDICTOR, TRAINING = "predictor", "training"
_PROGRESS = "progress.json"
_SEAL = "own"  # the key of that file's checksum of itself


class Checkpoints:
    """The checkpoints of one work directory. They hold host arrays, so they restore on any devices."""

    def __init__(self, workdir: Path) -> None:
        self.folder = workdir.resolve() / CHECKPOINTS

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if re.fullmatch(r"\d+", path.name))

    def save(self, step: int, trees: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """Saves trees of NumPy arrays by item name. The folder gets its name only once it is whole."""
        partial = self.folder / f"{step}{files.PARTIAL}"
        with files.writing_to(self.folder), _checkpointer() as checkpointer:
            try:
                self.folder.mkdir(exist_ok=True)  # but not a work directory that was deleted
                partial.mkdir()
                for item, tree in trees.items():
                    stored = traverse_util.unflatten_dict(_leaves(tree))
                    checkpointer.save(partial / item, args=ocp.args.PyTreeSave(stored))
                content = {**progress, "files": {item: _file_checksums(partial / item) for item in trees}}
                files.write_atomically(partial / _PROGRESS, json.dumps(seals.sealed(content, _SEAL)))
                partial.rename(self.folder / str(step))
            finally:
                self.remove_leftovers()

    def restore(self, step: int, items: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The named items, as nested dictionaries of NumPy arrays, and the progress."""
        path = self.folder / str(step)
        with _blaming(path):
            progress = _checked_progress(path, items)
            with _checkpointer() as checkpointer:
                trees = {item: checkpointer.restore(path / item, args=ocp.args.PyTreeRestore()) for item in items}
            if _is_version_1(progress):
                checksums = progress.pop("crc32")
                if any(_array_checksum(tree) != checksums[item] for item, tree in trees.items()):
                    raise ValueError("its checksum differs")
        return trees, progress

    def verify(self, step: int, items: Sequence[str]) -> None:
        """Raises where `restore` would."""
        path = self.folder / str(step)
        with _blaming(path):
            progress = _checked_progress(path, items)
        if _is_version_1(progress):
            self.restore(step, items)

    def newest_progress(self) -> dict[str, Any]:
        """That of the newest checkpoint in which it is sound. Empty if there is none."""
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedError), _blaming(self.folder / str(step)):
                return _checked_progress(self.folder / str(step), items=())
        return {}

    def checksum(self, step: int) -> int:
        """Tells one saving from another, without reading the weights."""
        return zlib.crc32((self.folder / str(step) / _PROGRESS).read_bytes())

    def keep_only(self, steps: Collection[int]) -> None:
        for step in set(self.steps()) - set(steps):
            # Renamed first, since half a checkpoint must never pass for a whole one.
            shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{step}{files.PARTIAL}"), ignore_errors=True)

    def drop_training(self, step: int) -> None:
        shutil.rmtree(self.folder / str(step) / TRAINING, ignore_errors=True)

    def remove_leftovers(self) -> None:
        """Deletes what a save or a deletion left when it was cut short."""
        for path in self.folder.glob(f"[0-9]*{files.PARTIAL}"):
            shutil.rmtree(path, ignore_errors=True)


def fill(template: Any, stored: Mapping[str, Any]) -> Any:
    """The tree `template`, of arrays or their shapes, with the arrays that `Checkpoints.restore` gave."""
    wanted = traverse_util.flatten_dict(serialization.to_state_dict(template), keep_empty_nodes=True)
    found = _leaves(stored)
    for path, leaf in _leaves(template).items():
        if path not in found or found[path].shape != leaf.shape:
            raise UserError(
                f"The checkpoint doesn't fit the model at {'/'.join(path)}. If the code or config.json was changed,"
                " change it back, or choose a new --workdir."
            )
        wanted[path] = np.asarray(found[path], leaf.dtype)
    return serialization.from_state_dict(template, traverse_util.unflatten_dict(wanted))


def _leaves(tree: Any) -> dict[tuple[str, ...], Any]:
    return traverse_util.flatten_dict(serialization.to_state_dict(tree))


@contextlib.contextmanager
def _blaming(checkpoint: Path) -> Iterator[None]:
    if not checkpoint.exists():
        raise DamagedError(f"The checkpoint {checkpoint} is missing.")
    try:
        yield
    except MemoryError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Ask its owner for access.") from error
    except Exception as error:  # Orbax and TensorStore raise errors of many kinds
        raise DamagedError(f"The checkpoint {checkpoint} is damaged ({first_line(error)}).") from error


def _checked_progress(checkpoint: Path, items: Sequence[str]) -> dict[str, Any]:
    """Raises unless it, and the files of these items, are as they were saved."""
    try:
        progress = json.loads((checkpoint / _PROGRESS).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"{_PROGRESS} is missing or cut short") from error
    if _is_version_1(progress):
        return progress
    try:
        progress = seals.unsealed(progress, _SEAL)
    except ValueError as error:
        raise ValueError(f"{_PROGRESS} differs from its checksum") from error
    saved = progress.pop("files")
    for item in items:
        found = _file_checksums(checkpoint / item)
        for name, checksum in saved[item].items():
            if found.get(name) != checksum:
                raise ValueError(f"{item}/{name} {'differs from its checksum' if name in found else 'is missing'}")
    return progress


def _is_version_1(progress: Mapping[str, Any]) -> bool:
    return "crc32" in progress


def _file_checksums(folder: Path) -> dict[str, int]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): zlib.crc32(path.read_bytes()) for path in paths}


def _array_checksum(tree: Any) -> int:
    crc = 0
    for path, leaf in sorted(_leaves(tree).items()):
        crc = zlib.crc32(np.ascontiguousarray(leaf).data, zlib.crc32("/".join(path).encode(), crc))
    return crc


def _checkpointer() -> ocp.Checkpointer:
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})  # other hosts take no part
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
