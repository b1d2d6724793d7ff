"""Keep a CPU step's scratch memory mapped from one step to the next."""

import ctypes
import os
import platform

# For each of glibc's settings: its number in <malloc.h>, and our value.
_SETTINGS = {
    "mmap_max": (-4, 0),  # take large blocks from the heap, where they can be reused
    "trim_threshold": (-1, -1),  # never shrink the heap
    "arena_max": (-8, 1),  # the arenas of other threads map each large block afresh
}


def keep_freed_memory() -> None:
    """Tells glibc to reuse the memory that this process frees, rather than return it to the system.

    XLA allocates a step's scratch memory anew at every step, and by default each of its pages then faults and is
    zeroed again. Call this before JAX starts its threads if possible. It lasts as long as the process, does nothing
    without glibc, and leaves alone any setting that the user made through `MALLOC_*` or `GLIBC_TUNABLES`.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    for name, (number, value) in _SETTINGS.items():
        if not _set_by_user(name):
            mallopt(number, value)


def _set_by_user(name: str) -> bool:
    variable = f"MALLOC_{name.upper()}"
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return variable in os.environ or f"{variable}_" in os.environ or f"glibc.malloc.{name}=" in tunables
