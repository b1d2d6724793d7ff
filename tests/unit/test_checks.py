"""Groups in the split, and what `con2em data check` and a run say of the data."""

import base64
import html.parser
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from con2em_jax import UserError, train
from con2em_jax.data.checks import findings as checks
from con2em_jax.data.images import remarks, similarity
from con2em_jax.data.images.decoding import decode
from con2em_jax.data.pipeline.splits import split, split_groups, split_rows
from con2em_jax.storage import records
from tests import toys

JITTER = "--config.data.colour_jitter=0.3"  # so that each augmented picture differs


def found(root, targets=(), pattern=""):
    splits = split(toys.prepared(root), targets, 0, pattern)
    return {finding.kind: finding.cases for finding in checks.check(splits, None)}


def scene(seed, size=(48, 48)):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def another_shot(image, seed):
    noise = np.random.default_rng(seed).normal(0, 4, (*image.size, 3))
    return Image.fromarray(np.clip(0.9 * np.asarray(image) + noise, 0, 255).astype(np.uint8))


def test_groups_stay_whole_and_near_a_fifth_is_held_out():
    for seed in range(300):
        rng = random.Random(seed)
        sizes = [rng.randint(1, rng.choice([3, 30])) for _ in range(rng.randint(2, 40))]
        groups = [f"g{index}" for index, size in enumerate(sizes) for _ in range(size)] + [""] * rng.choice([0, 9])
        rng.shuffle(groups)
        inside, outside = split_groups(groups, seed % 3, seed % 4, {})
        assert sorted([*inside, *outside]) == list(range(len(groups)))
        assert len(inside) and len(outside)
        assert {groups[row] for row in inside} & {groups[row] for row in outside} <= {""}
        assert abs(len(outside) - len(groups) // 5) <= max(sizes)


def test_groups_of_one_give_the_protocols_split():
    for size in range(2, 60):
        toys.assert_identical(split_groups([f"g{row}" for row in range(size)], 1, 2, {}), split_rows(size, 1, 2))


def test_a_group_is_on_one_side_in_all_source_sites_and_no_target_has_a_say(photos, root):
    for file in root.glob("east/*/*[0-2].png"):
        file.unlink()
    for trial in range(10):
        first, second = (split(toys.prepared(folder), [0], trial, r"\d") for folder in (photos, root))
        held_out = [{first.dataset.groups[part.domain][row] for row in part.rows} for part in first.validation]
        assert held_out[0] == held_out[1] and len(held_out[0]) == 1
        toys.assert_identical(*([part.rows for part in splits.validation] for splits in (first, second)))


def test_groups_come_from_a_manifest_or_a_pattern(root, photos):
    lines = [
        f"{file.relative_to(root)},{file.parts[-3]},{file.parts[-2]},{file.stem[-1]}" for file in root.glob("*/*/*")
    ]
    (root / "list.csv").write_text("\n".join(["path,domain,label,group", *lines]))
    listed, matched = (
        split(toys.prepared(root / "list.csv"), [2], 0),
        split(toys.prepared(photos), [2], 0, r"(\d)\.png"),
    )
    toys.assert_identical(*([part.rows for part in splits.train] for splits in (listed, matched)))
    assert "3: east, north, south" in found(root / "list.csv")["group_sites"]
    assert "3: east, north, south" in found(root / "list.csv", [2])["group_leak"]
    assert not {"group_sites", "group_leak", "ungrouped"} & found(photos, [2], r"(\w+)/\w+/\D+(\d)").keys()
    assert len(found(photos, pattern="red(.)")["ungrouped"]) == 42
    for folder, pattern, message in [
        (photos, "patient", "matches no image"),
        (photos, "png", "only one group, 'png'"),
        (root / "list.csv", "red", "Use one of the two"),
    ]:
        with pytest.raises(UserError, match=message):
            found(folder, pattern=pattern)


def test_lookalikes_are_found_among_thousands_and_nothing_else():
    images = [scene(seed) for seed in range(2000)] + [Image.new("RGB", (48, 48), grey) for grey in ("white", "gray")]
    images += [another_shot(images[index], index).resize((90, 70)) for index in range(40)]
    sets = similarity.lookalikes(list(map(similarity.thumbnail, images)))
    assert sorted(sets) == [[index, 2002 + index] for index in range(40)]


def test_a_search_that_goes_on_from_an_earlier_one_finds_the_sets_with_a_new_picture():
    old = [scene(0), another_shot(scene(0), 1), scene(1), another_shot(scene(1), 2), scene(2)]
    new = [scene(3), another_shot(scene(1), 3), another_shot(scene(3), 4), scene(4)]
    thumbnails = list(map(similarity.thumbnail, old + new))
    assert similarity.lookalikes(thumbnails) == [[0, 1], [2, 3, 6], [5, 7]]
    assert similarity.lookalikes(thumbnails, 5, [[0, 1], [2, 3]]) == [[2, 3, 6], [5, 7]]
    assert similarity.lookalikes(thumbnails, 5, [[0, 1], [2, 3, 4]])[0] == [2, 3, 4, 6]  # it takes the old on trust


def test_the_manual_names_every_kind_of_finding():
    source = Path(checks.__file__).read_text()
    kinds = {*re.findall(r'[Ff]inding\(\s*"(\w+)"', source), "no_training_images", "no_validation_images"}
    kinds |= remarks.MESSAGES.keys() | checks.LEFT_OUT.keys() - {"unlisted", "repeats"}
    pages = "".join((toys.REPOSITORY / f"docs/{page}.md").read_text() for page in ("photos", "images"))
    tables = re.findall(r"\| key in .*\n.*\n((?:\|.*\n)+)", pages)
    first_cells = [line.split("|")[1] for table in tables for line in table.splitlines()]
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) == kinds - {"cut_to_8_bits"}  # which only Python meets


def test_a_burst_across_the_split_is_reported_until_it_is_a_group(root):
    for shot in range(15):
        another_shot(scene(0), shot).save(root / f"east/red/burst_{shot}.png")
    (case,) = found(root)["split_near_duplicates"]
    assert case.count("east/red/burst_") == 4 and case.endswith("and 11 more")
    assert "split_near_duplicates" not in found(root, pattern="burst")
    another_shot(scene(0), 99).save(root / "south/red/copy.jpg")
    assert "south/red/copy.jpg" in found(root, [2])["near_leak"][0]


def test_the_same_picture_in_a_source_and_a_target_is_a_leak_in_any_format(root):
    assert found(root, [2]).keys() == {"tiny_sites"}
    Image.open(root / "east/red/red0.png").save(root / "south/blue/copy.bmp")
    pair = ["east/red/red0.png, south/blue/copy.bmp"]
    assert found(root, [2]).items() >= {"leak": pair, "duplicates": pair, "labels": pair}.items()
    assert "leak" not in found(root, [1])
    assert "leak" not in found(root, [0, 2])


def test_sites_with_different_classes(tmp_path):
    for site, classes in {"A": "cat dog fox", "B": "cat fox", "C": "cat Dog fox"}.items():
        for name in classes.split():
            (tmp_path / site / name).mkdir(parents=True)
            for index in range(6 if site == "A" else 3):
                scene(list(f"{site}{name}{index}".encode())).save(tmp_path / site / name / f"{index}.png")
    (tmp_path / "C/owl").mkdir()
    dataset, findings = toys.prepared(tmp_path), found(tmp_path)
    assert dataset.classes == ["cat", "dog", "fox"]
    assert checks.count_cells(dataset).tolist() == [[6, 6, 6], [3, 0, 3], [3, 3, 3]]
    assert (findings["spellings"], findings["missing_classes"]) == (["dog = Dog"], ["B/dog"])
    assert findings["tiny_cells"] == ["B/cat: 3", "B/fox: 3", "C/cat: 3", "C/dog: 3", "C/fox: 3"]


def test_doubtful_names_are_questioned(root):
    assert not {"similar_names", "placeholders", "split_sites", "no_shared_class"} & found(root).keys()
    rows = ["east,test,red", "north,oslo,red.", "south,lagos,N/A"]
    lines = [f"{file},{row.partition(',')[2]}" for row in rows for file in root.glob(f"{row.partition(',')[0]}/red/*")]
    (root / "list.csv").write_text("\n".join(["path,domain,label", *lines]))
    expected = {"similar_names": ["red, red."], "placeholders": ["N/A"], "split_sites": ["test"]}
    assert found(root / "list.csv").items() >= (expected | {"no_shared_class": ["lagos", "oslo", "test"]}).items()


def test_a_run_on_meagre_data_warns_before_step_1_and_has_no_nan(root, tmp_path, capsys):
    shutil.rmtree(root / "north")
    for file in set(root.glob("east/*/*")) - {*root.glob("east/red/*[0-2].png"), root / "east/blue/blue0.png"}:
        file.unlink()
    shutil.copy(root / "east/red/red0.png", root / "south/red/copy.png")
    for index in range(5):
        (root / f"south/red/bad{index}.jpg").touch()
    settings = toys.PLAIN | {"train.steps": 4, "train.class_balanced": True, "train.select_by": "macro_f1"}
    summary = train(toys.config(root, settings), tmp_path / "run")
    said = capsys.readouterr().err.partition("Step 4")[0]
    for words in (
        "bad4.jpg: empty",
        "Leak",
        "one site to learn from",
        "east: 1 for validation",
        "east/red: 3",
        "(1):\n  green",
    ):
        assert words in said
    assert summary["unreadable_images"] == 5
    (record,) = records.read(tmp_path / "run")
    assert np.isfinite([value for value in record.values() if isinstance(value, float)]).all()

    for file in root.glob("east/red/*"):
        file.rename(root / "south/red" / f"more{file.name}")
    assert list(toys.prepared(root).domains) == ["south"]  # a site of one picture is left out


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_command_prints_counts_and_writes_a_page_in_which_names_stay_text(root, tmp_path):
    name = '<b onclick="x">&amp;'
    (root / "north/green").rename(root / "north" / name)
    (root / "east/red/\x1b[2J.png").touch()
    lines = toys.con2em("data", "check", root, "--html", tmp_path / "check.html", JITTER).stdout.splitlines()
    assert lines[0].split() == ["east", "north", "south", "all", "sites"]
    assert lines[3].split() == ["green", "7", "0", "7", "14"]
    assert "  east/red/\\x1b[2J.png: empty" in lines

    page = Page((tmp_path / "check.html").read_text(encoding="utf-8"))
    assert name in page.texts
    assert not {"b", "script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    pictures = [decode(base64.b64decode(source.removeprefix("data:image/jpeg;base64,"))) for source in sources]
    assert len({picture.tobytes() for picture in pictures}) == 9 * 3 * 2

    printed = json.loads(toys.con2em("data", "check", root, "--json", "--config.data.test_domains=north").stdout)
    assert printed["images"]["north"][name] == 7
    assert printed["findings"]["target_classes"]["cases"] == [name]
