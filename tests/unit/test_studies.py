"""Studies: a sweep's records in three files, and ours in results/."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from benchmarks import gains, study
from con2em_jax import UserError
from con2em_jax.reports import outputs
from con2em_jax.reports.document import Report
from con2em_jax.reports.selection import TRAINING_DOMAIN
from con2em_jax.reports.tables import find_row
from con2em_jax.storage import details, plans, studies
from con2em_jax.storage.details import Confusion, Sample
from tests.written_runs import rows, write_run

RESULTS = Path(__file__).parents[2] / "results"


def test_a_study_of_domainbeds_sweep_reports_as_the_sweep_does(vlcs, tmp_path_factory):
    study.update(vlcs, kept := tmp_path_factory.mktemp("study"))
    assert Report.of(kept).as_json() == Report.of(vlcs).as_json()


def test_a_study_reports_as_its_runs_do_and_holds_no_path(tmp_path):
    sweep, kept, rng = tmp_path / "sweep", tmp_path / "kept", np.random.default_rng(0)
    paths = {"data__root": "/home/me/photos", "method__name": "/home/me/mine.py"}
    for row, target, draw in itertools.product(["ERM", 'New 猫, "λ"'], range(2), range(3)):
        scores = {"val": rng.random(3), "test": rng.random(3), "method__lam": [1, 1.0, True][draw]}
        path = write_run(sweep, row=row, targets=(target,), draw=draw, train__learning_rate=1, **scores, **paths)
        details.write(path, Confusion(np.arange(3), np.array(["a", "b"]), rng.integers(9, size=(3, 2, 2))))
        details.write(path, Sample(np.arange(6) % 3, np.arange(6) % 2, rng.normal(size=(6, 4))))
    write_run(sweep, trial=1, marker="diverged")
    write_run(sweep, trial=2, marker="job.log").rename(sweep / "=1+1,猫")
    plans.write(sweep, ["run000", "never"])
    study.update(sweep, kept)

    ours, theirs = Report.of(kept), Report.of(sweep)
    assert ours.as_json() == theirs.as_json()
    assert outputs.diagnostics(ours.tables) == outputs.diagnostics(theirs.tables)
    for kind in (Confusion, Sample):
        drawn = [report.tables[0].rows[1].runs((1,))[0].location.detail(kind) for report in (ours, theirs)]
        assert all(np.array_equal(*pair) for pair in zip(*drawn, strict=True))
    assert sum(bool(run.location.detail(Sample)) for run in ours.tables[0].runs) == 2
    assert "/home" not in (kept / "study.json").read_text()
    assert '"\'=1+1,猫"' in (kept / "records.csv").read_text(encoding="utf-8")

    before = {path: path.read_bytes() for path in kept.iterdir()}
    study.update(sweep, kept)
    assert {path: path.read_bytes() for path in kept.iterdir()} == before


def test_a_study_grows_by_parts_and_loses_no_finished_run(tmp_path):
    first, second, kept = (tmp_path / name for name in ("first", "second", "kept"))
    write_run(first, test=(0.2,))
    plans.write(first, ["run000", "run001"])
    assert study.update(first, kept).missing == ["run001"]
    write_run(second, test=(0.9,), marker="job.log")
    write_run(second, trial=1, test=(0.4,))
    assert study.update(second, kept).missing == []
    assert rows(kept)["ERM"][0] == "30.0 ± 7.1"


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("records.csv", "run000,2", "other,2", "damaged.*has 1 of the 2 lines of run000.*Restore"),
        ("records.csv", "0.25", "", "damaged.*Restore"),
        ("study.json", '"format_version": 2', '"format_version": 99', "format version 99"),
    ],
)
def test_a_damaged_or_later_study_is_refused(tmp_path, name, old, new, words):
    write_run(tmp_path / "sweep", val=(0.5, 0.6), test=(0.5, 0.25))
    study.update(tmp_path / "sweep", kept := tmp_path / "kept")
    (kept / name).write_text((kept / name).read_text().replace(old, new))
    with pytest.raises(UserError, match=words):
        Report.of(kept)


def manual_tables():
    """Each table of docs/results.md, as a dictionary of entries for each row, in the report's characters."""
    page = (RESULTS.parent / "docs/results.md").read_text(encoding="utf-8").replace("−", "-").replace("**", "")
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *lines = ([entry.strip() for entry in line.split("|")[1:-1]] for line in table.splitlines())
        yield header[0].strip("`"), {line[0]: dict(zip(header[1:], line[1:], strict=True)) for line in lines}


@pytest.fixture(scope="module")
def our_tables():
    """By each study's name. Those of one experiment share a table."""
    tables = [table for table in Report.of(RESULTS).tables if table.selection is TRAINING_DOMAIN]
    return {run.location.folder.name: table for table in tables for run in table.runs}


def test_the_manuals_tables_are_those_of_our_studies(our_tables):
    printed = {name: by_row for name, by_row in manual_tables() if name in our_tables.keys() - {"pacs_long"}}
    of_last_stage = {folder.name for folder in (RESULTS / "last_stage").iterdir()}
    assert printed.keys() == our_tables.keys() - {"colored_mnist", "pacs_long", *of_last_stage}
    for study_name, by_row in printed.items():
        table = our_tables[study_name]
        for name, entries in by_row.items():
            row = find_row(table.rows, name)
            average = row.average(table.columns)
            true = {"Avg": average, "n": average.n, "validation": f"{100 * row.score():.1f}"}
            true |= {table.heading(targets): row.average([targets]) for targets in table.columns}
            true |= {f"minus {other.example.given_name}": row.difference(other, table.columns) for other in table.rows}
            assert all(str(true[heading]) == entry for heading, entry in entries.items() if entry), (study_name, name)


def test_the_manuals_other_figures_are_those_of_our_records(our_tables):
    colored = our_tables["colored_mnist"]
    assert [str(row.average(colored.columns)) for row in colored.rows] == ["51.0", "49.5"]

    runs = studies.read(RESULTS / "pacs_long").runs.values()
    keys = {"distribution accuracy": "distribution_accuracy", "gradient ratio": "gradient_ratio"}
    keys |= {"validation": "val_accuracy", "target": "env{}_in_acc"}
    for name, entries in dict(manual_tables())["pacs_long"].items():
        means = np.mean([[line[keys[name].format(*run.targets)] for line in run.records] for run in runs], axis=0)
        assert list(entries.values()) == [f"{100 * mean:.1f}" for mean in means]


def test_the_manuals_gains_are_those_of_our_records():
    printed, by_method = dict(manual_tables())["last_stage"], gains.site_gains(RESULTS / "last_stage")
    assert printed.keys() == {"ERM's accuracy", *by_method}
    for method, by_dataset in by_method.items():
        assert printed[method] == {name: str(gain) for name, gain in gains.over_sites(by_dataset).items()}


def test_the_interval_over_sites_is_students():
    found = gains.over_sites({"a": [1, 2, 6], "b": [0, 4]})
    assert found[gains.ALL].interval == pytest.approx(ttest_1samp([1, 2, 6, 0, 4], 0).confidence_interval())
    half = 3.182446 * ((14 + 8) / 3 / 2) ** 0.5  # t with three degrees of freedom, and the squares within both sets
    assert found["b"].interval == pytest.approx((2 - half, 2 + half))


def test_only_studies_of_one_experiment_share_a_table(our_tables):
    assert our_tables["pacs_cpu"] is our_tables["pacs_strong"]
    assert our_tables["pacs_cpu"].dataset == "PACS (pacs_cpu, pacs_strong)"
    assert our_tables["pacs_frozen"].dataset == "PACS (pacs_frozen)"
