"""What every method must do, and what each declares."""

import ast
import json
import re

import jax
import pytest

import con2em_jax
from con2em_jax import UserError, load_config, train
from con2em_jax.methods import METHODS, TRAINED, find_method, kit
from con2em_jax.training.checks.contract import CHECKS, Verdict, check_method, run_checks
from con2em_jax.training.checks.trial import Trial
from con2em_jax.training.requirements import warn_of_idleness, works_on_images
from tests import toys

GENTLE = {"method.lam": 0.5, "method.beta": 0.5, "method.later_rate": 0.02, "method.disc_width": 4}
GENTLE |= {"method.disc_depth": 3, "method.disc_steps": 1, "method.ib_lam": 0.5, "method.ib_warmup": 4}

# Compiling is the cost. Comparing one device with four takes a second program, so one method for each way to use the
# parts does that: a state, mixed images, pieces of a batch, `batch.whole`, `after_stage`, `read_maps` and second
# derivatives. The others meet four devices in test_method_references.py.
COMPARED = ("con2em", "mixup", "pgrad", "arm", "mixstyle", "miro", "iga")
COMPARISONS = ("random draws follow the seed", "one device gives what four give", "microbatches change nothing")
# A method that adds no parameters, state or draws runs whole in that file, so here it is only traced.
RUNS = ("all stays finite", "a source domain may lack a class", "all devices hold the same state")
RUNS += ("a checkpoint resumes exactly", "it learns")
ONLY_TRACED = "irm vrex eqrm fish coral mmd rdm sagm rsc sd andmask sandmask ib_erm ib_irm cad condcad".split()  # noqa: SIM905
PAGE = (toys.REPOSITORY / "docs/methods.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [name for name in TRAINED if name != "con2em_l"])
def test_a_method_keeps_the_contract(name, caplog):
    settings = {key: value for key, value in GENTLE.items() if key in find_method(name).defaults_on("folder")}
    num_programs = 2 if name in COMPARED else 0 if name in ONLY_TRACED else 1
    left_out = {2: (), 1: COMPARISONS, 0: (*COMPARISONS, *RUNS)}[num_programs]
    trial = Trial(name, settings, is_strict=True, num_devices=4 if name in COMPARED else 1)
    with jax.log_compiles():
        verdicts = dict(run_checks(trial, [title for title in CHECKS if title not in left_out]))
    # Not even a remark is allowed, such as that it needed more steps or gentler settings to learn.
    allowed = {Verdict("ok"), Verdict("skipped", "It takes none."), Verdict("skipped", "It needs images.")}
    allowed.add(Verdict("skipped", "It has no predictor of its own."))
    assert not [f"{title}: {verdict.remark}" for title, verdict in verdicts.items() if verdict not in allowed]
    assert toys.pmap_compilations(caplog) == max(num_programs, 1)  # JAX logs this when it lowers
    if name in ONLY_TRACED:
        assert trial.start.params.keys() == {"encoder", "head"} and trial.start.method_state == ()


@pytest.mark.parametrize("name", ["con2em_l", *(name for name in METHODS if name not in TRAINED)])
def test_the_other_methods_searches_vary_and_stay_in_range(name):
    assert next(check_method(name, {})) == ("presets and searches stay in range", Verdict("ok"))


def test_defaults_and_searches_follow_the_data_set():
    def defaults(config, *keys):
        return [load_config(config)[key] for key in keys]

    keys = ("train.batch_size", "method.lam", "method.kappa", "method.warmup")
    assert defaults("pacs:rdm", *keys) == [88, 5, 0.004, 1500]
    assert defaults("terra_incognita:rdm", *keys) == [40, 5, 0, 1500]
    assert defaults("domain_net:rdm", *keys) == [40, 0.5, 0, 2400]
    assert defaults("colored_mnist:rdm", *keys) == [64, 5, 0.004, 1500]
    assert defaults("office_home:sagm", "train.learning_rate", "method.alpha", "model.dropout") == [1e-5, 5e-4, 0.5]
    assert [load_config(f"{name}:dann").method.disc_rate for name in ("vlcs", "colored_mnist")] == [5e-5, 1e-3]
    assert [load_config(f"{name}:arm").train.batch_size for name in ("vlcs", "colored_mnist")] == [8, 64]
    assert find_method("rdm").searches_on("office_home")["method.kappa"] is None
    assert find_method("rdm").searches_on("pacs")["method.kappa"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        *((name, {"data.test_domains": "east,south"}, "2 source domains") for name in ("dann", "mldg", "eqrm")),
        *((name, {"train.batch_size": 1}, "at least 2") for name in ("irm", "coral", "fishr", "rdm", "tcri")),
        ("pgrad", {"train.batch_size": 2}, "train.batch_size of at least 3"),
        *((name, {"train.microbatch": 4}, "takes no train.microbatch") for name in ("arm", "mixstyle")),
    ],
)
def test_a_method_refuses_what_it_cannot_work_with_before_any_work(photos, tmp_path, name, settings, message):
    with pytest.raises(UserError, match=message):
        train(toys.config(photos, {**settings, "data.cache_dir": str(tmp_path / "cache")}, name), tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "steps", "sources", "said"),
    [
        ("irm", 500, 3, "500 steps never leaves IRM's warm-up of 500"),
        ("irm", 501, 1, ""),
        ("eqrm", 2500, 3, "warm-up of 2500"),
        ("coral", 1, 1, "does what ERM does"),
        ("erm", 1, 1, ""),
    ],
)
def test_a_method_that_would_be_idle_gets_a_warning(capsys, name, steps, sources, said):
    warn_of_idleness(load_config(f"digits:{name}", {"train.steps": steps}), sources)
    warning = capsys.readouterr().err
    assert said in warning if said else not warning


def test_the_page_lists_every_method_with_its_title_and_its_default_settings():
    rows = re.findall(r"^\| `(\w+)` \| \[(\w+)\]\(\.\./con2em_jax/methods/\1\.py\) .* \|(.*)\|$", PAGE, re.MULTILINE)
    assert [name for name, _, _ in rows] == list(METHODS)
    documented = {}
    for name, title, text in rows:
        listed = {key: json.loads(value) for key, value in re.findall(r"`(\w+)` ([\d.e-]*\d|true|false)", text)}
        like = re.match(r" As `(\w+)`", text)
        documented[name] = (documented[like[1]] if like else {}) | listed
        if name == "con2em":  # its variants are on its page, and are off by default
            variants = (toys.REPOSITORY / "docs/method.md").read_text(encoding="utf-8").split("\n## Variants")[1]
            switches = re.findall(r"^\| `(\w+)` \|", variants.split("\n#")[0], re.MULTILINE)
            documented[name] |= dict.fromkeys(switches, False)
        method = find_method(name)
        assert title == method.title
        assert documented[name] == {key: setting.default for key, setting in method.settings.items()}, name


@pytest.mark.parametrize(
    ("row", "refuses"),
    [
        ("One source domain", lambda method: method.min_domains > 1),
        ("A batch size of 1", lambda method: method.min_batch_size > 1),
        ("`train.microbatch`", lambda method: not method.microbatches),
        ("`model.frozen`", works_on_images),
    ],
)
def test_the_page_lists_the_methods_that_refuse_a_run(row, refuses):
    titles = [method.title for method in map(find_method, METHODS) if refuses(method)]
    assert f"| {row} | {', '.join(titles)} |" in PAGE


def test_the_loop_and_the_step_name_no_method():
    names = [name for name in METHODS if name != "swad"]  # which is named after the option that it turns on
    for path in (toys.REPOSITORY / "con2em_jax/training").glob("*.py"):
        assert not re.search(rf"""["'.]({"|".join(names)})\b""", path.read_text(encoding="utf-8")), path


@pytest.mark.parametrize("name", METHODS)
def test_a_shipped_method_imports_public_names_alone(name):
    tree = ast.parse((toys.REPOSITORY / f"con2em_jax/methods/{name}.py").read_bytes())
    public = {"con2em_jax": con2em_jax.__all__, kit.__name__: kit.__all__}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("con2em_jax"):
            assert {alias.name for alias in node.names} <= set(public.get(node.module, ()))
