"""A data set's pictures as rows of features, and the ways to divide them into folds."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from con2em_jax.sites.heads import Examples

SITE_FOLDS, GROUP_FOLDS = 5, 3


class Encoding(NamedTuple):
    """What one encoder makes of the pictures, and of the class names if it can read."""

    weights: str
    features: Any  # [n, F]
    last_width: int  # the features of its last layer come first
    names: np.ndarray | None = None  # [K, F]


@dataclasses.dataclass(frozen=True)
class Table:
    """`labels`, `sites` and `groups` are whole numbers [n]. A picture on its own is a group.

    `is_copy` [n] marks the pictures that another site has too. They are learned from, but score no held-out site.
    """

    encodings: Sequence[Encoding]
    labels: np.ndarray
    sites: np.ndarray
    groups: np.ndarray
    num_classes: int
    is_copy: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Table":
        encodings = [own._replace(features=np.asarray(own.features)[rows]) for own in self.encodings]
        labels, sites, groups = self.labels[rows], self.sites[rows], self.groups[rows]
        return Table(encodings, labels, sites, groups, self.num_classes, ~self.is_scored[rows])

    def with_copies(self, copies: Sequence[Sequence[int]]) -> "Table":
        """Marks these sets of rows as copies, and joins the groups of each, so that no fold of groups divides one."""
        pairs = np.array([(rows[0], row) for rows in copies for row in rows], int).reshape(-1, 2)
        links = sparse.coo_array((np.ones(len(pairs)), tuple(self.groups[pairs].T)), (self.groups.max() + 1,) * 2)
        _, joined = sparse.csgraph.connected_components(links, directed=False)
        return dataclasses.replace(
            self, groups=joined[self.groups], is_copy=np.isin(np.arange(len(self.groups)), pairs)
        )

    @functools.cached_property
    def is_scored(self) -> np.ndarray:
        """[n]: the pictures that count while their site is held out."""
        return np.ones(len(self.labels), bool) if self.is_copy is None else ~self.is_copy

    @functools.cached_property
    def cells(self) -> np.ndarray:
        """[n]: each picture's pair of site and class, numbered."""
        return np.unique(self.sites * self.num_classes + self.labels, return_inverse=True)[1]

    @functools.cached_property
    def examples(self) -> list[Examples]:
        """For each encoding, on the device."""
        first = np.unique(self.cells, return_index=True)[1]
        classes = np.eye(self.num_classes, dtype=np.float32)[self.labels[first]]
        sites = np.eye(self.sites.max() + 1, dtype=np.float32)[self.sites[first]]
        return [
            jax.device_put(Examples(features, self.cells, classes, sites, np.arange(features.shape[1]) < last_width))
            for _, features, last_width, _ in self.encodings
        ]

    def balanced_weights(self, among: np.ndarray) -> np.ndarray:
        """For each picture of the mask `among`. Over a site's right answers, they sum to its balanced accuracy."""
        cells, sites = self.cells[among], self.sites[among]
        per_picture = 1 / np.bincount(cells)[cells]
        return per_picture / np.bincount(sites, per_picture)[sites]

    def site_folds(self, among: np.ndarray) -> list[np.ndarray]:
        """Masks [n] that divide the mask `among` by sites: one each, or several where they are many."""
        return _masks(self.sites % SITE_FOLDS, among)

    def group_folds(self, among: np.ndarray) -> list[np.ndarray]:
        """Likewise by groups, each fold with its part of every class and cell."""
        rows = np.flatnonzero(among)
        _, first, group_of = np.unique(self.groups[rows], return_index=True, return_inverse=True)
        shuffle = np.random.default_rng(0).random(len(first))
        order = np.lexsort([shuffle, self.sites[rows[first]], self.labels[rows[first]]])
        folds = np.zeros(len(among), int)
        folds[rows] = np.argsort(order)[group_of] % GROUP_FOLDS
        return _masks(folds, among)

    def thinned(self, most: int) -> np.ndarray:
        """About `most` rows at the most. Each site gives as many, from all its classes, whatever the others hold."""
        sites, kept = np.unique(self.sites), []
        for site in sites:
            rows = np.random.default_rng(0).permutation(np.flatnonzero(self.sites == site))
            rows = rows[np.argsort(self.labels[rows], kind="stable")]
            rank = np.arange(len(rows)) - np.searchsorted(self.labels[rows], self.labels[rows])  # within its class
            kept.append(rows[np.argsort(rank, kind="stable")[: max(most // len(sites), 2 * np.sum(rank == 0))]])
        return np.sort(np.concatenate(kept))


def _masks(folds: np.ndarray, among: np.ndarray) -> list[np.ndarray]:
    return [among & (folds == fold) for fold in np.unique(folds[among])]
