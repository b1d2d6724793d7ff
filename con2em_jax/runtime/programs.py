"""Compiled programs, shared between the runs of a process.

JAX knows a function by its identity, so each run would compile the same step again. `shared` knows it by its value.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from con2em_jax.runtime import console

MOST = 64  # programs that we hold on to; a run has about six
_OF_A_FEW_RUNS = 12

_kept: list[tuple[Any, Any]] = []  # keys and programs; not a dictionary, since a user's module need not be hashable


class Partial(functools.partial):
    """A partial function that, unlike a closure, equals another that was made from equal values."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Partial):
            return False
        return (self.func, self.args, self.keywords) == (other.func, other.args, other.keywords)

    def __hash__(self) -> int:
        return hash(self.func)


def shared(transform: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    """Returns `transform(function, **options)`, such as `jax.jit`, or what that gave before for an equal function.

    Methods count as equal if their objects are. So all that shapes a program must take part in that comparison.
    """
    value = (function.__func__, function.__self__) if inspect.ismethod(function) else function
    key = (transform, options, value)
    for kept_key, program in _kept:
        if kept_key == key:
            return program
    if _is_short_of_memory_maps():
        console.note("This process is running out of memory maps, so all that JAX has compiled in it is freed.")
        forget()
    program = transform(function, **options)
    _kept.append((key, program))
    del _kept[:-MOST]
    return program


def forget() -> None:
    """Frees all programs of the process. One that is still in use is compiled again, or read from the cache on disk."""
    _kept.clear()
    jax.clear_caches()


def forget_if_many() -> None:
    """Frees them if they are more than a few runs need. In a random search, each batch size has its own."""
    if len(_kept) > _OF_A_FEW_RUNS:
        forget()


def _is_short_of_memory_maps() -> bool:
    """Tells whether half of the maps that Linux allows are taken. A process that has none left crashes without a word.

    A CPU's program takes hundreds, and JAX can free one that `jax.pmap` compiled only together with all others.
    """
    try:
        allowed = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        return Path("/proc/self/maps").read_bytes().count(b"\n") > allowed // 2
    except OSError:  # another system
        return False
