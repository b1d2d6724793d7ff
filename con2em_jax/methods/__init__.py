"""The catalogue of methods. `contract` says what a method is."""

import hashlib
import inspect
from pathlib import Path

from con2em_jax.errors import unknown_name
from con2em_jax.methods.con2em import CON2EM, CON2EM_L
from con2em_jax.methods.contract import Method
from con2em_jax.methods.erm import ERM

METHODS = {"con2em": CON2EM, "con2em_l": CON2EM_L, "erm": ERM}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    return METHODS[name]


def source_hash(method: Method) -> str:
    """The SHA-256 of a method's code, by which runs made with different versions of it can be told apart."""
    files = [Path(inspect.getfile(method.build))]
    for package in method.packages:
        files += sorted(Path(inspect.getfile(package)).parent.glob("*.py"))
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()
