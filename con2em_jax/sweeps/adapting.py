"""Searches an adapter's settings on a run's source validation. The targets are scored once, with the winner."""

from pathlib import Path
from typing import Any

import numpy as np

from con2em_jax.evaluation import summary
from con2em_jax.evaluation.adapters.contract import Adapter
from con2em_jax.evaluation.adapters.stream import Stream, settings_of
from con2em_jax.evaluation.evaluate import training_task
from con2em_jax.inference.restore import open_model
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers
from con2em_jax.storage import adaptations, code

_MOST_TRIED, _DRAWS = 8, 100


def candidates(adapter: Adapter) -> list[dict[str, Any]]:
    """Returns the defaults, and then distinct draws from the settings' searches. They are the same for every run."""
    rng, found = np.random.default_rng(0), [settings_of(adapter, {})]
    for _ in range(_DRAWS):
        drawn = settings_of(adapter, {key: each.search(rng) for key, each in adapter.declared.items() if each.search})
        if drawn not in found:
            found.append(drawn)
    return found[:_MOST_TRIED]


def search(workdir: Path, name: str, method: str, backbone: str) -> None:
    """Stores the adaptation of a finished run by the adapter of this name. `method` and `backbone` are the run's."""
    model, origin = open_model(workdir, method=method, backbone=backbone)
    config, splits = origin.config, training_task(origin).splits
    stream, metric = Stream(name, model, splits, count_workers(config.data.workers)), f"val_{config.train.select_by}"

    tried = []
    for settings in candidates(stream.adapter):
        scores = stream.scores(splits.validation, settings)
        validation = summary.figures(splits, splits.validation, scores)[metric]
        console.note(f"{stream.adapter.title} with {settings}: validation {validation:.1%}")
        tried.append((validation, settings, scores))
    _, settings, scores = max(tried, key=lambda trial: round(trial[0], 12))  # the defaults win a tie

    on_targets = splits.test + splits.oracle
    figures = summary.figures(splits, splits.validation + on_targets, scores + stream.scores(on_targets, settings))
    account = [{"settings": settings, "validation": validation} for validation, settings, _ in tried]
    adaptation = adaptations.Adaptation(
        stream.adapter.title, code.file_hash(name), config.train.steps, settings, account, figures
    )
    adaptations.write(adaptations.folder_of(workdir, name), adaptation)
