"""Draws the pictures to label, so that their labels can both teach and vouch.

Only a sample in which every picture had the same chance can vouch for a site, and only a varied one teaches much. So
the pictures are lined up with like beside like, and one is drawn from each of equal stretches of the line.
"""

import numpy as np

TO_LABEL = 20
_MOST_LINED_UP = 5000


def draw(points: np.ndarray, groups: np.ndarray, rows: np.ndarray, count: int = TO_LABEL, seed: int = 0) -> np.ndarray:
    """Returns `count` of the `rows`, given all pictures' points [n, F] and groups [n].

    A group stands together in the line, so the pictures come from nearly as many groups as they can. They are
    shuffled, so that whoever stops halfway has labelled a random sample too.
    """
    rng = np.random.default_rng(seed)
    rows = rng.permutation(rows)[: max(_MOST_LINED_UP, count)]
    if len(rows) <= count:
        return rows
    _, group_of, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    centres = np.zeros((len(sizes), points.shape[1]), points.dtype)
    np.add.at(centres, group_of, points[rows] / sizes[group_of, None])

    step = len(rows) / count
    place_of_group = np.argsort(_lined_up(centres, sizes, step))
    line = rows[np.argsort(place_of_group[group_of], kind="stable")]
    edges = ((rng.random() + np.arange(count + 1)) * step).astype(int)  # the last stretch wraps around the line's end
    return rng.permutation(line[rng.integers(edges[:-1], edges[1:]) % len(line)])


def _lined_up(centres: np.ndarray, sizes: np.ndarray, step: float) -> np.ndarray:
    """Orders groups by halving them along their widest direction, until a part is no longer than a step."""
    if len(sizes) == 1 or sizes.sum() <= step:
        return np.arange(len(sizes))
    centred = centres - centres.mean(axis=0)
    along = centred @ centred[np.argmax(np.sum(centred**2, axis=1))]
    for _ in range(10):  # power iteration
        along = centred @ (centred.T @ (along / (np.linalg.norm(along) + 1e-12)))
    halves = np.array_split(np.argsort(along, kind="stable"), 2)
    return np.concatenate([half[_lined_up(centres[half], sizes[half], step)] for half in halves])
