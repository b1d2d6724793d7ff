"""The folder of a model, as `fit`, `adapt`, `combine` and `export` write it. docs/deploy.md describes its files.

Its index, `model.json`, holds the checksum of each of the model's files. Others, such as a report, lie beside them.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from con2em_jax.base import files, replacing
from con2em_jax.base.errors import UserError
from con2em_jax.config.defaults import SETTINGS, defaults, flatten, unflatten
from con2em_jax.runtime import locks
from con2em_jax.storage import checksums, old_models
from con2em_jax.storage.formats import Content, Format, LaterFormatError
from con2em_jax.storage.layout import LOCK, SUMMARY

INDEX = "model.json"
VARIABLES = "variables.safetensors"  # the weights, under Flax's names
TORCH_WEIGHTS = "model.safetensors"  # or under those of timm or transformers
FUNCTION = "model.jax"  # or inside a serialized function
CELLS, CORRECTION, ONNX = "cells.safetensors", "correction.safetensors", "model.onnx"
PROBE = "probe.safetensors"  # what the user's code made of some fixed pictures
REHEARSED = ("as_it_is", "labelled")  # what a model keeps of its fit's rehearsal

FORMAT = Format("con2em-model", (old_models.from_model_1, old_models.from_model_2), sealed_since=2)

_PRODUCTS = {"fit": "a fit", "adapt": "an adapted model", "combine": "a combination", "export": "an export"}
_SUMMARY_KEYS = {"fit": b'"fitness"', "adapt": b'"answers_after"'}  # which tell who made a model that lost its index
_HARMLESS = ("*.log", "*.out", "*.err", f"*{files.PARTIAL}")
_CURE = "Copy it again, or run the command that made it again."


class Origin(NamedTuple):
    """What is known of the making of a model. An export keeps only the `source`, the `rehearsal` and the `figures`."""

    config: ConfigDict
    data: Mapping[str, Any]  # its training data, as `Dataset.describe` gives it
    source: str | None = None  # a mark that it keeps when it is made again in its folder, and hands on to its exports
    rehearsal: Mapping[str, float] | None = None  # its fit's balanced accuracy on a held-out site, as in `REHEARSED`
    adapted: Mapping[str, Any] | None = None  # what `adapt` remembers of the site, for its next round
    command: str = "fit"  # or "train", "adapt", "combine" or "export"
    record: Mapping[str, Any] = {}  # its figures on the validation images, if it was scored outside a run
    figures: Mapping[str, Any] = {}  # for its card: "claims" as sentences, and any "interval" of its accuracy at a site

    @classmethod
    def read(cls, folder: Path) -> "Origin":
        """Returns the origin of the model that is stored in `folder`, without reading its weights."""
        index = read_index(folder)
        try:
            config = unflatten(defaults(SETTINGS) | flatten(index["config"]))
            return cls(**{field: index[field] for field in cls._fields if field in index} | {"config": config})
        except (LookupError, TypeError, AttributeError) as error:
            raise damaged(folder / INDEX, error) from error


def mark_of(*facts: Any) -> str:
    """Returns a short name for the source of a model, which gives away none of the `facts` that it is made from."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def is_model(folder: Path) -> bool:
    """Tells whether `folder` has a model's index. It first completes a replacement that was interrupted."""
    replacing.complete(folder)
    return _index_path(folder).is_file()


def read_index(folder: Path) -> Content:
    """Returns the model's index, as the current format has it."""
    path = _index_path(folder)
    try:
        index = FORMAT.read(path) if path.name == INDEX else old_models.read_export(folder)
        if index is None:
            raise ValueError("it is not from con2em-jax")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise damaged(path, error) from error
    return index


def read_file(folder: Path, index: Content, name: str) -> bytes:
    """Returns one of the model's files. Raises unless it is as it was written, as far as the index can tell."""
    path, checksum = folder / name, index["checksums"][name]
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if checksum is None or checksum == checksums.of_bytes(content):
            return content
    raise UserError(f"{path} is missing or damaged. {_CURE}")


def read_tensors(folder: Path, index: Content, name: str) -> dict[str, np.ndarray] | None:
    """Returns the tensors in one of the model's files, or None if the model was stored without that file."""

    def read(stored_name: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(read_file(folder, index, stored_name))

    return read(name) if name in index["checksums"] else old_models.regrouped(name, index, read)


def as_safetensors(tensors: Mapping[str, Any]) -> bytes:
    """Returns the content of a file that holds these tensors."""
    contiguous = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata={"format": "pt"})


def damaged(path: Path, error: Exception) -> UserError:
    """Returns the error for a part of a model that can't be understood."""
    return UserError(f"Cannot read {path} ({error!r}). {_CURE}")


@contextlib.contextmanager
def claim(folder: Path, command: str, beside: Sequence[str] = ()) -> Iterator[Origin | None]:
    """Creates and locks the folder that `command` will write, and gives the origin of any model that is there.

    It refuses another command's model, and a folder without a model that holds more than the patterns `beside`.
    """
    flag = "--workdir" if command == "fit" else "--out"
    _replaceable(folder, command, beside, flag)  # first, so that a folder of other files gets no lock file
    with locks.alone(folder / LOCK, f"Another process is writing {folder}. Wait for it, or choose another {flag}."):
        yield Origin.read(folder) if _replaceable(folder, command, beside, flag) else None


def write(folder: Path, about: Content, contents: Mapping[str, bytes], beside: replacing.Contents) -> None:
    """Replaces any earlier model by the index `about`, its `contents` and the files `beside` it, all at once."""
    earlier = _sound_index(folder)
    outdated = {_index_path(folder).name, *(Path(name).name for name in earlier["checksums"])} if earlier else set()
    if earlier and (taken := sorted(name for name in {INDEX, *contents} - outdated if (folder / name).exists())):
        raise UserError(f"{folder / taken[0]} is not the model's, and was left alone. Move it, or write elsewhere.")
    index = FORMAT.text({**about, "checksums": {name: checksums.of_bytes(data) for name, data in contents.items()}})
    replacing.replace_files(folder, {**dict.fromkeys(outdated), **contents, INDEX: index, **beside})


def _replaceable(folder: Path, command: str, beside: Sequence[str], flag: str) -> Content | None:
    if folder.is_file():
        raise UserError(f"{flag} must be a folder, and {folder} is a file.")
    if index := _sound_index(folder):
        if index["command"] != command:
            product = _PRODUCTS[index["command"]]
            raise UserError(f"{folder} holds {product}, which was left alone. Choose another {flag}.")
        return index
    names = sorted(path.name for path in folder.glob("[!.]*") if not any(map(path.match, (*_HARMLESS, *beside))))
    has_lost_index = _has_summary_of(folder, command) and {VARIABLES, old_models.HEAD} & {*names}
    if names and not has_lost_index:
        raise UserError(
            f"{folder} holds other files, such as {names[0]!r}. They were left alone. Choose a new or empty {flag}."
        )
    return None


def _has_summary_of(folder: Path, command: str) -> bool:
    key, summary = _SUMMARY_KEYS.get(command), folder / SUMMARY
    return key is not None and summary.is_file() and key in summary.read_bytes()


def _index_path(folder: Path) -> Path:
    """Both names are common, so either file may be the user's beside ours."""
    index, old_index = folder / INDEX, folder / old_models.EXPORT_INDEX
    if old_index.is_file() and not (index.is_file() and FORMAT.name.encode() in index.read_bytes()):
        return old_index
    return index


def _sound_index(folder: Path) -> Content | None:
    """Returns None if the index is missing, damaged or another program's. One of a later release raises."""
    try:
        return read_index(folder) if is_model(folder) else None
    except LaterFormatError:
        raise
    except UserError:
        return None
