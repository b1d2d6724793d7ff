"""The pictures that several sites share, in the forms in which a fit leaves them out of its scores."""

from collections.abc import Sequence

import numpy as np

from con2em_jax.data.checks.findings import Finding
from con2em_jax.data.pipeline.dataset import Dataset, Place


def are_copies(copies: Sequence[Sequence[Place]], rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each site, a mask over its `rows` of those that are in one of these sets."""
    places = {place for members in copies for place in members}
    return [np.array([(site, row) in places for row in site_rows], bool) for site, site_rows in enumerate(rows)]


def rows_in_table(copies: Sequence[Sequence[Place]], rows: Sequence[np.ndarray]) -> list[list[int]]:
    """The same sets, with each picture numbered as it is when the sites' `rows`, each sorted, are laid end to end."""
    starts = np.cumsum([0, *map(len, rows)])
    return [[int(starts[site] + np.searchsorted(rows[site], row)) for site, row in members] for members in copies]


def finding_of(dataset: Dataset, copies: Sequence[Sequence[Place]]) -> Finding:
    shown = [list(dict(members).items()) for members in copies]  # one picture of each site
    cases = [", ".join(dataset.paths[site][row] for site, row in members) for members in shown]
    return Finding("copies", "Pictures that several sites share are left out of the held-out scores", cases, shown)
