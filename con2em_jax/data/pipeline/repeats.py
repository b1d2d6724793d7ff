"""Repeats of one shot: the copies of a picture, and the near-duplicates of a burst.

A model that has learned one of them knows the others by heart, so scoring it on those says nothing of fresh pictures.
"""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from scipy.cluster.hierarchy import DisjointSet

from con2em_jax.data.pipeline.dataset import Dataset, Place

_BURST = "\x1f"  # begins the name of a group that we found, as none of a user's does
# The most of a class at a site that one shot can be: if its set has no other pictures, and if it has.
_MOST_ALONE, _MOST_SHARED = 0.9, 0.5


def is_named(group: str) -> bool:
    """Whether the user gave this group, as opposed to a burst that we found, or no group."""
    return bool(group) and not group.startswith(_BURST)


def repeated_shots(dataset: Dataset, domains: Collection[int]) -> list[list[Place]]:
    """The sets of pictures of these domains that show one shot. A picture may be in several sets."""
    by_digest = collections.defaultdict(list)
    for domain in domains:
        for row, digest in enumerate(dataset.digests[domain]):
            by_digest[digest].append((domain, row))
    alike = [[(domain, row) for row in rows] for domain in domains for rows in dataset.site_lookalikes[domain]]
    if len(domains) > 1:
        alike += [[(domain, row) for domain, row in places if domain in domains] for places in dataset.lookalikes]
    cell_sizes = collections.Counter((domain, label) for domain in domains for label in dataset.labels[domain])

    def is_one_shot(places: Sequence[Place]) -> bool:
        """A fixed camera, or a class of one plain shape, makes most pictures alike, and fresh ones just as much."""
        in_cells = collections.Counter((domain, dataset.labels[domain][row]) for domain, row in places)
        most = _MOST_ALONE if len(in_cells) == 1 else _MOST_SHARED
        return all(count <= max(most * cell_sizes[cell], 1) for cell, count in in_cells.items())

    return [places for places in (*by_digest.values(), *filter(is_one_shot, alike)) if len(places) > 1]


def group_bursts(dataset: Dataset) -> Dataset:
    """`dataset` with the repeats of a shot at each site in one group, which takes in any groups that they were in."""
    return dataclasses.replace(dataset, groups=[_groups_of(dataset, domain) for domain in range(len(dataset.domains))])


def _groups_of(dataset: Dataset, domain: int) -> list[str]:
    """No group grows beyond half of its site, since a split could do little with the rest."""
    groups = list(dataset.groups[domain])
    together = DisjointSet(range(len(groups)))
    first_of_group: dict[str, int] = {}
    for row, group in enumerate(groups):
        if group:
            together.merge(first_of_group.setdefault(group, row), row)
    for shot in repeated_shots(dataset, [domain]):
        roots = {together[row] for _, row in shot}
        if sum(map(together.subset_size, roots)) <= len(groups) / 2:
            for root in roots:
                together.merge(min(roots), root)

    for rows in together.subsets():
        if len(rows) > 1:
            name = min(filter(None, (groups[row] for row in rows)), default=f"{_BURST}{domain}/{min(rows)}")
            for row in rows:
                groups[row] = name
    return groups
