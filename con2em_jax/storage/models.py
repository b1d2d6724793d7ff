"""The folder of a solved model, as `fit` and `adapt` write it. docs/fit.md describes its files."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from con2em_jax.base import files, replacing
from con2em_jax.base.errors import UserError
from con2em_jax.runtime import locks
from con2em_jax.storage.formats import Content, Format
from con2em_jax.storage.layout import LOCK, SUMMARY

INDEX, ENCODER, HEAD = "model.json", "encoder.safetensors", "head.safetensors"
PROBE = "probe.safetensors"  # what a user's encoder made of some fixed pictures
UNADAPTED = "unadapted.safetensors"  # the head that `adapt` began with, and begins each round with
REHEARSED = ("as_it_is", "labelled")  # what a model keeps of its fit's rehearsal
_HARMLESS = ("*.log", "*.out", "*.err", f"*{files.PARTIAL}")
_CURE = "Copy it again, or run the `con2em fit` or `con2em adapt` that made it again."


def mark_of(*facts: Any) -> str:
    """A short name for the source of a model, which gives away none of the `facts` that it is made from."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _from_version_1(content: Content, folder: Path) -> Content:
    """Version 1 named no source, and kept nothing for a second round of `adapt`.

    Its rehearsal flattered labelling, so that is believed only where it showed harm.
    """
    rehearsal = None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        found = json.loads((folder / SUMMARY).read_bytes())["rehearsal"]
        if found["labelled"] < found["as_it_is"]:
            rehearsal = {key: found[key] for key in REHEARSED}
    adapted = content.get("adapted")
    if adapted:
        adapted = adapted | {"fit": None, "pictures": adapted["labelled"], "labels": {}, "shares": None, "asked": {}}
    added = {"source": mark_of(content.get("checksums")), "rehearsal": rehearsal, "adapted": adapted}
    return content | added | {"reading": content.get("reading", {}) | {"scales": []}}


FORMAT = Format("con2em-model", (_from_version_1,), sealed_since=2)


def is_model(folder: Path) -> bool:
    replacing.complete(folder)
    return (folder / INDEX).is_file()


@contextlib.contextmanager
def claim(folder: Path, flag: str) -> Iterator[Content | None]:
    """Creates and locks a folder that is new, or a model's. Gives that model's index, if it can be read."""
    if folder.is_file():
        raise UserError(f"{flag} must be a folder, and {folder} is a file.")
    replacing.complete(folder)
    names = sorted(path.name for path in folder.glob("[!.]*") if not any(map(path.match, _HARMLESS)))
    earlier = None
    with contextlib.suppress(OSError, ValueError):  # a damaged index is replaced, if the weights are there too
        earlier = FORMAT.read(folder / INDEX)
    if names and not (earlier or {ENCODER, HEAD} <= set(names)):
        raise UserError(
            f"{folder} holds other files, such as {names[0]!r}. They were left alone. Choose a new or empty {flag}."
        )
    with locks.alone(folder / LOCK, f"Another process is writing {folder}. Wait for it, or choose another {flag}."):
        yield earlier


def write(folder: Path, about: Mapping[str, Any], weights: Mapping[str, bytes], beside: replacing.Contents) -> None:
    """Replaces the index, the `weights` and the files `beside` them, all at once."""
    index = FORMAT.text({**about, "checksums": {name: zlib.crc32(content) for name, content in weights.items()}})
    changed = {  # an encoder is large, and seldom changes
        name: content
        for name, content in weights.items()
        if not ((folder / name).is_file() and (folder / name).read_bytes() == content)
    }
    replacing.replace_files(folder, {INDEX: index, **changed, **beside})


def read_index(folder: Path) -> Content:
    try:
        if (index := FORMAT.read(folder / INDEX)) is None:
            raise ValueError("it is not from con2em-jax")
    except (OSError, ValueError) as error:
        raise damaged(folder / INDEX, error) from error
    return index


def read_file(folder: Path, index: Content, name: str) -> bytes:
    with contextlib.suppress(OSError):
        content = (folder / name).read_bytes()
        if index["checksums"][name] == zlib.crc32(content):
            return content
    raise UserError(f"{folder / name} is missing or damaged. {_CURE}")


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read {path} ({error!r}). {_CURE}")
