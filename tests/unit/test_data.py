"""Finding, preparing, splitting and batching real files."""

import hashlib
import os
import random
import shutil
import socket
import sys
import tarfile
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from con2em_jax import UserError
from con2em_jax.data.images.crops import Cropper
from con2em_jax.data.images.decoding import decode
from con2em_jax.data.pipeline.batches import read_ahead
from con2em_jax.data.pipeline.splits import domainbed_seed, split, split_rows
from con2em_jax.data.sources.catalog import find_targets
from con2em_jax.data.sources.locate import find_collection
from con2em_jax.data.sources.options import Options
from con2em_jax.data.task import Task
from con2em_jax.runtime.devices import Devices
from tests import toys
from tests.damage import rot
from tests.toys import prepared

PACS_ARCHIVES = os.environ.get("CON2EM_PACS_ARCHIVES")


def test_split_seeds_and_sizes_are_domainbeds():
    for trial, domains in enumerate(toys.reference("pacs_splits").values()):
        for index, expected in enumerate(domains.values()):
            assert domainbed_seed(trial, index) == expected["seed"]
            parts = split_rows(expected["in"] + expected["out"], trial, index)
            assert [len(rows) for rows in parts] == [expected["in"], expected["out"]]


@pytest.mark.skipif(not PACS_ARCHIVES, reason="set CON2EM_PACS_ARCHIVES to a folder of <domain>.tar.gz")
def test_pacs_is_split_file_for_file_as_domainbed_does(tmp_path):
    for archive in Path(PACS_ARCHIVES).glob("*.tar.gz"):
        with tarfile.open(archive) as opened:
            opened.extractall(tmp_path, filter="data")
    dataset = prepared(tmp_path, name="pacs")
    for trial, domains in enumerate(toys.reference("pacs_splits").values()):
        assert dataset.domains == list(domains)
        for part, expected in zip(split(dataset, [], trial).validation, domains.values(), strict=True):
            names = [dataset.paths[part.domain][row].partition("/")[2] for row in part.rows]
            assert names[:3] == expected["first_out"]
            assert hashlib.sha256("\n".join(sorted(names)).encode()).hexdigest() == expected["out_sha256"]


def test_a_benchmarks_classes_and_files_are_in_torchvisions_order(photos, tmp_path):
    names = ["Zebra/1.png", "Zebra/z.png", "Zebra/sub/0.png", "ant/B.png", "ant/a.png"]  # as its ImageFolder has them
    for domain in ("art_painting", "cartoon", "photo", "sketch"):
        for name in [*names, "ant/moving.gif"]:
            (tmp_path / domain / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(photos / "east/red/red0.png", tmp_path / domain / name)
    dataset = prepared(tmp_path, name="pacs")
    assert (dataset.classes, dataset.labels[2]) == (["Zebra", "ant"], [0, 0, 0, 1, 1])
    assert dataset.paths[2] == [f"photo/{name}" for name in names]

    released = prepared(tmp_path, name="pacs", reading=1)
    assert released.classes == ["ant", "Zebra"]
    assert [Path(path).stem for path in released.paths[2]] == ["B", "a", "moving", "1", "0", "z"]


def test_a_split_has_every_row_once_and_no_empty_part():
    for size, trial, domain in np.random.default_rng(0).integers(2, 60, (100, 3)).tolist():
        inside, outside = split_rows(size, trial, domain)
        assert sorted([*inside, *outside]) == list(range(size))
        assert len(outside) == max(1, size // 5)


@pytest.mark.parametrize(
    ("settings", "held_out"),
    [({}, 10), ({"data.group_pattern": r"\d"}, 9), ({"data.given_split": True, "data.layout": "split/site/class"}, 10)],
)
def test_the_held_out_share_is_a_setting(settings, held_out, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "train").parent if "data.layout" in settings else photos
    task = Task.find(toys.config(root, {"data.holdout": 0.5, **settings}).data, trial=0)
    for splits in (task.splits, task.holding_out(0).splits):  # the second is a fold of `fit`
        assert [len(part.rows) for part in splits.validation + splits.oracle] == [held_out] * 3
        assert [len(part.rows) for part in splits.train + splits.test] == [21 - held_out] * 3


def test_preparing_keeps_order_and_pixels_without_tensorflow_or_the_network(root, tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: attempts.append(args) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: attempts.append(address))
    dataset = prepared(root, tmp_path / "cache")
    assert all(paths == sorted(paths) for paths in dataset.paths)
    for domain, row in dataset.places:
        path, site, label, _, _, content_hash, _ = dataset.examples[domain][row]
        assert (
            [site, label]
            == path.split("/")[:2]
            == [dataset.domains[domain], dataset.classes[dataset.labels[domain][row]]]
        )
        assert content_hash == hashlib.sha256((root / path).read_bytes()).hexdigest()
        np.testing.assert_array_equal(dataset.image(domain, row), decode((root / path).read_bytes()))
    assert not attempts
    assert "tensorflow" not in sys.modules
    assert sys.modules["tensorflow_datasets.core.utils.gcs_utils"]._is_gcs_disabled


def test_the_digits_share_no_image_between_domains():
    dataset = prepared("", name="digits")
    assert dataset.domains == ["deg00", "deg15", "deg30", "deg45"]
    assert dataset.classes == list("0123456789")
    assert len({name for names in dataset.paths for name in names}) == sum(map(len, dataset.paths)) == 1797


def test_the_fingerprint_follows_content_and_not_place(photos, root):
    seen = [prepared(photos).fingerprint]
    assert prepared(root).fingerprint == seen[0]
    first, second = root / "east/red/red0.png", root / "east/red/red1.png"
    for change in (
        lambda: shutil.copy(first, first.with_name("added.png")),
        lambda: shutil.copy2(first, second),
        lambda: first.rename(root / "east/blue/red0.png"),
    ):
        change()
        assert prepared(root).fingerprint not in seen
        seen.append(prepared(root).fingerprint)


def test_clutter_has_no_effect(photos, root):
    for name in (".DS_Store", "README.md", "logo.png", "east/red/._red0.png", "east/red/Thumbs.db", "__MACOSX/a/b.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("clutter")
    shutil.copytree(root / "east/red", root / "east/.ipynb_checkpoints")
    (root / "east/red/loop").symlink_to(root / "east")
    (root / "east/red/up").symlink_to(root.parent)
    shutil.copytree(photos / "east", root.parent / "a neighbour")
    assert prepared(root).fingerprint == prepared(photos).fingerprint


def test_classes_are_matched_by_name_and_any_domain_name_works(root):
    shutil.rmtree(root / "north/green")
    (root / "south/green").rename(root / "south/Green")
    (root / "south/owl").mkdir()
    (root / "east").rename(root / "all")
    (root / "north").rename(root / "Zürich, +90%")
    dataset = prepared(root)
    assert dataset.domains == ["Zürich, +90%", "all", "south"]
    assert dataset.classes in (["blue", "green", "red"], ["blue", "Green", "red"])
    assert [sorted(set(labels)) for labels in dataset.labels] == [[0, 2], [0, 1, 2], [0, 1, 2]]
    assert find_targets("Zürich, +90%", dataset.domains) == [0]
    assert find_targets("south, all,", dataset.domains) == [1, 2]


def test_a_class_that_only_a_target_has_does_not_widen_the_head(root):
    (root / "south/red").rename(root / "south/amber")
    splits = split(prepared(root), [2], trial=0)
    assert (splits.classes, splits.num_learned) == (["blue", "green", "red", "amber"], 3)
    for part in splits.train + splits.test:
        names = [splits.dataset.paths[part.domain][row].split("/")[1] for row in part.rows]
        assert [splits.classes[label] for label in part.labels] == names


def test_a_lone_folder_above_the_sites_or_above_the_classes_is_passed_through(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "download/sites")
    for site in ("east", "south"):
        shutil.rmtree(tmp_path / "download/sites" / site)
        shutil.copytree(photos / site, tmp_path / "download/sites" / site / "images")
    for stray in ("north/logo.png", "east/images/sheet.png"):
        shutil.copy(photos / "east/red/red0.png", tmp_path / "download/sites" / stray)
    assert prepared(tmp_path).fingerprint == prepared(photos).fingerprint


def test_a_scan_finds_just_the_images_of_any_tree_in_the_protocols_order(tmp_path):
    names = ["all", "Zürich", "+90%", "a b", "猫", "007", "x.jpg", "Dog", "cat", "_b"]
    for seed in range(40):
        rng, root = random.Random(seed), tmp_path / str(seed)
        top, expected = root.joinpath(*rng.sample(names, rng.randint(0, 2))), {}
        for domain in rng.sample(names, rng.randint(2, 4)):
            folder = tmp_path / f"linked{seed}{domain}" if rng.random() < 0.3 else top / domain
            wrapper = rng.choice(["", "images"])
            for label in sorted(["fox", *rng.sample(names, rng.randint(1, 3))], key=str.casefold):
                (folder / wrapper / label).mkdir(parents=True)
                (folder / wrapper / label / rng.choice(["._a.jpg", "Thumbs.db", "a.xmp", "README"])).touch()
                for name in sorted(name + rng.choice([".JPG", ".png"]) for name in rng.sample(names, 2)):
                    (folder / wrapper / label / name).touch()
                    expected.setdefault(domain, []).append((f"{domain}/{label}/{name}", domain, label))
            if folder.parent != top:
                top.mkdir(parents=True, exist_ok=True)
                (top / domain).symlink_to(folder)
        for reading in (1, 3):
            found = find_collection("folder", str(root), options=Options(reading))
            assert found.domains == tuple(sorted(expected)), seed
            assert [row[:3] for row in found.examples()] == [row for site in found.domains for row in expected[site]], (
                seed
            )


def test_under_the_first_reading_a_wrong_layout_names_the_right_one(photos, root, tmp_path):
    def scan(folder):
        return find_collection("folder", str(folder), options=Options(reading=1))

    for name in ("east/train", "east/test", "north/train", "north/test"):
        shutil.copytree(photos / "east", tmp_path / "split" / name)
    with pytest.raises(UserError, match=r"which folder of east/test/blue/blue0\.png is the class"):
        scan(tmp_path / "split")
    with pytest.raises(UserError, match="ROOT/domain/class/image"):
        scan(root / "east")
    with pytest.raises(UserError, match="does not exist"):
        scan(root / "west")


def test_a_prepared_copy_that_fails_as_it_is_read_is_made_again_by_the_next_command(root, tmp_path):
    dataset = prepared(root, tmp_path / "cache")
    rot(next(dataset.folder.glob("*.array_record*")))
    with pytest.raises(UserError, match="Run the same command again"):
        prepared(root, tmp_path / "cache").image(0, 0)
    assert prepared(root, tmp_path / "cache").image(0, 0).size == (12, 10)


def test_batches_are_balanced_and_ignore_the_workers_and_the_first_step(photos):
    splits = split(prepared(photos), [2], trial=0)

    def batches(steps, workers, seed=0):
        def load(step):
            return toys.training_batch(splits, Cropper(8, 0.7, True), seed, step, 5)

        with read_ahead(load, steps, workers) as found:
            return list(found)

    first = batches(range(6), workers=1)
    toys.assert_identical(batches(range(3, 6), workers=4), first[3:])
    assert len({images.tobytes() for images, _ in first + batches(range(6), 2, seed=1)}) == 12
    for images, labels in first:
        assert images.shape == (1, 2, 5, 8, 8, 3)
        np.testing.assert_array_equal(2 - images.mean(axis=(3, 4)).argmax(axis=-1), labels)  # blue, green, red


def test_training_reads_the_sources_in_parts_and_each_host_only_its_share(photos, monkeypatch):
    splits, reads = split(prepared(photos), [2], trial=0), []
    original = type(splits.dataset).image
    monkeypatch.setattr(type(splits.dataset), "image", lambda self, *key: reads.append(key) or original(self, *key))

    def batch(step, devices=None):
        return toys.training_batch(splits, Cropper(8, 0.7, True), 0, step, 8, devices)[0]

    share = batch(0, Devices(tuple(jax.devices()[:2]), host=1, num_hosts=2))
    assert len(reads) == 2 * 4
    np.testing.assert_array_equal(np.concatenate(share, axis=1), batch(0)[0, :, 4:])
    for step in range(30):
        batch(step)
    assert set(reads) == {(part.domain, row) for part in splits.train for row in part.rows}
    assert not set(reads) & {(part.domain, row) for part in splits.validation + splits.test for row in part.rows}


def test_twenty_sites_share_the_workers_and_a_workers_error_arrives(tmp_path):
    splits = split(prepared(toys.write_sites(tmp_path, [f"site{i}" for i in range(20)], per_class=1)), [], trial=0)
    threads = set()

    def load(step):
        threads.add(threading.get_ident())
        if step == 9:
            raise UserError("from a worker")
        return toys.training_batch(splits, Cropper(8, 1, False), 0, step, 2)

    with pytest.raises(UserError, match="from a worker"), read_ahead(load, range(10), workers=2) as batches:
        list(batches)
    assert len(threads) <= 2
