"""The protocol's split: each domain in two, as DomainBed does it, and the domains into sources and targets."""

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.data.pipeline.copies import copies_across_sites
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.data.pipeline.groups import bursts_at, group_bursts, group_by_pattern, is_named
from con2em_jax.data.sources import names
from con2em_jax.data.sources.catalog import OOD_TEST, OOD_VALIDATION

HOLDOUT = SETTINGS["data.holdout"].default


@dataclass(frozen=True)
class Part:
    """The held-out share of a domain ("out"), or the rest of it ("in")."""

    domain: int
    name: str
    rows: np.ndarray
    labels: np.ndarray  # indices into `Splits.classes`

    @functools.cached_property
    def by_class(self) -> list[np.ndarray]:
        """Returns the indices into `rows` of each class that the part has."""
        return [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]

    def without(self, places: Collection[Place]) -> "Part":
        """Returns the part without the examples at these places, or the whole part if it has no others."""
        is_kept = np.array([(self.domain, row) not in places for row in self.rows.tolist()])
        return Part(self.domain, self.name, self.rows[is_kept], self.labels[is_kept]) if is_kept.any() else self


@dataclass(frozen=True)
class Splits:
    """A data set, divided into the parts on which a model is trained, selected and tested."""

    dataset: Dataset
    classes: list[str]  # those of the sources, which the model learns, then any that only a target has
    num_learned: int
    train: list[Part]  # the sources' in parts
    validation: list[Part]  # the sources' out parts, which select the step
    test: list[Part]  # the targets' in parts, which are reported
    oracle: list[Part]  # the targets' out parts, which are only recorded
    official_metric: str = ""  # if the split is a benchmark's own, whose validation part is a domain apart
    unscored: Sequence[Place] = ()  # taken out of the scored parts, since the model has seen their shot or their group


def places_of(parts: Iterable[Part]) -> set[Place]:
    """Returns the places of all examples in these parts."""
    return {(part.domain, row) for part in parts for row in part.rows.tolist()}


def domainbed_seed(*parts: int | str) -> int:
    """Returns the seed that DomainBed derives from these values, as for a domain's split from (trial, domain)."""
    return int(hashlib.md5(str(parts).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def split_rows(size: int, trial: int, domain: int, holdout: float = HOLDOUT) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of the in part and of the out part. However small the domain, the out part gets one."""
    rows = np.arange(size)
    np.random.RandomState(domainbed_seed(trial, domain)).shuffle(rows)
    cut = max(1, int(holdout * size))
    return rows[cut:], rows[:cut]


def split_groups(
    groups: Sequence[str], trial: int, domain: int, held_out: dict[Any, bool], holdout: float = HOLDOUT
) -> tuple[np.ndarray, np.ndarray]:
    """Does what `split_rows` does for rows in groups, which stay whole. Without groups the two agree.

    The groups, of which there must be two or more, are shuffled. Each goes to the out part if that brings it closer to
    its share of the rows. `held_out` says whether earlier domains put a group in their out part. It is followed unless
    that leaves a part empty, and is updated.
    """
    if not any(groups):
        return split_rows(len(groups), trial, domain, holdout)
    members: dict[str | int, list[int]] = names.gathered(range(len(groups)), lambda row: groups[row] or row)
    keys = list(members)
    shuffled = [keys[index] for index in np.random.RandomState(domainbed_seed(trial, domain)).permutation(len(keys))]
    wanted = max(1, int(holdout * len(groups)))

    def choose(free: list[str | int], out: set[str | int]) -> set[str | int]:
        size = sum(len(members[name]) for name in out)
        for name in free:
            if len(out) < len(keys) - 1 and abs(size + len(members[name]) - wanted) < abs(size - wanted):
                out.add(name)
                size += len(members[name])
        if free and not out:
            out.add(min(free, key=lambda name: len(members[name])))
        return out

    undecided = [name for name in shuffled if name not in held_out]
    out = choose(undecided, {name for name in shuffled if held_out.get(name)})
    if len(out) in (0, len(keys)):
        out = choose(shuffled, set())
    held_out |= {name: name in out for name in undecided if isinstance(name, str)}
    inside = [row for name in shuffled if name not in out for row in members[name]]
    outside = [row for name in shuffled if name in out for row in members[name]]
    return np.array(inside), np.array(outside)


def split(
    dataset: Dataset,
    targets: Sequence[int],
    trial: int,
    group_pattern: str = "",
    holdout: float = HOLDOUT,
    minds_repeats: bool = False,
) -> Splits:
    """Makes DomainBed's split, but keeps groups whole. With `minds_repeats`, no repeat of a learned shot is scored."""
    dataset = group_by_pattern(dataset, group_pattern)
    if minds_repeats:
        dataset = group_bursts(dataset)
    sources = [domain for domain in range(len(dataset.domains)) if domain not in targets]
    classes, num_learned, relabel = _classes(dataset, sources)

    parts: dict[tuple[int, str], Part] = {}
    held_out: dict[str, bool] = {}  # by group. The sources come first, so no target has a say in their split.
    for domain in [*sources, *targets]:
        sides = _divide(dataset, domain, domain in targets, trial, held_out, holdout)
        labels = relabel[dataset.labels[domain]]
        for name, rows in zip(("in", "out"), sides, strict=True):
            parts[domain, name] = Part(domain, name, rows, labels[rows])

    splits = Splits(
        dataset,
        classes,
        num_learned,
        train=[parts[domain, "in"] for domain in sources],
        validation=[parts[domain, "out"] for domain in sources],
        test=[parts[domain, "in"] for domain in targets],
        oracle=[parts[domain, "out"] for domain in targets],
    )
    return _without_repeats(splits) if minds_repeats else splits


def official_split(dataset: Dataset, metric: str) -> Splits:
    """Makes the split of WILDS: the sources train whole, one further domain validates, and one tests."""
    validation, test = map(dataset.domains.index, (OOD_VALIDATION, OOD_TEST))
    sources = [domain for domain in range(len(dataset.domains)) if domain not in (validation, test)]
    classes, num_learned, relabel = _classes(dataset, sources)

    def whole(domain: int, name: str) -> Part:
        labels = relabel[dataset.labels[domain]]
        rows = np.random.RandomState(domain).permutation(len(labels))  # a part's first rows are its sample
        return Part(domain, name, rows, labels[rows])

    train = [whole(domain, "in") for domain in sources]
    return Splits(dataset, classes, num_learned, train, [whole(validation, "out")], [whole(test, "in")], [], metric)


def unsplit(dataset: Dataset, learned: Sequence[str]) -> Splits:
    """Makes `dataset` a test for a model with these classes, matched by name in any letter case and spacing.

    It is all of the images, or of a given split those for testing.
    """
    known = set(map(names.folded, learned))
    classes = [*learned, *(name for name in dataset.classes if names.folded(name) not in known)]
    if len(classes) == len(learned) + len(dataset.classes):
        raise UserError(
            f"None of the classes {', '.join(dataset.classes[:10])} is one of the model's: {', '.join(learned)}."
            " Name them as in training."
        )
    exact = {name.casefold(): index for index, name in enumerate(classes)}  # a released model may tell "a b" from "ab"
    alike = {names.folded(name): index for index, name in enumerate(classes)}
    relabel = np.array([exact.get(name.casefold(), alike[names.folded(name)]) for name in dataset.classes], np.int32)

    test = []
    for domain, labels in enumerate(dataset.labels):
        rows = dataset.rows_given_as(names.TEST, domain) if dataset.has_given_split else np.arange(len(labels))
        if len(rows):
            test.append(Part(domain, "in", rows, relabel[labels][rows]))
    if not test:
        raise UserError("The given split has no test images. Leave data.given_split out to score all images.")
    return Splits(dataset, classes, len(learned), train=[], validation=[], test=test, oracle=[])


def without_seen(sites: Splits, seen: Collection[Place]) -> Splits:
    """Returns new `sites` without the pictures that a model has `seen`.

    A site that has no others stays whole, for whoever wants to know how well the model fits its training pictures.
    """
    test = [part.without(seen) for part in sites.test]
    unscored = sorted(places_of(sites.test) - places_of(test))
    return dataclasses.replace(sites, test=test, unscored=[*sites.unscored, *unscored])


def in_groups_of_training(new: Dataset, run: Splits) -> set[Place]:
    """Returns the pictures of `new` whose group has the name of one that the `run` trained or validated on."""
    known = {run.dataset.groups[domain][row] for domain, row in places_of(run.train + run.validation)}
    known = set(filter(is_named, known))
    return {(domain, row) for domain, row in new.places if new.groups[domain][row] in known}


def _without_repeats(splits: Splits) -> Splits:
    """Groups keep most repeats on one side. This takes out the rest: those across sites, or across a given split."""
    dataset = splits.dataset

    def repeats_of(known: Sequence[Part], scored: Sequence[Part]) -> set[Place]:
        """Only the domains of these parts are looked at, so that no target has a say in validation."""
        domains = {part.domain for part in (*known, *scored)}
        rows = [np.arange(size if domain in domains else 0) for domain, size in enumerate(dataset.sizes.values())]
        shots = [[(domain, row) for row in burst] for domain in domains for burst in bursts_at(dataset, domain)]
        shots += copies_across_sites(dataset, rows)
        seen = places_of(known)
        return {place for shot in shots if not seen.isdisjoint(shot) for place in shot}

    learned = repeats_of(splits.train, splits.validation)
    seen = repeats_of(splits.train + splits.validation, splits.test) if splits.test else set()
    for part in splits.test:
        if places_of([part]) <= seen:
            raise UserError(
                f"The pictures of {dataset.domains[part.domain]!r} are in the source sites too, so it can't test"
                " a model. Remove the copies, or hold out another site."
            )
    validation = [part.without(learned) for part in splits.validation]
    test, oracle = ([part.without(seen) for part in parts] for parts in (splits.test, splits.oracle))

    # Where every group of a target is in the sources, the sites most likely just number their groups alike.
    acquainted = in_groups_of_training(dataset, splits)
    test, oracle = ([part.without(acquainted) for part in parts] for parts in (test, oracle))

    unscored = places_of(splits.validation + splits.test + splits.oracle) - places_of(validation + test + oracle)
    return dataclasses.replace(splits, validation=validation, test=test, oracle=oracle, unscored=sorted(unscored))


def _classes(dataset: Dataset, sources: Sequence[int]) -> tuple[list[str], int, np.ndarray]:
    """Returns `Splits.classes`, how many of them are learned, and the index there of each class of the data set."""
    # The targets must not even decide the width of the head.
    learned = sorted({label for domain in sources for label in dataset.labels[domain]})
    if len(learned) < 2:
        raise UserError(
            f"The sites to learn from have only one class, {dataset.classes[learned[0]]!r}."
            " Lay the images out as ROOT/site/class/image, or say what is what with --layout or --columns."
        )
    order = learned + sorted({label for labels in dataset.labels for label in labels} - set(learned))
    classes, relabel = dataset.classes, np.zeros(len(dataset.classes), np.int32)
    relabel[order] = range(len(order))
    return [classes[label] for label in order], len(learned), relabel


def _divide(
    dataset: Dataset, domain: int, is_target: bool, trial: int, held_out: dict[str, bool], holdout: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a domain's in and out rows. A source's given test rows are in neither, so they stay fit for `eval`."""
    name, rows = dataset.domains[domain], np.arange(len(dataset.examples[domain]))
    if dataset.has_given_split and not is_target:
        rows = dataset.rows_given_as(names.TRAINING, domain)
        if not len(rows):
            raise UserError(
                f"The data's own split has no training image of {name!r}. Leave data.given_split"
                " out, or in `con2em train` hold that site out with data.test_domains."
            )
        if len(validation := dataset.rows_given_as(names.VALIDATION, domain)):
            return rows, validation

    groups = [dataset.groups[domain][row] for row in rows]
    if is_target and len(set(groups)) == 1:  # nothing is trained on it, so a lone group may be cut
        groups = [""] * len(groups)
    if len(groups) == 1 or (groups[0] and len(set(groups)) == 1):
        what = "image" if len(groups) == 1 else f"group, {groups[0]!r}"
        raise UserError(
            f"The site {name!r} has only one {what}, and a split needs two. Add more, or move its files or rows away."
        )
    inside, outside = split_groups(groups, trial, domain, held_out, holdout)
    return rows[inside], rows[outside]
