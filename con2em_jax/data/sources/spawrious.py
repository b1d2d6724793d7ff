"""The six tasks of Spawrious, in which a dog's background gives away its breed in training, and misleads in the test.

Lynch, Dovonon, Kaddour and Silva, arXiv 2303.05470. All six draw on one folder, laid out as `PART/background/breed`,
where PART is 0 or 1. The domains are made up as in DomainBed.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from con2em_jax.base.errors import UserError
from con2em_jax.data.sources import folders
from con2em_jax.data.sources.catalog import BENCHMARKS
from con2em_jax.data.sources.examples import Collection, Example, of_files

_BREEDS = ("bulldog", "dachshund", "labrador", "corgi")
_OF_BREED = 3168  # pictures in each source domain
_CORRELATED = (0.97, 0.87)  # the share of them with the breed's own background, in each source of a one-to-one task


class _Backgrounds(NamedTuple):
    """The background of each of the `_BREEDS`. A one-to-one task fills up with one that all breeds share."""

    training: str
    test: str
    shared: str = ""


TASKS = {
    "spawrious_o2o_easy": _Backgrounds("desert jungle dirt snow", "dirt snow desert jungle", "beach"),
    "spawrious_o2o_medium": _Backgrounds("mountain beach dirt jungle", "jungle dirt beach snow", "desert"),
    "spawrious_o2o_hard": _Backgrounds("jungle mountain snow desert", "mountain snow desert jungle", "beach"),
    "spawrious_m2m_easy": _Backgrounds("desert mountain dirt jungle", "dirt jungle mountain desert"),
    "spawrious_m2m_medium": _Backgrounds("beach snow mountain desert", "desert mountain beach snow"),
    "spawrious_m2m_hard": _Backgrounds("dirt jungle snow beach", "snow beach dirt jungle"),
}


def find(name: str, root: Path) -> Collection | None:
    """Lists a task's examples, or returns None unless `root` is the folder or holds it."""
    benchmark = BENCHMARKS[name]
    folder = next((path for path in (root, root / benchmark.folder) if (path / "0/beach").is_dir()), None)
    if folder is None:
        return None
    examples = []
    for domain, breed, place, most in _cells(TASKS[name], *benchmark.domains):
        cell = folder / place / breed
        if not (cell.is_dir() and (pictures := folders.list_tree(cell, (".png", ".jpg", ".jpeg")).images)):
            raise UserError(f"{benchmark.title} needs the pictures in {cell}. Unpack the whole archive again.")
        for parts in sorted(pictures)[:most]:
            examples.append(Example("/".join((place, breed, *parts)), domain, breed, source=pictures[parts]))
    return of_files(examples, None, list(benchmark.domains), as_torchvision=True)


def _cells(task: _Backgrounds, target: str, *sources: str) -> Iterator[tuple[str, str, str, int | None]]:
    """Yields a domain, a breed, the folder `PART/background` that it draws on, and the most pictures that it takes."""
    training, test = task.training.split(), task.test.split()
    for group, source in enumerate(sources):
        for index, breed in enumerate(_BREEDS):
            if task.shared:
                correlated = int(_CORRELATED[group] * _OF_BREED)
                yield source, breed, f"{group}/{training[index]}", correlated
                yield source, breed, f"{group}/{task.shared}", _OF_BREED - correlated
                yield target, breed, f"{group}/{test[index]}", None
            else:
                swapped = index ^ group  # in the second group, the breeds of each pair trade backgrounds
                yield source, breed, f"0/{training[swapped]}", _OF_BREED
                yield target, breed, f"0/{test[swapped]}", None
