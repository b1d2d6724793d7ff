"""`config.json`: what a run is, and whether another command means the same run."""

import hashlib
import importlib.metadata
import json
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import con2em_jax
from con2em_jax import config as configs
from con2em_jax import console, files, user_code
from con2em_jax.errors import UserError
from con2em_jax.methods import find_method, source_files
from con2em_jax.settings import FREE_SETTINGS
from con2em_jax.storage.layout import CONFIG, FORMAT, VERSION

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorflow-datasets", "grain", "numpy", "pillow")


@dataclass(frozen=True)
class Identity:
    config: ConfigDict
    classes: list[str]  # in the order of the model's outputs
    data: dict[str, Any]  # as `Dataset.describe` gives it
    weights_sha256: str | None
    method_sha256: str  # see `code_hash`
    own_predictor: bool  # whether predicting takes the method's code

    def warn_of_other_code(self, config: ConfigDict) -> None:
        if self.method_sha256 != code_hash(config):
            names = [config.method.name, *filter(user_code.is_file, [config.model.backbone])]
            console.warn(f"the code of {' or '.join(names)} has changed since this run began.")

    def write(self, workdir: Path) -> None:
        versions = {"con2em-jax": con2em_jax.__version__, "python": platform.python_version()}
        content = {
            "format": FORMAT,
            "format_version": VERSION,
            "config": self.config.to_dict(),
            "classes": self.classes,
            "data": self.data,
            "weights": {"name": self.config.model.weights, "sha256": self.weights_sha256},
            "method_title": find_method(self.config.method.name).title,
            "method_sha256": self.method_sha256,
            "own_predictor": self.own_predictor,
            "versions": versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }
        files.write_atomically(workdir / CONFIG, json.dumps(content, indent=2) + "\n")

    @classmethod
    def read(cls, workdir: Path) -> "Identity":
        path = workdir / CONFIG
        if not path.is_file():
            raise UserError(f"{workdir} is not a work directory: it has no {CONFIG}. Give the --workdir of a run.")
        try:
            content = json.loads(path.read_bytes())
            if content.get("format") != FORMAT:
                raise UserError(f"{path} is not from con2em-jax. Choose another --workdir.")
            if content["format_version"] != VERSION:
                raise UserError(
                    f"{workdir} has format version {content['format_version']!r}, and this release reads only"
                    f" version {VERSION}. Upgrade con2em-jax."
                )
            config = configs.validate(ConfigDict(content["config"]), stored=True)
            hashes = content["weights"]["sha256"], content["method_sha256"]
            return cls(config, content["classes"], content["data"], *hashes, content.get("own_predictor", False))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot read {path}: {error!r}. Restore it, or choose another --workdir.") from error


def code_hash(config: ConfigDict) -> str:
    """The SHA-256 of the method's source, and of the encoder's if it is the user's."""
    paths = source_files(config.method.name) + [
        Path(name) for name in [config.model.backbone] if user_code.is_file(name)
    ]
    return hashlib.sha256(b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in paths)).hexdigest()


def config_differences(stored: ConfigDict, given: ConfigDict, reached: int) -> list[str]:
    """A line for each setting that stops `given` from continuing the run of `stored`, which is at step `reached`."""
    was, now = configs.flatten(stored), configs.flatten(given)
    for values in (was, now):
        names = sorted({name.strip() for name in values["data.test_domains"].split(",")} - {""})
        values["data.test_domains"] = ",".join(names)
        values |= {key: Path(values[key]).name for key in configs.CODE_SETTINGS}  # a user's file may have moved
    free = FREE_SETTINGS | ({"train.steps"} if given.train.steps >= reached else set())
    return [
        f"{key}: was {was[key]!r}, now {now[key]!r}" for key in was if key in now.keys() - free and was[key] != now[key]
    ]


def data_differences(stored: dict[str, Any], found: dict[str, Any]) -> list[str]:
    """The same for two results of `Dataset.describe`."""
    if stored["fingerprint"] == found["fingerprint"]:
        return []
    was, now = stored["images"], found["images"]
    return [
        f"data: images in {domain!r}: was {was.get(domain, 0)}, now {now.get(domain, 0)}"
        for domain in was | now
        if was.get(domain) != now.get(domain)
    ] or ["data: as many images in each domain, but with other names, labels or content"]
