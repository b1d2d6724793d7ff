"""Reports, from DomainBed's real records and from runs written with known accuracies."""

import base64
import csv
import dataclasses
import html.parser
import json
import re
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats

from benchmarks import study
from con2em_jax import UserError
from con2em_jax.rendering import pages
from con2em_jax.reports import discovery, latex, outputs
from con2em_jax.reports.discovery import find_runs
from con2em_jax.reports.document import Report
from con2em_jax.reports.statistics import Difference
from con2em_jax.runtime import processes
from con2em_jax.storage import details, plans
from con2em_jax.storage.details import Confusion, Sample
from tests import toys
from tests.written_runs import rows, without_figures, write_run


def test_domainbeds_sweep_gives_domainbeds_table(vlcs):
    expected = [
        ["98.0 ± 0.2", "64.2 ± 0.8", "74.1 ± 0.4", "77.1 ± 0.2", "78.3"],
        ["96.9 ± 1.0", "64.4 ± 0.9", "70.5 ± 0.5", "76.7 ± 0.1", "77.1"],
        ["96.9 ± 1.0", "65.9 ± 0.5", "71.6 ± 1.3", "76.9 ± 0.3", "77.8"],
    ]
    grids = Report.of(vlcs).grids
    assert [[*grid.rows[0][1:5], grid.rows[0][5].split()[0]] for grid in grids[:3]] == expected
    assert ["oracle" in grid.title for grid in grids[:3]] == [False, False, True]
    assert "2 targets at once" in grids[3].title and len(grids[3].header) == 1 + 6 + 3


def test_the_command_prints_json_and_writes_every_file(vlcs):
    printed = json.loads(toys.con2em("report", vlcs, "--json", "--paper").stdout)
    entry = printed["tables"][0]["rows"][0]["cells"]["LabelMe"]
    assert (round(100 * entry["mean"], 1), entry["n"]) == (64.2, 2)
    out = vlcs / "report"
    assert json.loads((out / "report.json").read_text())["tables"] == printed["tables"]
    assert json.loads((out / entry["runs"][0]["config"]).read_text())["args"]["test_envs"] == [1]
    assert r"64.2 $\pm$ 0.8" in (out / "tables.tex").read_text()
    assert r"ERM (quoted) & 97.7 $\pm$ 0.4" in (out / "tables.tex").read_text()
    line = list(csv.DictReader((out / "tables.csv").read_text(encoding="utf-8-sig").splitlines()))[1]
    assert (line["target"], float(line["mean"])) == ("LabelMe", round(entry["mean"], 6))
    assert (out / "figures/VLCS-learning.pdf").read_bytes().startswith(b"%PDF")


def test_a_restarted_domainbed_job_and_half_a_line_change_nothing(vlcs):
    before = rows(vlcs)
    for path in vlcs.rglob("results.jsonl"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join([re.sub(r'_acc": [\d.]+', '_acc": 1.0', lines[1]), *lines, lines[0][:50]]))
    assert rows(vlcs) == before


def test_selection_follows_validation_and_only_the_oracle_follows_the_target(tmp_path):
    write_run(tmp_path, draw=0, val=(0.8, 0.8, 0.7), test=(0.1, 0.2, 0.3))
    write_run(tmp_path, draw=1, val=(0.6, 0.8, 0.7), test=(0.9, 0.9, 0.4))
    assert rows(tmp_path)["ERM"] == ["10.0", "10.0", "1", "80.0"]  # on a tie, the first draw and the first step
    assert rows(tmp_path, 1)["ERM"] == ["40.0", "40.0", "1"]
    assert "±" not in json.dumps(Report.of(tmp_path).grids, ensure_ascii=False)


def test_differences_are_paired_by_target_and_trial(tmp_path):
    erm, gains = np.array([[0.2, 0.5, 0.8], [0.3, 0.4, 0.7]]), np.array([[0.01, 0.02, 0.06], [0.23, 0.22, 0.21]])
    for (target, trial), accuracy in np.ndenumerate(erm):
        write_run(tmp_path, targets=(target,), trial=trial, test=(accuracy,))
        write_run(tmp_path, row="New", targets=(target,), trial=trial, test=(accuracy + gains[target, trial],))
        if trial == 1:
            write_run(tmp_path, row="New once", targets=(target,), trial=trial, test=(accuracy - 0.1,))
    # With two targets that don't move together, this is Welch's interval. How far apart they lie plays no part.
    low, high = scipy.stats.ttest_ind(gains[0] / 2, -gains[1] / 2, equal_var=False).confidence_interval()
    found = rows(tmp_path)
    assert found["New"][-1] == f"+12.5 [{100 * low:+.1f}, {100 * high:+.1f}] n=3"
    assert found["New once"][-1] == "-10.0 n=1"
    assert rows(tmp_path, baseline="New once")["ERM"][-1] == "+10.0 n=1"
    with pytest.raises(UserError, match="Did you mean 'New'"):
        Report.of(tmp_path, baseline="new")


def test_the_interval_of_one_target_is_students_and_every_pair_counts():
    gains = np.random.default_rng(0).normal(size=(5, 2))
    np.testing.assert_allclose(
        Difference.of(gains[:, :1]).interval, scipy.stats.ttest_1samp(gains[:, 0], 0).confidence_interval()
    )
    no_repeat_shared = [[gain, np.nan] for gain in gains[:, 0]] + [[np.nan, gain] for gain in gains[:3, 1]]
    welch = scipy.stats.ttest_ind(gains[:, 0] / 2, -gains[:3, 1] / 2, equal_var=False).confidence_interval()
    np.testing.assert_allclose(Difference.of(no_repeat_shared).interval, welch)
    assert Difference.of(np.ones((3, 2))) == (1, (1, 1), 3)


@pytest.mark.parametrize(
    ("trials", "deviations", "shared"), [(3, [1, 1, 1, 1], 0), (3, [1, 1, 1, 1], 0.9), (5, [1, 1, 0.4, 2.5], 0.5)]
)
def test_the_interval_covers_the_true_difference_whatever_a_trials_targets_share(trials, deviations, shared):
    rng, truth = np.random.default_rng(0), np.array([-3, 0, 2, 5])
    noise = (1 - shared) ** 0.5 * rng.normal(size=(3000, trials, 4)) + shared**0.5 * rng.normal(size=(3000, trials, 1))
    low, high = np.array([Difference.of(truth + errors * deviations).interval for errors in noise]).T
    assert 0.92 < np.mean((low < truth.mean()) & (truth.mean() < high)) < 0.985


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"train__steps": 20}, "don't compare: they differ in steps: 9 for ERM; 20 for New"),
        ({"weights": "1" * 64}, "don't compare: they differ in weights"),
        ({"data": "1" * 64}, "don't compare: they differ in data"),
        ({"model__backbone": "resnet18"}, "don't compare: they differ in backbone"),
    ],
)
def test_rows_that_dont_compare_are_flagged(tmp_path, change, words):
    write_run(tmp_path)
    write_run(tmp_path, row="New", **change)
    assert words in Report.of(tmp_path).as_text()
    assert list(rows(tmp_path)) == ["ERM", "New !"]


def test_our_records_without_their_config_are_not_taken_for_domainbeds_network(tmp_path, vlcs):
    for row in ("ERM", "New"):
        bare = write_run(tmp_path / "ours", row=row, domains=("env0", "env1", "env2"), val=[0.5] * 9, test=[0.5] * 9)
    (bare / "config.json").unlink()
    assert list(rows(tmp_path / "ours")) == ["ERM", "New"]
    theirs = [run for run in find_runs(vlcs)[0] if run.dataset == "VLCS"]
    assert {run.conditions["backbone"] for run in theirs} == {"DomainBed's"}


def test_budgets_and_code_are_flagged_and_the_budget_protocol_is_labelled(tmp_path):
    for trial in range(2):
        write_run(tmp_path, trial=trial)
        write_run(tmp_path, row="ERM edited", trial=trial, code="1" * 64)
        write_run(tmp_path, row="New", trial=trial, draw=1, val=(0.9,))
    write_run(tmp_path, row="New", draw=0)
    write_run(tmp_path, row="New", draw=2, val=(0.99,), marker="diverged")
    text = Report.of(tmp_path).as_text()
    assert "1 setting for ERM, ERM edited; budget protocol, 3 settings in trial 0 and then its winner for New" in text
    assert "code differs among the runs of ERM" in text
    assert list(rows(tmp_path)) == ["ERM ‡", "ERM edited ‡", "New †"]
    assert rows(tmp_path)["New †"][3] == "90.0"


def test_runs_that_no_table_counts_are_named(tmp_path):
    write_run(tmp_path)
    write_run(tmp_path, trial=1, marker="job.log")
    write_run(tmp_path, trial=2, marker="diverged")
    write_run(tmp_path, targets=())
    (write_run(tmp_path, trial=3) / "results.jsonl").write_text("{\n{}\n")
    shutil.copytree(tmp_path / "run000", tmp_path / "copy")
    (tmp_path / "loop").symlink_to(tmp_path)
    plans.write(tmp_path, ["run000", "never"])
    report = Report.of(tmp_path)
    named = {reason: [name.split()[0] for name in names] for reason, names in report.left_out.items()}
    expected = {"missing": "never", "unfinished": "run001", "diverged": "run002", "no_target": "run003"}
    assert named == {reason: [name] for reason, name in (expected | {"unreadable": "run004"}).items()}
    assert "missing, and so in no table (1): never" in report.as_text()
    assert rows(tmp_path)["ERM"][2] == "1"


@pytest.mark.parametrize("left", [0, 20])
def test_a_finished_run_that_lost_its_last_record_is_in_no_table(tmp_path, left):
    for trial in range(2):
        path = write_run(tmp_path, trial=trial, val=(0.5, 0.9), test=(0.1, 0.7))
        (path / "summary.json").write_text('{"steps": 2}')
    first, last = (path / "results.jsonl").read_text().splitlines(keepends=True)
    (path / "results.jsonl").write_text(first + last[:left])
    assert rows(tmp_path)["ERM"][0] == "70.0"
    assert "run001 (its results.jsonl is cut short" in Report.of(tmp_path).as_text()


def test_one_source_gets_a_table_and_an_empty_entry_leaves_no_average(tmp_path):
    write_run(tmp_path, targets=(0, 1), test=(0.25,))
    write_run(tmp_path, targets=(0, 2), test=(0.75,))
    write_run(tmp_path, row="New", targets=(0, 2), test=(0.5,))
    grid = Report.of(tmp_path).grids[0]
    assert "one source" in grid.title and grid.header[1:3] == ["from south", "from north"]
    assert [row[1:5] for row in grid.rows] == [["25.0", "75.0", "50.0", "1"], ["-", "50.0", "-", "0/1"]]


def test_a_grid_over_one_setting_gives_a_curve(tmp_path):
    for draw, lam in enumerate([0.9, 0.1, 0.5]):
        write_run(tmp_path, draw=draw, test=(lam,), method__lam=lam, train__learning_rate=1)
    assert {value: row[0] for value, row in rows(tmp_path, 1).items()} == {"0.1": "10.0", "0.5": "50.0", "0.9": "90.0"}


def test_nothing_to_report_says_why(tmp_path):
    with pytest.raises(UserError, match="Unpack it first"):
        Report.of(toys.REFERENCE / "vlcs_erm_sweep.tar.gz")
    write_run(tmp_path, marker="job.log")
    with pytest.raises(UserError, match=r"(?s)no finished run.*Unfinished.*run000"):
        Report.of(tmp_path)


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_every_file(tmp_path):
    domains, row = ("<script>alert(1)</script>", r"$\input{x}% &_#^~", "=1+1"), "[New] ../../<b>"
    rng, out = np.random.default_rng(0), tmp_path / "out"
    path = write_run(tmp_path, row=row, targets=(2,), domains=domains)
    details.write(path, Confusion(np.arange(3), np.array([r"$\frac$", "_猫"]), rng.integers(9, size=(3, 2, 2))))
    details.write(path, Sample(np.arange(12) % 3, np.arange(12) % 2, rng.normal(size=(12, 4))))
    Report.of(tmp_path).write(out)

    page = Tags((out / "report.html").read_text())
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert all(name in page.text for name in (*domains, row))
    drawn = [base64.b64decode(attributes["src"].partition(",")[2]) for tag, attributes in page.tags if tag == "img"]
    labels = {text for svg in drawn for text in ElementTree.fromstring(svg).itertext()}
    assert len(drawn) == 4 and {r"$\frac$", "_猫", domains[0]} <= labels
    assert "'=1+1" in {line[3] for line in csv.reader((out / "tables.csv").read_text().splitlines())}
    assert len(list((out / "winners").glob("*/*/*/*/*.py"))) == 2
    assert r"\$\textbackslash{}input\{x\}\% \&\_\#" in (out / "tables.tex").read_text()
    if shutil.which("pdflatex"):
        document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", document], cwd=out, check=True, capture_output=True)


def test_writing_again_replaces_a_reports_files_and_keeps_a_users_files_and_edits(tmp_path, monkeypatch):
    without_figures(monkeypatch)
    out, first = tmp_path / "out", write_run(tmp_path, row="Old")
    Report.of(tmp_path).write(out)
    (out / "winners/notes.txt").write_text("mine")
    (out / "tables.tex").write_text("edited")
    write_run(tmp_path, row="New")
    shutil.rmtree(first)
    Report.of(tmp_path).write(out)
    assert {path.parts[-3] for path in out.rglob("*.py")} == {"New"} and (out / "winners/notes.txt").exists()
    assert [path.read_text() for path in out.rglob("*.unused-*")] == ["edited"]
    assert "New" in (out / "tables.tex").read_text()

    (tmp_path / "tables.tex").write_text("mine")
    with pytest.raises(UserError, match="left alone"):
        Report.of(tmp_path).write(tmp_path)
    assert Path(tmp_path, "tables.tex").read_text() == "mine"


def test_a_page_shows_control_characters_and_forbids_loading():
    values = {"name": "<i>\x1b\udcff", "left_out": {"Lost": ["a\x00"] * 203}}
    parsed = Tags(pages.render("sweep_report.html", **values, legend="", grids=[], charts=[]))
    assert parsed.text.count(r"Report: <i>\x1b\udcff") == 2  # the title, and the heading
    assert parsed.text.count(r"a\x00") == 200 and "and 3 more" in parsed.text
    assert any(attributes.get("content", "").startswith("default-src 'none'") for _, attributes in parsed.tags)


def test_several_processes_read_what_one_reads(vlcs, monkeypatch):
    alone = Report.of(vlcs).as_json()
    monkeypatch.setattr(discovery, "_RUNS_PER_PROCESS", 1)
    monkeypatch.setattr(processes, "count_workers", lambda setting: 2)
    assert Report.of(vlcs).as_json() == alone


def test_other_data_than_the_published_and_an_average_that_lacks_targets_are_marked(tmp_path):
    for target in (0, 3):
        write_run(tmp_path, targets=[target], domains=("art_painting", "cartoon", "photo", "sketch"), data__name="pacs")
    study.update(tmp_path, kept := tmp_path / ".study")
    for folder in (tmp_path, kept):
        grid = Report.of(folder).grids[0]
        assert (grid.rows[0][0], grid.header[3]) == ("ERM ¶", "Avg §")
        assert "art_painting: expected 2,048 images, found 9" in grid.notes[1]
        assert grid.notes[2] == "§ The average on Folder covers 2 of the 4 domains. It lacks cartoon, photo."


def test_latex_tables_have_labels_of_their_own_and_the_best_figures_in_bold(tmp_path):
    for row, accuracies in {"ERM": (0.09, 0.7, 0.6), "IRM": (0.1, 0.7, 0.5)}.items():
        for target, accuracy in enumerate(accuracies):
            write_run(tmp_path, row=row, targets=[target], test=[accuracy])
    tables = latex.render(Report.of(tmp_path).grids * 2)
    assert r"ERM & 9.0 & \textbf{70.0} & \textbf{60.0} & \textbf{46.3} & 1 & 50.0" in tables
    assert r"IRM & \textbf{10.0} & \textbf{70.0} & 50.0 & 43.3 & 1 & 50.0" in tables
    labels = re.findall(r"\\label\{(.*)\}", tables)
    assert labels[0] == "tab:folder-training-domain-validation" and len(set(labels)) == 4


def test_domainbeds_records_tell_a_grids_candidates_apart_and_leave_out_unfinished_runs(tmp_path):
    write_run(tmp_path, dataset="PACS", val=(0.1, 0.2), test=(0.3, 0.4))
    write_run(tmp_path, dataset="PACS", train__learning_rate=7)
    write_run(tmp_path, dataset="PACS", train__learning_rate=7, targets=[1])
    write_run(tmp_path, dataset="PACS", trial=1, marker="lock")
    lines = list(map(json.loads, outputs.for_domainbed(find_runs(tmp_path)[0]).splitlines()))
    found = [(line["args"]["output_dir"], line["args"]["hparams_seed"], line["step"]) for line in lines]
    assert found == [("run000", 0, 1), ("run000", 0, 2), ("run001", 1, 1), ("run002", 1, 1)]
    accuracies = {key: value for key, value in lines[1].items() if key.startswith("env")}
    assert accuracies == {"env0_in_acc": 0.4, "env0_out_acc": 0.4, "env1_out_acc": 0.2, "env2_out_acc": 0.2}

    before = Report.of(tmp_path).as_text()
    (tmp_path / "report" / outputs.DOMAINBED).mkdir(parents=True)
    (tmp_path / "report" / outputs.DOMAINBED_RECORDS).write_text(outputs.for_domainbed(find_runs(tmp_path)[0]))
    (tmp_path / "report" / outputs.INDEX).touch()
    assert Report.of(tmp_path).as_text() == before


def test_domainbeds_records_name_only_data_sets_that_it_has(tmp_path):
    for dataset in ("PACS", "RotatedDigits"):
        write_run(tmp_path, dataset=dataset)
    pacs, digits = find_runs(tmp_path)[0]
    (line,) = outputs.for_domainbed([dataclasses.replace(pacs, dataset="PACS (short)"), digits]).splitlines()
    assert {"dataset": "PACS", "algorithm": "ERM (short)"}.items() <= json.loads(line)["args"].items()


def test_ones_own_data_goes_by_its_title_or_its_folder_also_once_it_has_moved(tmp_path):
    write_run(tmp_path, data__root="/here/tiles")
    write_run(tmp_path, data__root="/there/copy", trial=1)
    write_run(tmp_path, data__root="/here/xrays.csv", data="1" * 64)
    write_run(tmp_path, data__root="/here/3", data="2" * 64, data__title="Leaves")
    assert [table.dataset for table in Report.of(tmp_path).tables[::2]] == ["tiles", "xrays", "Leaves"]
