"""Runs a Python file that the user has named: a config, a sweep, a method, an encoder or an augmentation."""

import contextlib
import functools
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.config import neighbours

T = TypeVar("T")
_run_once = functools.cache(neighbours.run)


def is_file(name: str) -> bool:
    """Tells whether the name of a method or a backbone stands for a user's file rather than one of ours."""
    return name.endswith(".py")


def definitions(file: files.PathLike, purpose: str, anew: bool = False) -> dict[str, Any]:
    """Returns all that a file defines. It runs again only if it or a neighbour has changed, or with `anew`."""
    path = files.absolute(file)
    try:
        sources = neighbours.read(path)
    except OSError as error:
        name = file if error.filename == str(path) else error.filename
        raise UserError(f"Cannot read {name}: {error.strerror}. Give the file that defines {purpose}.") from None
    with blaming(path):
        return neighbours.run(sources) if anew else _run_once(sources)


def definition(file: str, name: str, kind: type[T]) -> T:
    """Returns the value of `name` in a file, and checks its type."""
    found = definitions(file, name).get(name)
    if not isinstance(found, kind):
        raise UserError(f"{file} must define {name}, as an instance of {kind.__name__}.")
    return found


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns an error in the block into one that names the line where it arose, of `path` or a neighbour."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        where = f"{frame.filename}, line {frame.lineno}" if (frame := last_line(error, path)) else path
        raise UserError(f"{where}: {type(error).__name__}: {error}") from error


def last_line(error: BaseException, path: Path) -> traceback.FrameSummary | None:
    """Returns the innermost frame of the error that lies in `path` or a neighbour."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        is_neighbour = frame.f_globals.get("__name__", "").startswith(neighbours.PACKAGE)
        if is_neighbour or frame.f_code.co_filename == str(path):
            return traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None


def named_again(key: str, stored: str, given: files.PathLike | None, needed: bool) -> str:
    """Returns the name to use for a stored `key`. It is that of a file to run only if the caller has `given` one."""
    if given is None:
        if needed and is_file(stored):
            raise UserError(
                f"This model needs the code in {stored!r}, and a work directory can't make us run a file."
                f" If you trust it, name it: --config.{key}=FILE."
            )
        return stored
    given = os.fspath(given)
    if given != stored and not (is_file(given) and is_file(stored)):
        raise UserError(f"This run's {key} is {stored!r}, not {given!r}.")
    return str(files.absolute(given)) if is_file(given) else given
