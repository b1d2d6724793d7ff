"""What a sweep plans: its draws, its jobs and its refusals."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

from con2em_jax import Method, Setting, UserError, default_sweep, load_config
from con2em_jax.methods import IN_THE_PAPER, METHODS, find_method
from con2em_jax.sweeps.definition import load_sweep
from con2em_jax.sweeps.local import share_machine
from con2em_jax.sweeps.plan import draw_settings, plan, searches
from con2em_jax.sweeps.slurm import Request, minutes
from con2em_jax.training.configure import declaration
from tests.toys import REPOSITORY


def planned(name, settings=None, **flags):
    return plan(load_sweep(str(name), flags, settings or {}))


def draws(method, dataset, trial=0):
    found = [draw_settings(searches(method, dataset), draw, trial) for draw in range(1, 101)]
    return {key: [drawn[key] for drawn in found] for key in found[0]}


def test_100_draws_of_every_searched_setting_vary_and_are_allowed():
    distinct = {  # most searches are shared among methods and data sets
        (key, search): name
        for name, dataset in itertools.product(METHODS, ["pacs", "domain_net", "colored_mnist"])
        for key, search in searches(find_method(name), dataset).items()
    }
    for (key, search), name in distinct.items():
        setting = declaration(key, name)
        values = {setting.check(key, draw_settings({key: search}, draw, trial=0)[key]) for draw in range(1, 101)}
        assert len(values) > 1, (name, key)


def test_the_draws_fill_the_corrected_ranges_of_table_ii():
    found = draws(find_method("con2em"), "pacs")
    ranges = {
        "train.learning_rate": (1e-5, 10**-3.5),
        "train.weight_decay": (1e-6, 1e-2),
        "train.batch_size": (8, 45),
        "method.alpha": (0.1, 10),
        "method.beta": (1e-3, 0.1),
    }
    assert set(found.pop("model.dropout")) == {0, 0.1, 0.5} and found.keys() == ranges.keys()
    places = {key: np.log(np.divide(found[key], low)) / np.log(high / low) for key, (low, high) in ranges.items()}
    assert all(0 <= place.min() < 0.1 and 0.9 < place.max() <= 1 for place in places.values())
    assert np.abs(np.corrcoef(list(places.values())) - np.eye(5)).max() < 0.35
    assert set(draws(find_method("con2em_l"), "pacs")["train.batch_size"]) <= set(range(70, 100))


def test_a_draw_ignores_other_settings_and_differs_by_trial():
    plain = Method("Plain", None, {"b": Setting(1.0, search=lambda rng: rng.uniform())})
    wider = Method("Wider", None, {"a": Setting(1.0, search=lambda rng: rng.uniform()), **plain.settings})
    assert draws(plain, "pacs").items() <= draws(wider, "pacs").items()
    assert draws(plain, "pacs")["method.b"] != draws(plain, "pacs", trial=1)["method.b"]


def test_the_shipped_sweeps_have_the_protocols_size_and_begin_with_the_defaults():
    photos = {"datasets": "vlcs,pacs,office_home,terra_incognita,domain_net", "methods": "con2em"}
    jobs = planned("table1", **photos)
    assert len(jobs) == 1320 and all("," not in job.settings["data.test_domains"] for job in jobs)
    assert [job.settings["draw"] for job in jobs[:67]] == [0] * 66 + [1]
    assert jobs[0].settings["train.learning_rate"] == load_config("vlcs").train.learning_rate
    assert len(planned("table1", **photos, protocol="budget")) == 22 * (20 + 2)
    assert {job.settings["method.name"] for job in planned("table1", trials=1, draws=1)} == set(IN_THE_PAPER)
    sizes = {
        name: len(planned(name)) for name in ("table3", "figure6", "digits", "pacs_cpu", "pacs_short", "pacs_worth")
    }
    assert sizes == {"table3": 960, "figure6": 108, "digits": 156, "pacs_cpu": 36, "pacs_short": 12, "pacs_worth": 100}


def test_the_sweeps_for_diwa_give_each_trial_runs_with_one_start_and_several_seeds():
    assert len(planned("diwa", methods="erm", trials=1)) == 22 * 18 and len(planned("diwa_digits")) == 4
    jobs = planned("seventy", {"model.batch_norm": "frozen"})  # which spares tracing the encoder
    assert len(jobs) == 22 * 2 * 3 * 6
    seeds = {job.settings["seed"]: job.settings["trial"] for job in jobs}
    assert sorted(seeds.values()) == [0] * 6 + [1] * 6 + [2] * 6 and (seeds[0], seeds[1], seeds[2]) == (0, 1, 2)
    assert {(job.settings["model.head"], job.keep) for job in jobs} == {("probe", "model")}


def test_a_fixed_setting_is_not_searched():
    ablated = [job.settings for job in planned("table3", {"train.batch_size": "7"}) if "L_dis" in job.name]
    assert {(settings["method.beta"], settings["train.batch_size"]) for settings in ablated} == {(0.0, 7)}
    assert len({settings["method.alpha"] for settings in ablated}) == 1 + 19 * 3


def test_only_leave_one_domain_out_adds_jobs_with_two_targets():
    jobs = planned("figure6", targets="sketch", trials=1, selection="leave_one_domain_out")
    held_out = {job.settings["data.test_domains"] for job in jobs}
    assert held_out == {"sketch", "art_painting,sketch", "cartoon,sketch", "photo,sketch"}


def documented(page, heading):
    """The first two columns of a page's table whose header begins with `heading`, as lists of what is in backticks."""
    table = (REPOSITORY / f"docs/{page}.md").read_text(encoding="utf-8").split(f"\n| {heading} |")[1].split("\n\n")[0]
    lines = [line.split("|")[1:3] for line in table.splitlines()[2:]]
    return [[re.findall("`(.*?)`", entry) for entry in line] for line in lines]


def test_the_manual_lists_the_keys_of_a_sweep_with_their_defaults():
    defaults = {
        key: [str(value)] if isinstance(value, str | int) else list(value) for key, value in default_sweep().items()
    }
    assert {key: default for (key,), default in documented("sweeps", "key")} == defaults | {"label": []}


def test_the_manual_lists_the_shipped_sweeps_the_searched_settings_and_slurms_defaults():
    listed = [name for names, _ in documented("sweeps", "shipped sweep") for name in names]
    assert sorted(listed) == sorted(path.stem for path in REPOSITORY.glob("configs/sweeps/[!_]*.py"))
    assert {key for (key,), _ in documented("sweeps", "setting")} == searches(find_method("erm"), "pacs").keys()
    defaults = {f"--{name}": [str(value)] for name, value in dataclasses.asdict(Request()).items() if value}
    assert {flag: default for (flag,), default in documented("clusters", "flag") if default} == defaults


def test_a_plain_config_dict_serves_as_a_sweep(tmp_path):
    keys = "{'datasets': 'digits', 'methods': ['erm', 'coral'], 'grid': {'method': {'gamma': (1, 2)}}, 'trials': 1}"
    (tmp_path / "s.py").write_text(f"from ml_collections import ConfigDict\nget_config = lambda: ConfigDict({keys})")
    names = [job.name for job in planned(tmp_path / "s.py", targets="deg00")]
    of_coral = [f"digits/coral/deg00/trial0-draw00-gamma={gamma}" for gamma in (1.0, 2.0)]
    assert names == ["digits/erm/deg00/trial0-draw00", *of_coral]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"methods": "erm,corral"}, "Did you mean 'coral'"),
        ({"targets": "skech"}, "Did you mean 'sketch'"),
        ({"datasets": "pacz"}, "Did you mean 'pacs'"),
        ({"trails": 3}, "Did you mean 'trials'"),
        ({"grid": {"method.lamb": [1]}}, "Did you mean 'method.lam'"),
        ({"grid": {"train.step": [1]}}, "Did you mean 'train.steps'"),
        ({"grid": {"method.lam": [0.5, 2]}}, "between 0 and 1"),
        ({"grid": {"method.lam": 0.5}}, "must be a list"),
        ({"grid": {"seed": [0, 1]}}, "a seed must not be"),
        ({"settings": {"trial": 1}}, "Set its trials"),
        ({"protocol": "budget", "seeds": 2}, "one seed a trial"),
        ({"settings": {"model.head": "probe", "model.weights": "none"}}, "needs a pretrained encoder"),
        ({"trials": 0}, "at least 1"),
        ({"methods": "dann", "grid": {}, "targets": "photo,cartoon,sketch"}, "at least 2 source domains"),
        ({"protocol": "budget", "selection": "leave_one_domain_out"}, "Use the full protocol"),
    ],
)
def test_a_mistake_is_named_before_any_job_runs(keys, words):
    with pytest.raises(UserError, match=words):
        planned("figure6", **keys)


def test_blocks_that_would_share_a_job_need_a_label():
    with pytest.raises(UserError, match="Give a block a label"):
        planned("table3", label="")


def test_each_job_gets_a_gpu_or_its_share_of_the_machine():
    assert share_machine(2, ["2", "5"], [0, 1, 2, 3]) == [
        ({"CUDA_VISIBLE_DEVICES": "2"}, [0, 2]),
        ({"CUDA_VISIBLE_DEVICES": "5"}, [1, 3]),
    ]
    crowded = [environment for environment, _ in share_machine(3, ["0"], [0, 1])]
    assert len(crowded) == 3 and sum(float(names["XLA_PYTHON_CLIENT_MEM_FRACTION"]) for names in crowded) < 0.9
    assert [cores for _, cores in share_machine(2, [], [4, 5, 6])] == [[4, 6], [5]]


def test_time_is_read_as_sbatch_reads_it():
    limits = {"90": 90, "1:30": 2, "4:00:00": 240, "1-2": 1560, "1-2:03": 1563, "0-0:01:01": 2}
    assert {limit: minutes(limit) for limit in limits} == limits
    with pytest.raises(UserError, match="--time must be"):
        minutes("4h")


def test_an_ablation_goes_with_the_method_that_a_flag_leaves_out():
    assert {job.row for job in plan(load_sweep("digits", {"methods": "erm"}, {}))} == {"digits/erm"}
