"""Finds groups that the data doesn't list: by a pattern in the files' names, and as bursts.

A burst is the copies and near-duplicates of one shot. A model that has learned one of them knows the others by heart,
so scoring it on those says nothing of fresh pictures.
"""

import collections
from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from con2em_jax.base.errors import UserError
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.sources.names import gathered, group_in

_BURST = "\x1f"  # begins the name of a group that we found, as none of a user's does
# The most of a class at a site that one shot can be: if its lookalikes are all of that class, and if they are not.
_MOST_ALONE, _MOST_MIXED = 0.9, 0.5


def group_by_pattern(dataset: Dataset, pattern: str) -> Dataset:
    """Returns `dataset` with the groups that `data.group_pattern` finds in its file names."""
    if not pattern:
        return dataset
    if any(map(any, dataset.groups)):
        raise UserError(
            "The data has a column or a level of groups, and data.group_pattern is set too. Use one of the two."
        )
    groups = [[group_in(path, pattern) for path in paths] for paths in dataset.paths]
    if not any(map(any, groups)):
        raise UserError(f"data.group_pattern {pattern} matches no image, such as {dataset.paths[0][0]}. Correct it.")
    return dataset.with_groups(groups)


def is_named(group: str) -> bool:
    """Tells whether the user gave this group, as opposed to a burst that we found, or no group."""
    return bool(group) and not group.startswith(_BURST)


def bursts_at(dataset: Dataset, domain: int) -> list[list[int]]:
    """Returns the sets of a site's rows that show one shot. A row may be in two: with its copies, and lookalikes."""
    labels = dataset.labels[domain]
    by_digest = gathered(range(len(labels)), dataset.digests[domain].__getitem__)
    class_sizes = collections.Counter(labels)

    def is_one_shot(rows: Sequence[int]) -> bool:
        """A fixed camera, or a class of one plain shape, makes most pictures alike, and fresh ones just as much."""
        counts = collections.Counter(labels[row] for row in rows)
        most = _MOST_ALONE if len(counts) == 1 else _MOST_MIXED
        return all(count <= max(most * class_sizes[label], 1) for label, count in counts.items())

    copies = (rows for rows in by_digest.values() if len(rows) > 1)
    return [*copies, *filter(is_one_shot, dataset.site_lookalikes[domain])]


def group_bursts(dataset: Dataset) -> Dataset:
    """Returns `dataset` with each burst in one group, which takes in any groups that its pictures were in."""
    return dataset.with_groups([_groups_of(dataset, domain) for domain in range(len(dataset.domains))])


def _groups_of(dataset: Dataset, domain: int) -> list[str]:
    """No group grows beyond half of its site, since a split could do little with the rest."""
    groups = list(dataset.groups[domain])
    together = DisjointSet(range(len(groups)))
    first_of_group: dict[str, int] = {}
    for row, group in enumerate(groups):
        if group:
            together.merge(first_of_group.setdefault(group, row), row)
    for burst in bursts_at(dataset, domain):
        roots = {together[row] for row in burst}
        if sum(map(together.subset_size, roots)) <= len(groups) / 2:
            for root in roots:
                together.merge(min(roots), root)

    for rows in together.subsets():
        if len(rows) > 1:
            name = min(filter(None, (groups[row] for row in rows)), default=f"{_BURST}{domain}/{min(rows)}")
            for row in rows:
                groups[row] = name
    return groups
