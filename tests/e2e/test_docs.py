"""The docs' examples run, and their names and links exist."""

import importlib
import re

import pytest

import con2em_jax
from con2em_jax.cli import flags
from con2em_jax.config.defaults import FREE_SETTINGS, SETTINGS
from con2em_jax.methods import METHODS, find_method, kit
from con2em_jax.sweeps.definition import load_sweep
from con2em_jax.sweeps.plan import plan
from con2em_jax.training.configure import validate
from con2em_jax.training.requirements import works_on_images
from tests import toys

PAGES = [toys.REPOSITORY / "README.md", *sorted((toys.REPOSITORY / "docs").glob("*.md"))]


def text(page):
    return page.read_text(encoding="utf-8")


EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
JOBS = {"sweeps": (1 + 3) * 4 * 3, "tutorial_compare": 3 * 2 * 3}  # of the pages whose example is a sweep
# test_user_code.py runs the files of add_a_method.md and encoders.md, and test_adapters.py that of test_time.md.
_RUN_ELSEWHERE = ("add_a_method", "encoders", "test_time")
WITH_EXAMPLES = [page for page in PAGES if "```python" in text(page) and page.stem not in _RUN_ELSEWHERE]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(EXAMPLE, text(page)):
        exec(example, names)
    if page.stem in JOBS:
        method = re.findall(EXAMPLE, text(page.with_stem("add_a_method")))[0]
        (tmp_path / "anchor.py").write_text(method)
        (tmp_path / "mine.py").write_text(example)
        assert len(plan(load_sweep("mine.py", {}, {}))) == JOBS[page.stem]
    elif "get_config" in names:
        assert names["get_config"]("erm").method.name == "erm"
    elif "augment" in names:
        (tmp_path / "blur.py").write_text(example)
        validate(con2em_jax.load_config("digits", {"data.augmentation": "blur.py"}))
    else:
        assert names["probabilities"].shape == (1, 10)
        assert names["bank"].seen.all()
        assert names["metrics"]["loss_real"] < 0.5


def test_the_api_page_lists_exactly_the_public_names():
    listed = re.findall(r"^\| `(\w+)", text(toys.REPOSITORY / "docs/api.md").split("\n## ")[1], re.MULTILINE)
    assert sorted(listed) == sorted(con2em_jax.__all__)
    assert all(callable(getattr(con2em_jax, name)) for name in listed)


def test_the_api_page_lists_exactly_the_kit():
    section = text(toys.REPOSITORY / "docs/api.md").split("\n## ")[2]
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)[(`]", first_cells)) == sorted(kit.__all__)


@pytest.mark.parametrize(
    ("page", "opening", "belongs"),
    [
        ("training", "need images | ", works_on_images),
        ("training", "shape the features | ", lambda method: method.shapes_features and not works_on_images(method)),
        ("deploy", "predictor of its own (", lambda method: method.predict),
    ],
)
def test_a_list_of_methods_is_complete(page, opening, belongs):
    listed = re.match(r"[\w, ]+", text(toys.REPOSITORY / f"docs/{page}.md").split(opening)[1])[0]
    assert set(listed.strip().split(", ")) == {method.title for method in map(find_method, METHODS) if belongs(method)}


def test_the_settings_page_lists_exactly_the_shared_settings_with_their_defaults():
    section = text(toys.REPOSITORY / "docs/settings.md").split("\n## Keys")[1]
    rows = re.findall(r"^\| `([\w.]+)` \|(.*?)\|(.*)", section, re.MULTILINE)
    assert {key for key, _, _ in rows} == SETTINGS.keys() - {"method.name"}
    for key, default, meaning in rows:
        assert SETTINGS[key].parse(key, default.strip(" `")) == SETTINGS[key].default, key
        assert ("*Free*" in meaning) == (key in FREE_SETTINGS), key


def test_the_settings_page_lists_exactly_the_configs():
    section = text(toys.REPOSITORY / "docs/settings.md").split("\n## ")[1]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
    assert sorted(listed) == sorted(path.stem for path in (toys.REPOSITORY / "configs").glob("[!_]*.py"))


def test_the_api_page_lists_exactly_the_commands_and_their_flags(capsys):
    def flags_in_help(*command):
        with pytest.raises(SystemExit):
            flags.parse([*command, "--help"])
        usage = capsys.readouterr().out.split("\n\n")[0]
        return usage, set(re.findall(r"--\w+", usage))

    rows = re.findall(r"^\| `con2em ([a-z -]+).*?` \|(.*)", text(toys.REPOSITORY / "docs/api.md"), re.MULTILINE)
    for command, listed in rows:
        assert set(re.findall(r"--\w+", listed)) == flags_in_help(*command.split())[1], command
    commands = re.search(r"\{(.*)\}", flags_in_help()[0])[1].split(",")
    assert {command.split()[0] for command, _ in rows} == set(commands)


def test_the_citation_has_the_packages_version():
    assert f"\nversion: {con2em_jax.__version__}\n" in text(toys.REPOSITORY / "CITATION.cff")


def test_the_method_page_points_at_real_code():
    pointers = re.findall(
        r"\[`(\w+)[\w.]*`\]\(\.\./(con2em_jax/[\w/]+)\.py\)", text(toys.REPOSITORY / "docs/method.md")
    )
    assert len(pointers) >= 10
    for name, module in pointers:
        assert hasattr(importlib.import_module(module.replace("/", ".")), name)


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text(page)):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
