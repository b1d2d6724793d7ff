"""Finds what a person should know of a data set and its split before trusting a figure from it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from con2em_jax.data.images import remarks
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.data.pipeline.groups import is_named
from con2em_jax.data.pipeline.splits import Splits, places_of
from con2em_jax.data.sources.catalog import Benchmark
from con2em_jax.data.sources.examples import Account
from con2em_jax.data.sources.names import gathered, is_placeholder, split_named

TINY_CELL, TINY_VALIDATION = 5, 10  # fewer images than these
_UNLEARNED = "No site that is learned from has these classes, so their images count as mistakes"
# What is left out while the files are listed, by kind: a noun, and what follows it.
LEFT_OUT = {
    "no_class": ("image", "outside the class folders"),
    "masks": ("file", "like a mask"),
    "lone_sites": ("image", "alone at a site"),
    "no_site": ("image", "without a site"),
    "unlabelled": ("image", "without a label"),
    "several_labels": ("image", "with several labels"),
    "missing_files": ("row", "whose file is missing"),
    "no_images": ("folder", "without an image"),
    "unlisted": ("image", "that no label file lists"),
    "repeats": ("row", "repeating an earlier one"),
}
_HARMLESS = ("unlisted", "repeats")


class Finding(NamedTuple):
    """One kind of doubt about the data, with all its cases."""

    kind: str
    message: str
    cases: list[str]
    pictures: Sequence[Sequence[Place]] = ()  # for each case, if it is about pictures


def check(splits: Splits, benchmark: Benchmark | None) -> list[Finding]:
    """Returns the findings on a data set and its split, gravest first."""
    dataset = splits.dataset
    found = [
        *_files(dataset),
        *_pictures(splits),
        _unscored(splits),
        *(() if splits.official_metric else _groups(splits)),  # WILDS's are there to be scored, not split by
        *_sites(splits),
        *_classes(splits),
    ]
    if benchmark:
        message = f"This is not the published {benchmark.title}, so its splits and figures don't compare"
        found.insert(0, Finding("counts", message, benchmark.differences(dataset.sizes, len(dataset.spellings))))
    return [finding for finding in found if finding.cases]


def left_out(account: Account | None) -> list[Finding]:
    """Returns the findings on what never reached the data set."""
    found = account.left_out if account else {}
    return [
        Finding(kind, f"Left out and unused: each {noun} {which}", found[kind])
        for kind, (noun, which) in LEFT_OUT.items()
        if kind in found and kind not in _HARMLESS
    ]


def check_new_sites(sites: Splits, seen: Collection[Place]) -> list[Finding]:
    """Returns the findings on images that are only scored, by a model that has `seen` these or their like."""
    dataset = sites.dataset
    leaks = [dataset.paths[domain][row] for domain, row in sorted(places_of(sites.test)) if (domain, row) in seen]
    found = [
        *_files(dataset),
        Finding("leak", "The model has learned from these pictures or their groups, so they are no test", leaks),
        _unscored(sites),
        Finding("target_classes", _UNLEARNED, sites.classes[sites.num_learned :]),
    ]
    return [finding for finding in found if finding.cases]


def count_cells(dataset: Dataset) -> np.ndarray:
    """Counts the images, [domains, classes]."""
    return np.array([np.bincount(labels, minlength=len(dataset.spellings)) for labels in dataset.labels])


def _files(dataset: Dataset) -> Iterator[Finding]:
    """Finds the files that can't be read, and the pictures that lost their contrast or of which a part is unused."""
    cases = [f"{path}: {reason}" for path, reason in dataset.unreadable]
    yield Finding("unreadable", "Files that can't be read are left out", cases)
    made = [(site, row, remark) for site, row in dataset.places for remark in dataset.pictures[site][row].remarks]
    for kind, message in remarks.MESSAGES.items():
        of_kind = {(site, row): remark for site, row, remark in made if remark.kind == kind}
        cases = [remark.about(dataset.paths[site][row]) for (site, row), remark in of_kind.items()]
        yield Finding(kind, message, cases, [[place] for place in of_kind])


def _unscored(splits: Splits) -> Finding:
    paths = [splits.dataset.paths[domain][row] for domain, row in splits.unscored]
    return Finding("unscored", "Left out of the scores, since the model learns from the same shot or group", paths)


def _pictures(splits: Splits) -> Iterator[Finding]:
    dataset, roles = splits.dataset, _roles(splits)
    copies = list(_repeated(dataset, dataset.digests).values())
    # The copies among the lookalikes have findings of their own.
    alike = [members for members in dataset.lookalikes if len({dataset.digests[d][row] for d, row in members}) > 1]

    def finding(kind: str, message: str, sets: list[list[Place]], side: Callable[[int, int], object]) -> Finding:
        """Names the sets that have members on two sides, with one of each first. A side of None doesn't count."""
        shown = []
        for members in sets:
            sides = {side(*place): place for place in reversed(members)}
            if len(firsts := sorted(place for name, place in sides.items() if name is not None)) > 1:
                shown.append(list(dict.fromkeys([*firsts, *members])))
        return Finding(kind, message, [_name(dataset, members) for members in shown], shown)

    def is_target(domain: int, row: int) -> bool | None:
        return None if roles[domain][row] == "unused" else roles[domain][row] == "target"

    def part(domain: int, row: int) -> str | None:
        return roles[domain][row] if roles[domain][row] in ("training", "validation") else None

    yield finding("leak", "Leak: the same picture is at a training site and at a held-out one", copies, is_target)
    yield finding(
        "near_leak", "Possible leak: near-duplicates are at a training site and a held-out one", alike, is_target
    )
    yield finding("duplicates", "The same picture is at several sites", copies, lambda domain, row: domain)
    yield finding("labels", "The same picture has several labels", copies, lambda d, row: dataset.labels[d][row])
    flatters = "in training and in validation, which flatters validation"
    yield finding("split_duplicates", f"The same picture is {flatters}", copies, part)
    yield finding("split_near_duplicates", f"Near-duplicates are {flatters} (groups keep them together)", alike, part)


def _groups(splits: Splits) -> Iterator[Finding]:
    dataset, roles = splits.dataset, _roles(splits)
    leaking, spanning, divided = [], [], []
    for name, members in _repeated(dataset, dataset.groups).items():
        if not is_named(name):
            continue
        domains, sides = sorted({d for d, _ in members}), {roles[d][row] for d, row in members}
        case = f"{name}: {', '.join(dataset.domains[domain] for domain in domains)}"
        if "target" in sides and sides & {"training", "validation"}:
            leaking.append(case)
        elif len(domains) > 1:
            spanning.append(case)
        if {"training", "validation"} <= sides:
            divided.append(case)
    yield Finding("group_leak", "Leak: groups span a training site and a held-out one", leaking)
    yield Finding("group_sites", "Groups span sites, so holding one site out would leak them", spanning)
    yield Finding("group_split", "Groups are in training and in validation, which flatters validation", divided)
    examples = [example for site in dataset.examples for example in site]
    if any(is_named(example.group) for example in examples):
        ungrouped = [example.path for example in examples if not example.group]
        yield Finding("ungrouped", "Images without a group are split singly", ungrouped)


def _sites(splits: Splits) -> Iterator[Finding]:
    domains = splits.dataset.domains
    lone = [domains[part.domain] for part in splits.train] if len(splits.train) == 1 else []
    yield Finding("one_source", "There is one site to learn from, so nothing shows the model how sites differ", lone)
    like_splits = [name for name in domains if split_named(name)]
    yield Finding("split_sites", "Sites are named like splits. If they are, no figure is about a new site", like_splits)
    sites_with = (count_cells(splits.dataset) > 0).sum(axis=0)
    apart = list(domains) if len(domains) > 1 and sites_with.max() == 1 else []
    yield Finding("no_shared_class", "No two sites share a class, so the sites or the classes may be mistaken", apart)
    small = [
        f"{domains[part.domain]}: {len(part.rows)} for {role}"
        for role, parts in (("validation", splits.validation), ("test", splits.test))
        for part in parts
        if len(part.rows) < TINY_VALIDATION
    ]
    yield Finding(
        "tiny_sites", f"Sites are scored on under {TINY_VALIDATION} images, so their figures are noise", small
    )


def _classes(splits: Splits) -> Iterator[Finding]:
    dataset, counts, learned = splits.dataset, count_cells(splits.dataset), splits.classes[: splits.num_learned]
    yield Finding("target_classes", _UNLEARNED, splits.classes[splits.num_learned :])
    for kind, parts in (("training", splits.train), ("validation", splits.validation)):
        present = set(np.concatenate([part.labels for part in parts]).tolist())
        absent = [name for label, name in enumerate(learned) if label not in present]
        yield Finding(f"no_{kind}_images", f"The split leaves these classes no {kind} image", absent)

    classes = dataset.classes
    cells = [(f"{dataset.domains[domain]}/{classes[label]}", n) for (domain, label), n in np.ndenumerate(counts)]
    yield Finding("missing_classes", "Sites lack classes", [cell for cell, n in cells if n == 0])
    tiny = [f"{cell}: {n}" for cell, n in cells if 0 < n < TINY_CELL]
    yield Finding("tiny_cells", f"Cells have under {TINY_CELL} images", tiny)
    merged = [" = ".join(spelt) for spelt in dataset.spellings if len(spelt) > 1]
    yield Finding("spellings", "Names that differ only in letter case are one class", merged)
    alike = [*_alike(dataset.domains), *_alike(classes)]
    yield Finding(
        "similar_names", "Names that differ only in punctuation are kept apart. If they are one, rename", alike
    )
    placeholders = [name for name in classes if is_placeholder(name)]
    yield Finding(
        "placeholders",
        "Classes look like a missing label. To leave one out, empty its cells or remove its folder",
        placeholders,
    )


def _alike(names: Sequence[str]) -> list[str]:
    """Finds names such as "red_fox, red fox". A leading sign is no punctuation: -1 is not 1."""
    sets = gathered(names, lambda name: re.sub(r"(?<=\D)[-_.,\s]+", "", name.casefold()))
    return [", ".join(alike) for alike in sets.values() if len(alike) > 1]


def _roles(splits: Splits) -> list[np.ndarray]:
    """Gives each example, by [domain][row], its role: "training", "validation", "target" or "unused"."""
    roles = [np.full(size, "unused", object) for size in splits.dataset.sizes.values()]
    for part in splits.test:
        roles[part.domain][:] = "target"
    for role, parts in (("training", splits.train), ("validation", splits.validation)):
        for part in parts:
            roles[part.domain][part.rows] = role
    return roles


def _repeated(dataset: Dataset, column: list[list[str]]) -> dict[str, list[Place]]:
    """Returns the places of each value that a column has more than once, other than the empty one."""
    places = gathered(dataset.places, lambda place: column[place[0]][place[1]])
    return {key: members for key, members in places.items() if key and len(members) > 1}


def _name(dataset: Dataset, members: Sequence[Place]) -> str:
    more = f" and {len(members) - 4} more" if len(members) > 4 else ""
    return ", ".join(dataset.paths[domain][row] for domain, row in members[:4]) + more
