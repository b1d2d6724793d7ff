"""Finds the runs beneath a folder: ours, DomainBed's, combinations, and those that studies hold."""

import dataclasses
import os
from pathlib import Path

from con2em_jax.base.errors import UserError
from con2em_jax.base.grouping import grouped
from con2em_jax.config.user_photos import USER_DATA
from con2em_jax.reports import outputs
from con2em_jax.reports.runs import Location, Run, make_run, read_run
from con2em_jax.runtime import console, processes
from con2em_jax.storage import adaptations, combinations, layout, models, plans, studies
from con2em_jax.storage.damage import UNUSED

_RUNS_PER_PROCESS = 1000  # fewer are read in less time than a process takes to start
_MALFORMED = (OSError, ValueError, LookupError, TypeError, AttributeError)
_EXPERIMENT = ("steps", "image size", "backbone", "whether the encoder is frozen")  # among a run's conditions


class FolderContents:
    """Lists what lies beneath a folder, by its path from there. It follows links, but reaches no folder twice."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            cure = "Unpack it first." if folder.exists() else "Give the folder of a sweep or a run."
            raise UserError(f"{folder} is not a folder. {cure}")
        self.runs: dict[str, Path] = {}
        self.planned: set[str] = set()  # the jobs of sweeps
        self.studies: dict[str, studies.Study] = {}
        self._seen: set[tuple[int, int]] = set()
        self._walk(folder, prefix="")

    def _walk(self, folder: Path, prefix: str) -> None:
        if not os.access(folder, os.R_OK | os.X_OK):
            return
        status = folder.stat()
        if (status.st_dev, status.st_ino) in self._seen:
            return
        self._seen.add((status.st_dev, status.st_ino))

        listed = {child.name: child for child in os.scandir(folder)}
        if plans.NAME in listed:
            self.planned.update(prefix + job for job in plans.read(folder))
        if studies.NAME in listed and (study := studies.read(folder)):
            self.studies[prefix] = study
        has_results = not listed.keys().isdisjoint((layout.RECORDS, combinations.NAME, adaptations.NAME))
        if has_results or (layout.LOCK in listed and not models.is_model(folder)):  # an export has a lock file too
            self.runs[prefix.removesuffix("/") or folder.resolve().name] = folder
            listed.pop(layout.CHECKPOINTS, None)
        if outputs.INDEX in listed:  # an earlier report, whose records are copies
            listed.pop(outputs.DOMAINBED, None)
        for name, child in sorted(listed.items()):
            is_folder = Path(child).is_dir() if child.is_symlink() else child.is_dir()  # a link may lead nowhere
            if is_folder and not name.startswith(".") and UNUSED not in name:
                self._walk(folder / name, f"{prefix}{name}/")


def find_runs(folder: Path) -> tuple[list[Run], dict[str, list[str]]]:
    """Returns the runs that have records, and the names of those that no table counts, by the reason."""
    contents = FolderContents(folder)
    located = list(contents.runs.items())
    results = processes.each(_read, located, most=len(located) // _RUNS_PER_PROCESS, piece=100)
    found = list(console.progress(results, "Reading", total=len(located), unit="run"))

    missing, of_studies = contents.planned - set(contents.runs), []
    for prefix, study in contents.studies.items():
        missing |= {prefix + name for name in study.missing}
        try:
            for name, recorded in study.runs.items():
                of_studies.append(make_run(recorded, prefix + name, Location(folder / prefix, name)))
        except _MALFORMED as error:
            raise studies.damaged(folder / prefix, error) from error
    found += [(run.name, run.state, run) for run in _set_experiments_apart(of_studies)]

    left_out = {"missing": sorted(missing)}
    for name, state, _ in found:
        if state != "done":
            left_out.setdefault(state, []).append(name)
    return _with_titles([run for _, _, run in found if run]), left_out


def _read(located: tuple[str, Path]) -> tuple[str, str, Run | None]:
    """Returns a run's name, its state, and the run if it has records. The name of an unreadable one says why."""
    name, path = located
    try:
        if run := read_run(path, name):
            return name, run.state, run
        return name, "diverged" if (path / layout.DIVERGED).exists() else "unfinished", None
    except UserError as error:
        return f"{name} ({error})", "unreadable", None
    except _MALFORMED as error:
        return f"{name} ({error!r})", "unreadable", None


def _with_titles(runs: list[Run]) -> list[Run]:
    """Names a user's data by its `data.title`, or among several data sets by its folder, also if it has moved."""
    own = [run for run in runs if run.stored.get("data.name") in USER_DATA]
    by_content = grouped(own, lambda run: run.conditions["data"])
    titles: dict[Run, str] = {}
    for alike in by_content.values():
        names = [run.stored["data.title"] for run in alike]
        names += [Path(run.stored["data.root"]).stem for run in alike if len(by_content) > 1]
        if title := next(filter(None, names), ""):
            titles |= {run: run.dataset.replace(run.benchmark, run.stored["data.title"] or title, 1) for run in alike}
    return [dataclasses.replace(run, dataset=titles[run]) if run in titles else run for run in runs]


def _set_experiments_apart(runs: list[Run]) -> list[Run]:
    """Studies of one data set share its tables only if they are the same experiment. Others get their names added."""

    def experiment_of(study: list[Run]) -> frozenset[tuple[str, object]]:
        return frozenset(item for run in study for item in run.conditions.items() if item[0] in _EXPERIMENT)

    renamed = []
    for dataset, on_dataset in grouped(runs, lambda run: run.dataset).items():
        by_study = grouped(on_dataset, lambda run: run.location.folder)
        experiments = grouped(by_study.values(), experiment_of)
        for alike in experiments.values():
            names = ", ".join(study[0].location.folder.resolve().name for study in alike)
            title = f"{dataset} ({names})" if len(experiments) > 1 else dataset
            renamed += [dataclasses.replace(run, dataset=title) for study in alike for run in study]
    return renamed
