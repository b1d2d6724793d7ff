"""The catalogue of methods. `contract` says what a method is, and each has a file of its name."""

import importlib
import re
from pathlib import Path

from con2em_jax import user_code
from con2em_jax.errors import unknown_name
from con2em_jax.methods.contract import Method

METHODS = (
    *("con2em", "con2em_l", "erm", "mixup", "dann", "mldg", "groupdro", "irm", "arm", "vrex", "eqrm"),
    *("fish", "fishr", "coral", "mmd", "sagnet", "mixstyle", "rdm", "sagm", "pgrad", "tcri"),
)
_IMPORT = re.compile(r"^from con2em_jax\.(methods|con2em)\b\.?(\w*) import (\w+)", re.MULTILINE)


def find_method(name: str) -> Method:
    """A method of the catalogue, or the `METHOD` of a user's file."""
    if user_code.is_file(name):
        return user_code.definition(name, "METHOD", Method)
    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    return importlib.import_module(f"{__name__}.{name}").METHOD


def source_files(name: str) -> list[Path]:
    """A method's file, and those with mathematics that it imports from this package."""
    here = Path(__file__).parent
    files = [Path(name) if user_code.is_file(name) else here / f"{name}.py"]
    for file in files:  # the list grows as it is read
        for package, module, imported in _IMPORT.findall(file.read_text(encoding="utf-8", errors="replace")):
            found = here.parent / package / f"{module or imported}.py"
            if found.is_file() and found not in files and found.stem not in ("contract", "parts"):
                files.append(found)
    return files
