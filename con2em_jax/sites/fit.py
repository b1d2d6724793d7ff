"""`fit`: holds out each site in turn, learns from all, and writes the model with a verdict on it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.data.checks import listing
from con2em_jax.data.checks.findings import Finding
from con2em_jax.data.sources.plain_table import as_path
from con2em_jax.data.task import Task
from con2em_jax.inference.stored import save_model
from con2em_jax.runtime import hardware
from con2em_jax.sites import answers_file, page, recipes, sheets, suspects
from con2em_jax.sites.catching import Trade, read_catch
from con2em_jax.sites.contest import Contest
from con2em_jax.sites.estimate import Evidence, estimate
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.held_out import Learner, final_calibration, hold_out_sites, unseen_answers
from con2em_jax.sites.new_site import looks_of_sites
from con2em_jax.sites.recipes import Recipe
from con2em_jax.sites.solved import SolvedLearner
from con2em_jax.sites.trained import TrainedLearner, files_before_a_model
from con2em_jax.sites.verdict import claims, verdict
from con2em_jax.storage import layout, models
from con2em_jax.storage.models import Origin, claim

_ABOUT_THE_TRAINING_SPLIT = ("no_training_images", "no_validation_images", "tiny_sites", "unscored")  # findings

Wish = str | Mapping[str, float] | None  # as for `--catch`


def fit_images(
    images: Any,
    workdir: PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    encoders: Sequence[str] = (),
    config: str = "",
    finetune: bool = False,
    catch: Wish = None,
) -> dict[str, Any]:
    """Makes a model from labelled photos of several sites, as `con2em fit` does, and returns its summary.

    Args:
      images: a folder of `site/class/image`, another layout, a label file, or such a table from pandas or Arrow.
      workdir: for the model and its report.
      settings: values by dotted key, such as `{"model.prompt": "a photo of a {} leaf."}`. With one of the trainer's,
        such as "train.steps", the head is trained and not solved.
      encoders: pretrained weights to choose among, instead of `model.weights`.
      config: a config to train by, such as "folder_finetune:erm".
      finetune: also tune a small encoder's last stage, and keep that model if it beats the solved head. The settings
        of the model and the trainer are then the tuning's.
      catch: a costly class and the least share of it to find, such as `{"dent": 0.95}`.
    """
    folder = files.local(workdir)
    if finetune and config:
        raise UserError("--finetune trains by a config of its own. Leave out one of --finetune and --config.")
    arguments = as_path(images, folder), folder, settings or {}, encoders
    return _fit(recipes.contest(*arguments) if finetune else recipes.choose(*arguments, config), folder, catch)


def fit(config: ConfigDict, workdir: PathLike, *, catch: Wish = None) -> dict[str, Any]:
    """Does what `fit_images` does, with models that are trained by `config`. It must name no test domain."""
    folder = files.local(workdir)
    return _fit(recipes.training(config, folder), folder, catch)


def _fit(recipe: Recipe, folder: Path, wish: Wish) -> dict[str, Any]:
    config = recipe.configs[0]
    with claim(folder, "fit", beside=files_before_a_model(folder)) as earlier:
        task = Task.find(config.data, config.trial)
        # A fit may replace one of the same photos, as after they have moved or a label was corrected.
        if earlier and earlier.config.data.root != config.data.root and earlier.data != task.dataset.describe():
            root = earlier.config.data.root
            raise UserError(f"{folder} holds a model for other images, {root}. Choose a new --workdir.")
        catch = None if wish is None else read_catch(wish, task.splits.classes)
        learner: Learner = (
            TrainedLearner(config, task, folder) if recipe.trains else SolvedLearner(recipe.configs, task.splits)
        )
        tuner = _tuner(recipe.tuning, folder) if recipe.tuning else None
        hardware.announce_devices()
        findings = _warn_of_findings(task, learner.examples, recipe.trains)

        held_out = scored = hold_out_sites(learner)
        contest = Contest(held_out, hold_out_sites(tuner)) if tuner else None
        if tuner and contest and contest.tuning_wins():
            learner, task, held_out, scored = tuner, tuner.task, contest.tuned, contest.fairly_scored()
        examples, splits, final = learner.examples, task.splits, learner.learn()
        calibration = final_calibration(final.validation, list(held_out.values()))

        doubted = suspects.find(examples, final.validation, list(held_out.values()))
        sheet = sheets.place(folder, layout.SUSPECTS, suspects.as_rows(doubted, splits))
        sites = {task.domains[number]: site for number, site in scored.items()}
        evidence = Evidence(splits, examples, sites, findings)
        summary = estimate(evidence, final, calibration.temperature)
        summary |= {"probably_wrong_labels": len(doubted), "wrong_labels": sheet.name}
        summary["tuning"] = contest.summary() if contest else None
        rows, answers = unseen_answers(examples, list(held_out.values()), final.validation, calibration.temperature)
        summary["catch"] = None
        if catch:
            trade = Trade.of(answers, splits.classes.index(catch.name), examples.groups[rows], examples.sites[rows])
            catch = catch._replace(offset=trade.offset_for(catch.recall))
            summary["catch"] = trade.summary(catch)
            answers = answers._replace(logits=answers.logits + catch.offsets(splits.classes))
        summary = verdict(evidence, summary) | summary

        site_looks = looks_of_sites(splits.dataset, examples, final.model.network.image_size)
        cells = final.validation.cells._replace(limit=np.float32(calibration.limit), looks=site_looks)
        model = dataclasses.replace(final.model, temperature=calibration.temperature, cells=cells, catch=catch)
        source = earlier.source if earlier else models.mark_of(final.validation.kernel.tolist())
        rehearsed = summary["rehearsal"] and {score: summary["rehearsal"][score] for score in models.REHEARSED}
        name, places = Path(config.data.root).name or config.data.name, [examples.places[row] for row in rows]
        reports = {
            layout.REPORT: page.render(name, evidence, summary, doubted, model.network.extractor),
            layout.LABEL_PAGE: suspects.page(name, doubted, splits, config.data.corrections),
            layout.HELD_OUT: answers_file.text(splits.dataset, splits.classes, places, answers),
            layout.SUMMARY: json.dumps(summary, indent=2) + "\n",
        }
        origin = Origin(
            final.config, task.dataset.describe(), source, rehearsed, command="fit", figures={"claims": claims(summary)}
        )
        save_model(model, origin, folder, beside={**sheet.contents, **reports})
    return summary


def _tuner(config: ConfigDict, folder: Path) -> TrainedLearner:
    """Returns the learner of `--finetune`. Its runs lie apart, so that the folder can still take a solved head."""
    return TrainedLearner(config, Task.find(config.data, config.trial, quiet=True), folder / layout.TUNING)


def _warn_of_findings(task: Task, examples: Examples, trains: bool) -> list[Finding]:
    """Returns what the data's checks found. Copies across sites are only reported, since no score counts them."""
    ignored = ["duplicates", *([] if trains else _ABOUT_THE_TRAINING_SPLIT)]
    findings = [finding for finding in task.findings() if finding.kind not in ignored]
    listing.warn_of(findings)
    if examples.copies:
        shown = [list(dict(members).items()) for members in examples.copies]  # one picture of each site
        cases = [", ".join(task.dataset.paths[site][row] for site, row in members) for members in shown]
        message = "Pictures that several sites share are left out of the held-out scores"
        findings.append(Finding("copies", message, cases, shown))
    return findings
