"""A reading stands only if it accounts for the folder, and readable data comes back as it was written."""

import csv
import io
import json
import random
import re
import tarfile
import zipfile
import zlib

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from con2em_jax import UserError
from tests.fitting import con2em
from tests.trees import cells, even, groups, read, touch
from tests.unit.test_pixels import GREY, dicom

CELLS = [
    (site, label, f"{site[0]}{label[0]}{i}") for site in ("north", "south") for label in ("cat", "dog") for i in "123"
]


def picture(path, is_flat=False):
    levels = np.random.default_rng(zlib.crc32(str(path).encode())).integers(256, size=(16, 16), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(255 * (np.arange(16) > levels[0, 0] % 12) * np.ones((16, 1))) if is_flat else levels).save(
        path
    )


def table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize(
    "mask",
    [
        "{site}/{label}/{name}_mask.png",
        "{site}/{label}/{name}.bmp",
        "ground_truth/{label}/{name}_gt.png",
        "{site}/seg/{name}.jpg",
    ],
)
def test_masks_are_left_out_and_named(mask, tmp_path):
    for site, label, name in CELLS:
        picture(tmp_path / site / label / f"{name}.png")
        picture(tmp_path / mask.format(site=site, label=label, name=name), is_flat=True)
    found = read(tmp_path)
    assert cells(found) == even("north south", "cat dog", 3) and len(found.account.left_out["masks"]) == 12


def test_flat_pictures_stay_unless_they_shadow_others_and_then_the_user_decides(tmp_path):
    for site, label, name in CELLS:
        picture(tmp_path / site / ("mask" if label == "cat" else label) / f"{name}.png", is_flat=site == "south")
    assert cells(read(tmp_path)) == even("north south", "mask dog", 3)
    for path in (tmp_path / "north/dog").iterdir():
        picture(tmp_path / "drawn/dog" / path.name, is_flat=True)
    with pytest.raises(UserError, match=r"(?s)a few flat levels.*--layout=site/class"):
        read(tmp_path)
    assert "drawn" in read(tmp_path, layout="site/class").domains


def test_a_list_beside_its_masks_finds_the_photos(tmp_path):
    for _, _, name in CELLS:
        picture(tmp_path / "images" / f"{name}.jpg")
        picture(tmp_path / "annotations/trimaps" / f"{name}.png", is_flat=True)
    (listed := tmp_path / "annotations/list.txt").write_text(
        "".join(f"{name} {i % 2}\n" for i, (*_, name) in enumerate(CELLS))
    )
    assert {example.path.split("/")[0] for example in read(listed).examples()} == {"images"}


def test_a_table_of_the_pictures_is_never_passed_over(tmp_path):
    touch(tmp_path, [f"{site}/{label}/{name}.jpg" for site, label, name in CELLS])
    about = [[name, f"p{i // 2}", i, i % 2] for i, (*_, name) in enumerate(CELLS)]
    table(tmp_path / "about.csv", [["image", "patient", "width", "swollen"], *about])
    with pytest.raises(UserError, match=r"(?s)--columns=label=swollen   classes 0, 1.*--layout=site/class"):
        read(tmp_path)
    assert len(groups(read(tmp_path, layout="site/class"))) == 6
    assert set(cells(read(tmp_path, columns="label=swollen"))["site"]) == {"0", "1"}

    table(tmp_path / "about.csv", [["image", "patient", "width"], *(row[:3] for row in about)])
    assert cells(read(tmp_path)) == even("north south", "cat dog", 3) and len(groups(read(tmp_path))) == 6
    assert groups(read(tmp_path, columns="group=")) == groups(read(tmp_path, reading=2)) == {""}

    labels = table(tmp_path / "truth.csv", [["image", "dx"], *([name, label] for _, label, name in CELLS)])
    assert len(groups(read(labels))) == 6


@pytest.mark.parametrize(
    ("cat", "both"),
    [
        ("['cat']", "['cat', 'dog']"),
        ('{"choices": ["cat"]}', '{"choices": ["cat", "dog"]}'),
        ('{"kind": {"cat": true, "dog": false}}', '[{"x": 1, "rectanglelabels": ["cat"]}, {"labels": ["dog"]}]'),
        ("cat", "cat dog"),
        ("cat", "dog and cat"),
    ],
)
def test_the_text_of_a_list_is_no_class(cat, both, tmp_path):
    touch(tmp_path, ["{0,1,2,3,4}.jpg"])
    rows = [[f"{i}.jpg", label] for i, label in enumerate([cat, "dog", both, "NA", "hot dog"])]
    found = read(table(tmp_path / "t.csv", [["file", "class"], *rows]))
    assert cells(found) == {"site": {"cat": 1, "dog": 1, "hot dog": 1}}
    assert [len(found.account.left_out[kind]) for kind in ("several_labels", "unlabelled")] == [1, 1]


@pytest.mark.parametrize(
    "name", ["patient{p}/view{v}.png", "Subject_{p}_{v}.png", "{p}_jpg.rf.{v:032x}.jpg", "{p}_rot{v}.png", "IM{p}{v}"]
)
def test_patients_and_copies_are_groups_by_default(name, tmp_path):
    for label, patients in {"cat": range(3), "dog": range(3, 6)}.items():
        for patient, view in ((patient, view) for patient in patients for view in range(2)):
            path = tmp_path / "oslo" / label / name.format(p=patient, v=view)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(dicom(GREY, PatientID=f"Doe{patient}"))
    found = groups(read(tmp_path, layout="site/class"))
    assert len(found) == 6 and "Doe" not in str(found)
    assert groups(read(tmp_path, layout="site/class", columns="group=")) == {""}


def test_a_lone_picture_a_recycle_bin_and_a_site_for_each_picture(tmp_path):
    touch(tmp_path, ["{north,south}/{cat,dog}/{1,2}.jpg", "west/cat/1.jpg", "$RECYCLE.BIN/S-1/{1,2}.jpg"])
    assert read(tmp_path, spares_test=True).domains == ("north", "south")
    assert read(tmp_path, spares_test=True, targets="west").domains[-1] == "west"
    rows = [[path, path.parent.name, f"gs://bucket/{i}"] for i, path in enumerate(tmp_path.glob("[ns]*/*/*"))]
    with pytest.raises(UserError, match="hardly the site"):
        read(table(tmp_path / "t.csv", [["filename", "species", "location"], *rows]))


def test_two_paths_of_another_machine_are_never_one_file(tmp_path):
    touch(tmp_path, ["cat/1.jpg"])
    rows = [["file", "class"], ["/old/oslo/cat/1.jpg", "cat"], ["/old/rome/cat/1.jpg", "cat"]]
    with pytest.raises(UserError, match=r"would both be cat/1\.jpg"):
        read(table(tmp_path / "t.csv", rows))


def test_what_is_no_table_or_too_large_is_refused_by_its_name(tmp_path):
    np.savez(tmp_path / "a.npz", np.zeros(3))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, tarfile.open(tmp_path / "a.tar", "w") as shard:
        archive.writestr("cat/1.jpg", "")
        shard.addfile(tarfile.TarInfo("1.jpg"), io.BytesIO())
    (tmp_path / "a.xml").write_text("<annotation><filename>1.jpg</filename></annotation>")
    (tmp_path / "deep.json").write_text('[{"path": "1.jpg", "label": ' + "[" * 600 + "]" * 600 + "}]")
    images = [{"id": 1, "file_name": f"{name}.jpg"} for name in "ab"]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": []}))
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD5000"] = "path", "x"
    book.save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("content.xml", '<table:table-cell table:number-rows-spanned="2"/>')
    causes = {
        **{"a.npz": "NumPy arrays", "a.zip": "an archive", "a.tar": "an archive", "a.xml": "is XML", "a.ods": "merged"},
        **{"deep.json": "nested over", "coco.json": "the same id", "a.xlsx": "column XFD and row 5,000"},
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=rf"(?s){cause}.*--table"):
            read(tmp_path / name)


def as_folders(root, rows, rng):
    for row in rows:
        row["path"] = f"{row['site']}/{row['label']}/{row['path'].rpartition('/')[2]}"
    table(root / "patients.csv", [["File name", "Patient ID"], *([row["path"], row["group"]] for row in rows)])
    return root, ""


def as_records(root, rows, rng):
    titles = [
        rng.choice(names) for names in (["path", "Image"], ["label", "dx"], ["site", "Hospital"], ["group", "patient"])
    ]
    elsewhere = rng.choice(["", "../input/project/", "D:\\export\\"])
    records = [dict(zip(titles, (row | {"path": elsewhere + row["path"]}).values(), strict=True)) for row in rows]
    path = root / f"labels.{rng.choice(['csv', 'jsonl', 'parquet', 'xlsx'])}"
    if path.suffix == ".csv":
        table(path, [titles, *(record.values() for record in records)])
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    else:
        book = openpyxl.Workbook()
        for values in [titles, *(record.values() for record in records)]:
            book.active.append(list(values))
        book.save(path)
    return rng.choice([path, root]), ""


def as_crosses_and_a_second_table(root, rows, rng):
    classes, mark = sorted({row["label"] for row in rows}), rng.choice(["X", "1", "1.0", "TRUE"])
    stems = [row["path"].rpartition("/")[2].removesuffix(".jpg") for row in rows]
    marks = (
        [stem, *(mark * (row["label"] == name) for name in classes)] for stem, row in zip(stems, rows, strict=True)
    )
    table(
        root / "about.csv",
        [["image", "clinic", "subject"], *([s, r["site"], r["group"]] for s, r in zip(stems, rows, strict=True))],
    )
    return rng.choice([table(root / "truth.csv", [["image", *classes], *marks]), root]), ""


def as_label_studio(root, rows, rng):
    def task(row):
        data = {
            "image": f"/data/upload/7/0a1b2c3d-{row['path'].rpartition('/')[2]}",
            "site": row["site"],
            "group": row["group"],
        }
        return {"data": data, "annotations": [{"result": [{"value": {"choices": [row["label"]]}}]}]}

    (root / "export.json").write_text(json.dumps(list(map(task, rows))))
    return root / "export.json", ""


def as_cvat(root, rows, rng):
    images = (
        f'<image name="{r["path"]}" site="{r["site"]}" group="{r["group"]}"><tag label="{r["label"]}"/></image>'
        for r in rows
    )
    (root / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>", "utf-8")
    return root / "annotations.xml", ""


def as_two_in_a_row(root, rows, rng):
    pairs = (
        [a["path"], b["path"], a["label"], b["label"], a["site"], a["group"]]
        for a, b in zip(rows[::2], rows[1::2], strict=True)
    )
    return table(root / "eyes.csv", [["L", "R", "L dx", "R dx", "site", "group"], *pairs]), "path=L|R,label=L dx|R dx"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "form", [as_folders, as_records, as_crosses_and_a_second_table, as_label_studio, as_cvat, as_two_in_a_row]
)
def test_a_data_set_comes_back_from_any_form(form, seed, tmp_path):
    rng = random.Random(seed)
    classes = rng.sample(["cat", "red fox", "007", "Ökö", "grade-2", "猫"], rng.randint(2, 4))
    sites = rng.sample(["Oslo", "St. Mary", "12", "São Paulo"], rng.randint(2, 3))
    rows = [
        {"path": f"scans/{s}x{i}.jpg", "label": classes[i % len(classes)], "site": site, "group": f"g{s}-{i // 2}"}
        for s, site in enumerate(sites)
        for i in range(2 * rng.randint(2, 5))
    ]
    named, columns = form(tmp_path, rows, rng)
    touch(tmp_path, [row["path"] for row in rows])
    found = read(named, columns=columns).examples()
    assert sorted((each.path, each.label, each.site, each.group) for each in found) == sorted(
        tuple(row.values()) for row in rows
    )


def test_the_table_of_a_check_can_be_corrected_and_given_back(root, tmp_path):
    (root / "north/red").rename(root / "north/=red")
    out = tmp_path / "elsewhere/photos.csv"
    first = json.loads(con2em("data", "check", root, f"--table={out}", "--json").stdout)
    assert (
        json.loads(con2em("data", "check", out, "--json").stdout)["images"] == first["images"] and not first["groups"]
    )
    out.write_text(out.read_text().replace(",'=red,", ",red,"))
    assert "=red" not in cells(read(out))["north"]
    assert "may hold your corrections" in con2em("data", "check", root, f"--table={out}", status=2).stderr

    touch(tmp_path / "odd", ["{a,b}/{c,d}/{e,f}/1.jpg"])
    said = con2em("data", "check", tmp_path / "odd", f"--table={tmp_path / 'odd.csv'}", status=2).stderr
    assert re.search(r"fill in the labels of .*odd\.csv", said)
    assert (
        (tmp_path / "odd.csv").read_text().startswith("path,label,folder 1,folder 2,folder 3\nodd/a/c/e/1.jpg,,a,c,e\n")
    )
