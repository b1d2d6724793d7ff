"""Makes or updates a study in results/ from a sweep's folder.

python -m benchmarks.study runs/sweep-digits results/digits

Runs that the study has stay, so a sweep can be added in parts. A run of the same name is replaced, unless that would
put an unfinished run in the place of a finished one.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.study_files import write_study
from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted
from con2em_jax.config.defaults import CODE_SETTINGS
from con2em_jax.config.user_photos import USER_DATA
from con2em_jax.reports.discovery import FolderContents, find_runs
from con2em_jax.reports.folders import read_folder
from con2em_jax.reports.runs import Location, Run, make_run
from con2em_jax.reports.selection import TRAINING_DOMAIN
from con2em_jax.reports.tables import make_tables
from con2em_jax.runtime import console
from con2em_jax.storage import studies
from con2em_jax.storage.details import Confusion, Sample
from con2em_jax.storage.studies import RecordedRun, Study

FOLDERS = ("data.root", "data.cache_dir", "data_dir", "output_dir")  # ours, and DomainBed's


def update(sweep: Path, folder: Path) -> Study:
    """Adds the runs beneath `sweep` to the study in `folder`, and returns that."""
    contents, (found, left_out) = FolderContents(sweep), find_runs(sweep)
    for name in left_out.get("unreadable", ()):
        console.warn(f"left out {name}")
    added = {run.name: run.location for run in found if run.name in contents.runs}
    if not added:
        raise UserError(f"Found no run's folder with records beneath {sweep}. Give a sweep's folder.")

    kept, missing = studies.read(folder) or Study({}, [])
    locations = {name: Location(folder, name) for name in kept}
    for name, location in added.items():
        recorded = without_paths(read_folder(location.folder))
        if recorded.state != "unfinished" or name not in kept or kept[name].state == "unfinished":
            kept[name], locations[name] = recorded, location

    runs = [make_run(recorded, name, locations[name]) for name, recorded in kept.items()]
    study = Study(kept, list({*missing, *contents.planned, *contents.runs} - set(kept)))
    write_study(folder, study, details_to_keep(runs))
    return study


def without_paths(recorded: RecordedRun) -> RecordedRun:
    """Removes this machine's paths. Data and weights are known by their hashes, and a user's code by its name."""

    def cleaned(settings: dict | None) -> dict | None:
        if settings is None:
            return None
        own_data = settings.get("data.root") if settings.get("data.name", "folder") in USER_DATA else None
        settings = settings | {key: "" for key in FOLDERS if key in settings}
        if own_data:
            settings["data.root"] = Path(own_data).name  # by which a report tells several apart
        for key in (*CODE_SETTINGS, "model.weights"):
            if settings.get(key, "").startswith(("/", "~")):
                settings[key] = Path(settings[key]).name
        return settings

    return recorded._replace(config=cleaned(recorded.config), args=cleaned(recorded.args))


def details_to_keep(runs: list[Run]) -> dict[str, list[Confusion | Sample]]:
    """Returns all confusion counts. A sample takes 30 kB, so a row keeps only the one that t-SNE draws by default."""
    kept = {run.name: [confusion] for run in runs if (confusion := run.location.detail(Confusion))}
    tables = [table for table in make_tables(runs, "ERM") if table.selection is TRAINING_DOMAIN]
    for table in tables:
        for row in table.rows:
            for run in row.runs(table.columns[-1]):
                if run.name in kept and (sample := run.location.detail(Sample)):
                    kept[run.name].append(sample)
                    break
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="a folder with runs beneath it")
    parser.add_argument("study", type=Path, help="the folder to make or update")
    options = parser.parse_args()
    try:
        study = update(options.sweep, options.study)
    except UserError as error:
        sys.exit(f"Error: {error}")
    console.note(f"{options.study} holds {counted(len(study.runs), 'run')}, and lacks {len(study.missing)}.")


if __name__ == "__main__":
    main()
