"""Threads that read and decode files. Pillow and hashlib release the GIL."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from con2em_jax import console

T = TypeVar("T")
U = TypeVar("U")
_PIECE = 8  # images to a task


def count_workers(setting: int) -> int:
    """`data.workers`, which by default is one for each core of this process, up to 8."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return setting or min(cores, 8)


def each(function: Callable[[T], U], items: Iterable[T], description: str, workers: int) -> Iterator[U]:
    """Maps in order, with a progress bar. It runs only a little ahead, so few results wait in memory."""

    def piece(own: list[T]) -> list[U]:
        return [function(item) for item in own]

    queue, total = iter(items), len(items) if isinstance(items, Sized) else None
    with (
        ThreadPoolExecutor(workers) as pool,
        console.progress(None, description, total=total, unit="image") as bar,
    ):
        tasks = (pool.submit(piece, own) for own in iter(lambda: list(itertools.islice(queue, _PIECE)), []))
        running = collections.deque(itertools.islice(tasks, 2 * workers))
        while running:
            results = running.popleft().result()
            running.extend(itertools.islice(tasks, 1))
            bar.update(len(results))
            yield from results
