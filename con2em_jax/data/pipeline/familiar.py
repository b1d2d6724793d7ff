"""Which of a new site's pictures a model has met in training: as copies, as near-duplicates, or by their groups."""

import dataclasses

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.data.images import similarity
from con2em_jax.data.pipeline.copies import copies_across_sites
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.data.pipeline.splits import Splits, places_of
from con2em_jax.data.sources.names import folded


def repeats_of_training(new: Dataset, run: Splits) -> set[Place]:
    """The pictures of `new` that show a shot which the `run` trained or validated on."""
    known, offset = places_of(run.train + run.validation), len(run.dataset.domains)
    joined = _side_by_side(run.dataset, new)
    rows = [
        np.array([row for row in range(len(labels)) if domain >= offset or (domain, row) in known], int)
        for domain, labels in enumerate(joined.labels)
    ]
    shots = (shot for shot in copies_across_sites(joined, rows) if not known.isdisjoint(shot))
    return {(domain - offset, row) for shot in shots for domain, row in shot if domain >= offset}


def check_some_are_fresh(sites: Splits, run: Splits, repeats: set[Place]) -> None:
    """Raises for a site that is all `repeats` and would pass for new. Training pictures may be scored."""
    learned = {run.dataset.digests[domain][row] for domain, row in places_of(run.train + run.validation)}
    for part in sites.test:
        are_learned = [sites.dataset.digests[part.domain][row] in learned for row in part.rows]
        if places_of([part]) <= repeats and np.mean(are_learned) < 0.5:
            raise UserError(
                f"Every picture of {sites.dataset.domains[part.domain]!r} is a near-duplicate of one that the model"
                " learned from, so they can't test it. Give pictures of other scenes."
            )


def _side_by_side(first: Dataset, second: Dataset) -> Dataset:
    """Both as one data set, as far as a search for copies needs it. Classes are matched by name."""
    numbers = {folded(name): label for label, name in enumerate(first.classes)}
    relabel = [numbers.setdefault(folded(name), len(numbers)) for name in second.classes]
    labels = first.labels + [[relabel[label] for label in site] for site in second.labels]
    places = [(domain, row) for domain, site in enumerate(labels) for row in range(len(site))]
    alike = similarity.lookalikes(first.thumbnails() + second.thumbnails())
    return dataclasses.replace(
        first,
        records=first.records + second.records,
        digests=first.digests + second.digests,
        labels=labels,
        lookalikes=[[list(places[index]) for index in indices] for indices in alike],
    )
