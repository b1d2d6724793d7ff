"""The default recipe of `fit`: a head that is chosen and solved on a frozen encoder's features."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError
from con2em_jax.data.checks import listing
from con2em_jax.data.images.crops import resize
from con2em_jax.data.pipeline.copies import copies_across_sites
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.data.settings import cache_folder, reading_of
from con2em_jax.data.task import Task
from con2em_jax.evaluation.scores import score
from con2em_jax.evaluation.summary import METRICS, describe
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head, with_encoder
from con2em_jax.inference.solved import Origin, save_solved
from con2em_jax.runtime import hardware
from con2em_jax.sites import page, rehearsal, sheets
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.calibration import fit_temperature
from con2em_jax.sites.choice import Solution, Solver
from con2em_jax.sites.copies import rows_in_table
from con2em_jax.sites.encodings import Frozen, table_of, used_rows
from con2em_jax.sites.estimate import estimate
from con2em_jax.sites.evidence import Evidence, findings_of
from con2em_jax.sites.looks import look_of
from con2em_jax.sites.nested import held_out_pictures, held_out_sites
from con2em_jax.sites.verdict import verdict
from con2em_jax.storage import layout, models

_OF_THE_TRAINERS_SPLIT = ("no_training_images", "no_validation_images", "tiny_sites", "unscored")  # findings
_LOOKED_AT = 300  # pictures, over all sites


def fit_solved(configs: Sequence[ConfigDict], folder: Path) -> dict[str, Any]:
    """The configs differ in their encoders alone. Returns the summary."""
    config = configs[0]
    with models.claim(folder, "--workdir") as earlier:
        task = Task.find(config.data, config.trial)
        splits = task.splits
        if earlier:
            _check_replaceable(config, task, folder)
        findings = [finding for finding in findings_of(task) if finding.kind not in _OF_THE_TRAINERS_SPLIT]
        hardware.announce_devices()
        listing.warn_of(findings)

        encoders, rows = [Frozen.of(variant) for variant in configs], used_rows(splits)
        copies = copies_across_sites(splits.dataset, rows)
        solver = Solver(table_of(splits, encoders).with_copies(rows_in_table(copies, rows)))
        held_out = held_out_sites(solver)
        solution = solver.solve(np.ones(len(solver.table.labels), bool))
        within = held_out_pictures(solver, solution.candidate)

        evidence = Evidence(splits, rows, [], [], findings).suspecting(within, [fit_temperature(within)] * len(within))
        sheet = sheets.place(folder, layout.SUSPECTS, evidence.suspects_csv())
        evidence = evidence.without_copies(copies)._replace(
            answers=[site.answers for site in held_out.values()],
            temperatures=[site.temperature for site in held_out.values()],
            suspects_file=sheet.name,
        )
        by_site = dict(zip(evidence.scored_names, held_out.values(), strict=True))
        summary = _scores(evidence, within) | estimate(evidence, solution.temperature)
        summary |= {
            "choice": solver.describe(solution.candidate) | {"candidates": len(solver.candidates)},
            "held_out_choice": {name: solver.describe(site.candidate) for name, site in by_site.items()},
            "held_out_unknown": {name: site.unknown for name, site in by_site.items()},
            "rehearsal": rehearsal.summarise({name: site.rehearsal for name, site in by_site.items()}),
        }
        summary = verdict(evidence, summary) | summary

        chosen = encoders[solution.candidate.encoding]
        source = earlier["source"] if earlier else models.mark_of(solution.head.kernel.tolist())
        rehearsed = summary["rehearsal"] and {score: summary["rehearsal"][score] for score in models.REHEARSED}
        beside = {
            **sheet.contents,
            layout.REPORT: page.render(Path(config.data.root).name, evidence, summary),
            layout.SUMMARY: json.dumps(summary, indent=2) + "\n",
        }
        origin = Origin(chosen.config, task.dataset.describe(), source, rehearsed)
        save_solved(_model(chosen, solution, splits), origin, folder, beside)
    return summary


def _check_replaceable(config: ConfigDict, task: Task, folder: Path) -> None:
    """A fit may replace one of the same photos, as after correcting labels."""
    origin = Origin.read(folder)
    is_same = origin.config.data.root == config.data.root or origin.data == task.dataset.describe()
    if origin.adapted or not is_same:
        images = origin.adapted["images"] if origin.adapted else origin.config.data.root
        raise UserError(f"{folder} holds a model for other images, {images}. Choose a new --workdir.")


def _scores(evidence: Evidence, within: Sequence[Answers]) -> dict[str, Any]:
    """The keys that a trained model's summary has, and those that `eval` adds."""
    splits = evidence.splits
    validation = [score(*answers, len(splits.classes)) for answers in within]
    role, names, shown = "validation", splits.dataset.domains, validation
    if evidence.answers:
        role, names = "held out", evidence.scored_names
        shown = [score(*answers, len(splits.classes)) for answers in evidence.answers]
    return {
        "domains": splits.dataset.domains,
        "classes": splits.classes,
        "steps": 0,
        "selected_step": 0,
        **{f"val_{metric}": float(np.mean([getattr(own, metric) for own in validation])) for metric in METRICS},
        **{f"test_{metric}": {} for metric in (*METRICS, "images")},
        "unreadable_images": len(splits.dataset.unreadable),
        "by_domain": {name: describe(site, role, splits.classes) for name, site in zip(names, shown, strict=True)},
    }


def _model(frozen: Frozen, solution: Solution, splits: Splits) -> Model:
    config, size = frozen.config, frozen.encoder.preprocessing.size
    looks = []
    for site, rows in enumerate(used := used_rows(splits)):
        sample = np.random.default_rng(0).permutation(rows)[: max(_LOOKED_AT // len(used), 3)]
        looks.append(np.mean([look_of(resize(splits.dataset.image(site, row), size)) for row in sample], axis=0))

    variables = with_encoder({"params": {"head": solution.head._asdict()}}, frozen.variables)
    network = Network(frozen.encoder, Head(), variables, cache_folder(config.data.cache_dir), config.train.microbatch)
    cells = solution.cells._replace(looks=np.array(looks))
    reading = reading_of(config.data, splits.dataset.describe())
    return Model(splits.classes, 0, network, solution.temperature, reading, cells)
