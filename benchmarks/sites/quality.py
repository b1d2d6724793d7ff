"""Each site of a data set, as the model that `fit` would make of the others finds it."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.sites import adapting
from con2em_jax.data.pipeline.copies import copies_across_sites
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.data.task import Task
from con2em_jax.sites import heads
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.choice import Candidate, Solver, cells_of
from con2em_jax.sites.copies import rows_in_table
from con2em_jax.sites.encodings import Frozen, table_of, used_rows
from con2em_jax.sites.fit import DEFAULT_ENCODER, solved_config
from con2em_jax.sites.rehearsal import rehearse
from con2em_jax.sites.table import Table


class Encoded(NamedTuple):
    splits: Splits
    table: Table

    @property
    def features(self) -> np.ndarray:
        return np.asarray(self.table.encodings[0].features)


def encoded(root: Path, prompt: str, most: int, scratch: Path) -> Encoded:
    """A seeded sample of each site."""
    with (manifest := scratch / f"{root.name}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "site"])
        for site in sorted(path for path in root.iterdir() if path.is_dir()):
            paths = sorted(site.glob("*/*"))
            rows = np.sort(np.random.default_rng(0).permutation(len(paths))[:most])
            writer.writerows([paths[row], paths[row].parent.name, site.name] for row in rows)
    settings = {"data.root": manifest, "model.weights": DEFAULT_ENCODER}
    config = solved_config(settings | ({"model.prompt": prompt} if prompt else {}))
    splits = Task.find(config.data, config.trial).splits
    used = used_rows(splits)
    copies = rows_in_table(copies_across_sites(splits.dataset, used), used)
    return Encoded(splits, table_of(splits, [Frozen.of(config)]).with_copies(copies))


def measure(name: str, sets: Mapping[str, Encoded]) -> dict[str, dict[str, float]]:
    """Figures by site, in percent but for the count. The other `sets` are the foreign pictures."""
    own, found = sets[name], {}
    table, solver = own.table, Solver(own.table)
    for site, site_name in enumerate(own.splits.dataset.domains):
        here = table.sites == site
        solution, scored = solver.solve(~here), here & table.is_scored
        features, labels = own.features[scored], table.labels[scored]
        unknown = np.asarray(solution.cells.unknown(features))
        figures = rehearse(solution, features, unknown, labels, table.groups[scored])
        assert figures, f"{site_name} is too small"
        figures["gain by shares"] = figures["adapted"] - figures["as_it_is"]
        figures["gain by labels"] = figures["labelled"] - figures["as_it_is"]
        figures |= adapting.if_uneven(solution, features, labels, "new")
        figures |= adapting.if_familiar(solver, own.features, scored)

        figures["own pictures marked unknown"] = np.mean(unknown > 1)
        for other in sorted(sets.keys() - {name}):
            foreign = np.asarray(solution.cells.unknown(sets[other].features))
            figures |= {
                f"AUROC against {other}": _auroc(unknown, foreign),
                f"{other} marked unknown": np.mean(foreign > 1),
            }
        figures["AUROC for a left-out class"] = np.mean([_left_out(own, here, label) for label in np.unique(labels)])
        figures |= _each_head(solver, ~here, features, labels)
        found[site_name] = {"images": len(labels)} | {key: 100 * float(value) for key, value in figures.items()}
    return found


def _left_out(own: Encoded, here: np.ndarray, label: int) -> float:
    table, is_new = own.table, own.table.labels == label
    cells = cells_of(table.encodings[0], heads.moments_of(table.examples[0], ~here & ~is_new), 1)
    distances = np.asarray(cells.distance(own.features[here]))
    return _auroc(distances[~is_new[here]], distances[is_new[here]])


def _each_head(solver: Solver, training: np.ndarray, features: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Without names, and without a choice."""
    return {
        name: Answers(solver.head(Candidate(0, name, 0), training)(features), labels).balanced_accuracy
        for name in heads.HEADS
    }


def _auroc(known: np.ndarray, foreign: np.ndarray) -> float:
    return roc_auc_score(np.repeat([0, 1], [len(known), len(foreign)]), np.concatenate([known, foreign]))
