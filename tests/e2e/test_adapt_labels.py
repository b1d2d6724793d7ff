"""The tables of labels that `adapt` reads: which picture a row means, and what is refused."""

import shutil
from pathlib import Path

import openpyxl
import pytest

from con2em_jax import UserError, adapt
from tests.fitting import BACKBONE, fill


def test_one_sites_labels_never_teach_anothers_files_of_the_same_names(fitted, oslo, tmp_path):
    bergen = shutil.copytree(fitted.sites / "north", tmp_path / "bergen")
    sheet = adapt(oslo, fitted.workdir, tmp_path / "model", backbone=BACKBONE)["to_label"]

    def relative(path):
        return Path(path).relative_to(oslo)

    tables = {
        tmp_path / "mailed.csv": (None, relative),
        tmp_path / "absolute.csv": (["path", "label"], str),
        tmp_path / "beside.csv": (["path", "label"], lambda path: "oslo" / relative(path)),
        oslo / "inside.csv": (["path", "label"], relative),
        Path(sheet): (["path", "label"], relative),
    }
    for index, (table, form) in enumerate(tables.items()):
        fill(sheet, table, *form)
        with pytest.raises(UserError, match=r"is not in .*bergen, by its content"):
            adapt(bergen, fitted.workdir, tmp_path / "refused", labels=table, backbone=BACKBONE)
        assert adapt(oslo, fitted.workdir, tmp_path / str(index), labels=table, backbone=BACKBONE)["labels"] == 20

    fill(tmp_path / "mailed.csv", edited := tmp_path / "edited.csv", path_of=lambda _: "blue/blue1.png")
    with pytest.raises(UserError, match="and its fingerprint are different pictures"):
        adapt(oslo, fitted.workdir, tmp_path / "refused", labels=edited, backbone=BACKBONE)

    for index, path in enumerate(sorted(oslo.glob("*/*"))):
        path.rename(oslo / f"renamed {index}.png")
    assert (
        adapt(oslo, fitted.workdir, tmp_path / "new", labels=tmp_path / "mailed.csv", backbone=BACKBONE)["labels"] == 20
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\nblue/blue1.png,blu", "row 2: Unknown class 'blu'. Did you mean 'blue'"),
        ("path,label\nblue/gone.png,blue", "row 2: blue/gone.png is no readable image"),
        ("path,label\nblue/blue1.png,blue\nblue/blue1.png,green", "row 3: .* has another label"),
        ("path,label\nblue/blue1.png,", "has no labels"),
        ("picture,kind\nblue/blue1.png,blue", "needs the columns"),
    ],
)
def test_a_faulty_label_file_is_explained(content, message, fitted, tmp_path):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        adapt(fitted.new_site, fitted.workdir, tmp_path / "out", labels=tmp_path / "labels.csv", backbone=BACKBONE)


def test_labels_may_come_in_a_workbook_with_a_sheet_of_notes(fitted, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Labelled on Monday", "by the day shift"])
    sheet = book.create_sheet()
    for row in [["Path", "Label"], ["blue/blue1.png", "blue"], ["blue/blue2.png", "unknown"]]:
        sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    summary = adapt(
        fitted.new_site, fitted.workdir, tmp_path / "out", labels=tmp_path / "labels.xlsx", backbone=BACKBONE
    )
    assert (summary["labels"], summary["new_classes"]) == (1, [])
