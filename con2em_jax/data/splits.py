"""The protocol's split: each domain 80/20, as DomainBed does it, and the domains into sources and targets."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from con2em_jax.data.dataset import Dataset
from con2em_jax.errors import UserError, unknown_name

HOLDOUT = 0.2


class Part(NamedTuple):
    """The 80% ("in") or the 20% ("out") of a domain."""

    domain: int
    name: str
    rows: np.ndarray
    labels: np.ndarray  # indices into `Splits.classes`


@dataclass(frozen=True)
class Splits:
    dataset: Dataset
    classes: list[str]  # those of the sources, which the model learns, then any that only a target has
    num_learned: int
    train: list[Part]  # the sources' in parts
    validation: list[Part]  # the sources' out parts, which select the step
    test: list[Part]  # the targets' in parts, which are reported
    oracle: list[Part]  # the targets' out parts, which are only recorded


def split_seed(trial: int, domain: int) -> int:
    return int(hashlib.md5(str((trial, domain)).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def split_rows(size: int, trial: int, domain: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the in part and of the out part. A domain of under five images still gives the out part one."""
    rows = np.arange(size)
    np.random.RandomState(split_seed(trial, domain)).shuffle(rows)
    cut = max(1, int(HOLDOUT * size))
    return rows[cut:], rows[:cut]


def find_targets(names: str, domains: Sequence[str]) -> list[int]:
    """The indices of `data.test_domains`, which is one name or several between commas."""
    names = unicodedata.normalize("NFC", names)
    wanted = [names] if names in domains else [name.strip() for name in names.split(",") if name.strip()]
    for name in wanted:
        if name not in domains:
            raise unknown_name("domain", name, domains)
    if set(wanted) == set(domains):
        raise UserError("data.test_domains names every domain. Leave at least one to train on.")
    return [index for index, domain in enumerate(domains) if domain in wanted]


def split(dataset: Dataset, targets: Sequence[int], trial: int) -> Splits:
    sources = [domain for domain in range(len(dataset.domains)) if domain not in targets]
    # The targets must not even decide the width of the head.
    learned = sorted({label for domain in sources for label in dataset.labels[domain]})
    if len(learned) < 2:
        raise UserError(
            f"The source domains have only one class, {dataset.classes[learned[0]]!r}."
            " data.root must be laid out as ROOT/domain/class/image."
        )
    order = learned + sorted(set(range(len(dataset.classes))) - set(learned))
    relabel = np.argsort(order).astype(np.int32)

    def parts(domains: Sequence[int], name: str) -> list[Part]:
        found = []
        for domain in domains:
            rows = split_rows(len(dataset.labels[domain]), trial, domain)[name == "out"]
            found.append(Part(domain, name, rows, relabel[np.asarray(dataset.labels[domain])[rows]]))
        return found

    return Splits(
        dataset,
        classes=[dataset.classes[label] for label in order],
        num_learned=len(learned),
        train=parts(sources, "in"),
        validation=parts(sources, "out"),
        test=parts(targets, "in"),
        oracle=parts(targets, "out"),
    )
