"""What the loop writes and says. Every host calls it, and the lead alone acts."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base.text import printable
from con2em_jax.config.defaults import flatten, selects_last
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.data.sources.catalog import DATASETS
from con2em_jax.evaluation import summary
from con2em_jax.evaluation.scores import Score
from con2em_jax.methods import find_method
from con2em_jax.runtime import console, hosts
from con2em_jax.storage.details import Confusion, Sample, principal_components
from con2em_jax.storage.events import Events
from con2em_jax.storage.workdir import Workdir

OnRecord = Callable[[int, dict[str, float]], object]
ROUNDING = 1e-4  # the most by which the devices' losses may differ, as a share


class Journal:
    """Shows the progress bar, and writes TensorBoard's events, the records and the profile."""

    def __init__(
        self, workdir: Workdir, config: ConfigDict, splits: Splits, start: int, on_record: OnRecord | None
    ) -> None:
        self._workdir, self._config, self._splits, self._on_record = workdir, config, splits, on_record
        self._events = hosts.together(lambda: Events(workdir.path, start + 1) if hosts.is_lead() else None)
        self._bar = console.progress(
            None, "Training", total=config.train.steps, initial=start, unit="step", disable=not hosts.is_lead()
        )
        self._profiler = contextlib.ExitStack()
        self._has_warned_of_spread = False

    def close(self) -> None:
        """Ends the profile, the bar and the events."""
        self._profiler.close()
        self._bar.close()
        if self._events:
            self._events.close()

    def tick(self) -> None:
        """Moves the progress bar by one step."""
        self._bar.update()

    def profile(self, steps_taken: int, state: Any) -> None:
        """Profiles `train.profile_steps` steps after this process's first, which warms up."""
        length, folder = self._config.train.profile_steps, self._workdir.path / "profile"
        if not length or steps_taken not in (1, 1 + length):
            return
        jax.block_until_ready(state)
        if steps_taken == 1 and hosts.is_lead():
            console.note(f"Profiling into {folder}.")
            self._profiler.enter_context(jax.profiler.trace(folder))
        else:
            self._profiler.close()

    def log(self, step: int, metrics: Mapping[str, float], spread: float) -> None:
        """Shows the recent steps' metrics. `spread` is how far the devices' losses lay apart."""
        self._bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
        if self._events:
            self._events.scalars(step, {f"train/{name}": value for name, value in metrics.items()})
        if spread > ROUNDING and not self._has_warned_of_spread:
            console.warn(
                "the method's loss differs from device to device, so its result can depend on their number. It may use"
                " batch.images or after_stage's maps, which are one device's share. Use batch.whole or parts.read_maps."
            )
            self._has_warned_of_spread = True

    def has_recorded(self, step: int) -> bool:
        """Tells whether `results.jsonl` has a line for this step."""
        return hosts.on_lead(lambda: any(record["step"] == step for record in self._workdir.records))

    def record(self, step: int, means: Mapping[str, float], parts: Sequence[Part], scores: Sequence[Score]) -> None:
        """Adds a line to `results.jsonl`."""
        config, splits, metric = self._config, self._splits, self._config.train.select_by
        record = {
            "step": step,
            "epoch": step * config.train.batch_size / min(len(part.rows) for part in splits.train),
            **means,
            "select_by": metric,
            **({"select_last": True} if selects_last(flatten(config)) else {}),
            **({"in_batches": True} if find_method(config.method.name).test_batch else {}),
            **summary.figures(splits, parts, scores),
            **_domainbed_keys(config, splits),
        }

        def write() -> None:
            self._workdir.add_record(record, *details_of(splits, parts, scores))
            scalars = {f"{name}/validation": record[f"val_{name}"] for name in (*summary.METRICS, metric)}
            for part, score in zip(parts, scores, strict=True):
                scalars[f"accuracy/{printable(splits.dataset.domains[part.domain])}/{part.name}"] = score.accuracy
            if self._events:
                self._events.scalars(step, scalars)
            validation = f"validation {summary.TITLES[metric]} {record[f'val_{metric}']:.1%}"
            console.note(f"Step {step}: loss {means['loss']:.3f}, {validation}")
            if self._on_record:
                self._on_record(step, {key: value for key, value in record.items() if isinstance(value, float)})

        hosts.on_lead(write)


def details_of(splits: Splits, parts: Sequence[Part], scores: Sequence[Score]) -> tuple[Confusion, Sample]:
    """Returns what a report draws of the validation and target parts: their confusions, and some features."""
    reported = len(splits.validation) + len(splits.test)  # the oracle's parts come last
    parts, scores = parts[:reported], scores[:reported]
    domains, sizes = np.array([part.domain for part in parts]), [len(score.sample) for score in scores]
    confusion = Confusion(domains, np.array(splits.classes), np.stack([score.confusion for score in scores]))
    sample = Sample(
        domains=domains.repeat(sizes),
        labels=np.concatenate([part.labels[:size] for part, size in zip(parts, sizes, strict=True)]),
        features=principal_components(np.concatenate([score.sample for score in scores])),
    )
    return confusion, sample


def _domainbed_keys(config: ConfigDict, splits: Splits) -> dict[str, Any]:
    """Returns what DomainBed has in a record, in its spelling."""
    return {
        "hparams": {
            "lr": config.train.learning_rate,
            "weight_decay": config.train.weight_decay,
            "batch_size": config.train.batch_size,
            "class_balanced": config.train.class_balanced,
            "resnet_dropout": config.model.dropout,
            **{key: value for key, value in config.method.items() if key != "name"},
        },
        "args": {
            "dataset": DATASETS[config.data.name],
            "algorithm": f"{find_method(config.method.name).title} {config.label}".strip(),
            "test_envs": [part.domain for part in splits.test],
            "trial_seed": config.trial,
            "hparams_seed": config.draw,
            "seed": config.seed,
            "holdout_fraction": config.data.holdout,
        },
    }
