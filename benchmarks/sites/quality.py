"""Each site of a data set, as the model that `fit` would make of the others finds it."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.sites import adapting
from con2em_jax import load_config, train
from con2em_jax.data.task import Task
from con2em_jax.sites import heads, recipes
from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.solved import SolvedLearner
from con2em_jax.sites.solver import Candidate, Solver

_RESNET = {
    **{"model.backbone": "resnet18", "model.weights": "timm/resnet18.a1_in1k", "train.learning_rate": 3e-4},
    **{"train.batch_size": 16, "train.steps": 100, "train.eval_every": 50, "train.class_balanced": True},
}


class Encoded(NamedTuple):
    """A data set, ready to solve heads on."""

    site_names: Sequence[str]
    solver: Solver
    manifest: Path


def encoded(root: Path, prompt: str, encoder: str, most: int, scratch: Path, dtype: str = "") -> Encoded:
    """Encodes a seeded sample of each site. Without a `prompt` or a `dtype`, it takes the default."""
    with (manifest := scratch / f"{root.name}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "site"])
        for site in sorted(path for path in root.iterdir() if path.is_dir()):
            writer.writerows([path, path.parent.name, site.name] for path in _even_sample(site, most))
    settings = {"data.root": manifest, "model.weights": encoder, "model.prompt": prompt, "model.dtype": dtype}
    config = recipes.solving({key: value for key, value in settings.items() if value})
    task = Task.find(config.data, config.trial)
    return Encoded(task.domains, SolvedLearner([config], task.splits).solver, manifest)


def _even_sample(site: Path, most: int) -> list[Path]:
    """Draws as many pictures from each class of a site, as far as the class has them."""
    classes, rng = [sorted(folder.iterdir()) for folder in sorted(site.iterdir())], np.random.default_rng(0)
    return sorted(paths[row] for paths in classes for row in rng.permutation(len(paths))[: most // len(classes)])


def measure(name: str, sets: Mapping[str, Encoded], draws: int, resnet: bool) -> dict[str, dict[str, float]]:
    """Returns figures by site, in percent but for the count. The other `sets` are the foreign pictures."""
    (site_names, solver, manifest), found = sets[name], {}
    examples = solver.examples
    for site, site_name in enumerate(site_names):
        here = examples.sites == site
        solution, scored = solver.solve(~here), here & examples.is_scored
        (_, all_features, last_width, *_), labels = solver.encodings[0], examples.labels[scored]
        features, unseen = all_features[scored], solver.answer(solution, scored)
        figures = {"fit": Answers(unseen.logits, labels).balanced_accuracy}
        probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
        probe.fit(all_features[~here, :last_width], examples.labels[~here])
        figures["scikit-learn's probe"] = balanced_accuracy_score(labels, probe.predict(features[:, :last_width]))
        if resnet:
            figures["fine-tuned ResNet-18"] = _fine_tuned(manifest, site_name)
        figures |= adapting.measure(unseen.calibrated(solution.calibration, examples.groups[scored]), labels, draws)

        limit, distances = solution.calibration.limit, np.asarray(solution.cells.distance(features))
        figures["the site's pictures marked unknown"] = np.mean(distances > limit)
        for other in sorted(sets.keys() - {name}):
            foreign = np.asarray(solution.cells.distance(sets[other].solver.encodings[0].features))
            figures[f"AUROC against {other}"] = _auroc(distances, foreign)
            figures[f"{other} marked unknown"] = np.mean(foreign > limit)
        figures["AUROC for a left-out class"] = np.mean([_left_out(solver, here, label) for label in np.unique(labels)])
        for head in heads.HEADS:  # without names, and without a choice
            figures[head] = Answers(solver.head(Candidate(0, head), ~here)(features), labels).balanced_accuracy
        found[site_name] = {"images": len(labels)} | {key: 100 * float(value) for key, value in figures.items()}
    return found


def _fine_tuned(manifest: Path, site: str) -> float:
    settings = {"data.root": manifest, "data.test_domains": site, "data.image_size": 112, **_RESNET}
    summary = train(load_config("folder:erm", settings), manifest.with_suffix("") / site)
    return summary["test_balanced_accuracy"][site]


def _left_out(solver: Solver, here: np.ndarray, label: int) -> float:
    (_, features, last_width, *_), is_new = solver.encodings[0], solver.examples.labels == label
    data = heads.LabelledFeatures.of(solver.examples, features, last_width)
    distances = np.asarray(heads.cells_of(heads.moments_of(data, ~here & ~is_new), last_width).distance(features[here]))
    return _auroc(distances[~is_new[here]], distances[is_new[here]])


def _auroc(known: np.ndarray, foreign: np.ndarray) -> float:
    return roc_auc_score(np.repeat([0, 1], [len(known), len(foreign)]), np.concatenate([known, foreign]))
