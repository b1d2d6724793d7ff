"""`con2em check-method` on methods that are really broken, and on one that only seems so."""

import pytest

from con2em_jax import UserError
from con2em_jax.training.checks import causes
from con2em_jax.training.checks.contract import check_method, run_checks
from con2em_jax.training.checks.toy_problem import toy_config
from con2em_jax.training.checks.trial import Trial
from tests import toys

SOURCE = """import jax, jax.numpy as jnp, numpy as np
from con2em_jax import Method, Rule, Setting, minimise
from con2em_jax.methods.kit import at_least
def build(parts, weight):
    def loss(params, state, batch, draws):
        z, metrics, penalty = parts.features(params, batch), {{}}, 0
        risk = parts.cross_entropy(parts.classify(params, z), batch.labels).mean()
        {line}
        return risk + weight * penalty, (state, metrics)
    rule = minimise(parts, loss, init=lambda key: ({{}}, {{"count": jnp.zeros((), int)}}))
    return {rule}
METHOD = Method("Mine", build, {{"weight": Setting({weight})}}, {declared})
"""
JAX_GRAD = "Rule(rule.init, lambda x, b, _: (parts.descend(x, jax.grad(parts.risk)(x.params, b)), {'loss': b.step}))"


def written(folder, line="pass", rule="rule", weight="1.0", declared=""):
    (folder / "mine.py").write_text(SOURCE.format(line=line, rule=rule, weight=weight, declared=declared))
    return str(folder / "mine.py")


def first_failure(file):
    """The later checks are not run."""
    failures = (f"{title}: {said}" for title, (status, said) in check_method(file, {}) if status == "FAILED")
    return next(failures, "")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"weight": "1.0, at_least(0), search=lambda rng: rng.normal()"}, ["in range:", "weight must be at least 0"]),
        ({"line": "if batch.step > 5: risk *= 2"}, ["compiles: mine.py, line 8: if batch.step", "with jnp.where"]),
        ({"line": "return risk"}, ["compiles:", "loss gives `loss, (state, metrics)`"]),
        ({"line": "penalty = z.mean(axis=(1, 2))"}, ["compiles:", "The loss must be one number"]),
        ({"rule": "Rule(rule.init, lambda learned, *_: (learned, {}))"}, ['The metrics have no "loss"']),
        ({"line": "state = {'count': z.mean((0, 1))}"}, ["state.count is int32 [] at first, and float32 [12] after"]),
        ({"line": "penalty = jnp.sqrt(0 * risk)"}, ["finite: The gradient is nan in step 0"]),
        ({"line": "penalty = (z[0, :, 0] ** 2).mean(where=batch.labels[0] == 0)"}, ["lack a class:", "0/0"]),
        ({"rule": JAX_GRAD}, ["hold the same state:", "parts.grad rather than jax.grad"]),
        ({"line": "risk *= np.random.rand()"}, ["follow the seed:", "Use jax.random"]),
    ],
)
def test_a_fault_is_named_with_its_cure(tmp_path, fault, message):
    said = first_failure(written(tmp_path, **fault))
    assert all(part in said for part in message), said


def test_the_command_arranges_its_devices_and_goes_on_past_a_failure(tmp_path):
    line = (
        "maps = []; parts.features(params, batch, after_stage=lambda stage, x: maps.append(x) or x);"
        " risk = -risk + (maps[0] @ jnp.ones(6)).mean()"
    )
    said = toys.con2em("check-method", written(tmp_path, line), status=2, env={"JAX_PLATFORMS": "cuda"})
    assert [line for line in said.stdout.splitlines() if not line.startswith(("ok", " "))] == [
        "FAILED   one device gives what four give",
        "FAILED   microbatches change nothing",
        "FAILED   the step can be traced on frozen features",
        "warning  matrix products are precise on a GPU",
        "skipped  a prediction depends only on what it may",
        "FAILED   it learns",
    ]
    assert all(cure in said.stdout for cure in ("batch.whole", "microbatches=False", "needs_images=True", "plus sign"))
    assert "failed 4 of the checks" in said.stderr


def test_a_weight_that_is_too_heavy_for_the_toy_is_no_fault(tmp_path):
    line = "penalty = (parts.features(params, parts.views[1]) ** 2).mean()"
    verdicts = dict(check_method(written(tmp_path, line, weight="1e6", declared="views=2, microbatches=False"), {}))
    others = [verdict for verdict in verdicts.values() if verdict.status != "ok"]
    assert others == [
        ("skipped", f"It {why}.") for why in ("takes none", "needs images", "has no predictor of its own")
    ]
    assert "weight=0.5" in verdicts["it learns"].remark


def test_the_toy_outlasts_a_warm_up_and_takes_only_settings_that_reach_it():
    assert toy_config("irm", {"method.lam": "2"}).method.to_dict() == {"name": "irm", "lam": 2, "warmup": 3}
    with pytest.raises(UserError, match=r"Did you mean 'method\.lam'"):
        toy_config("irm", {"method.lamb": "1"})


def test_an_error_in_a_variant_of_a_shipped_method_is_explained():
    assert causes.explain(TypeError("no such shape"), "cdann").startswith("TypeError: no such shape\nLabels are [N, B]")


PREDICTOR = """
import sys
import jax.numpy as jnp
from con2em_jax import Method
from con2em_jax.methods.kit import affine, find_method

def predict(params, query):
    z = query.encode(query.images)
    mean_of_real = jnp.average(z, axis=0, weights=query.real.astype(z.dtype))
    return affine(params["head"], {})

METHOD = Method("Mine", find_method("erm").build, predict=predict, test_batch={})
"""


@pytest.mark.parametrize(
    ("features", "test_batch", "status", "said"),
    [
        ("z - z.mean(axis=0)", 64, "FAILED", "query.real"),
        ("z - mean_of_real", 0, "FAILED", "test_batch"),
        ("z - mean_of_real", 64, "ok", ""),
        ("z", 0, "warning", "write an adapter"),
    ],
)
def test_a_predictor_is_held_to_its_query(tmp_path, features, test_batch, status, said):
    (tmp_path / "mine.py").write_text(PREDICTOR.format(features, test_batch))
    titles = ["the step compiles", "a prediction depends only on what it may"]
    *_, (_, verdict) = run_checks(Trial(str(tmp_path / "mine.py"), {}, num_devices=1), titles)
    assert verdict.status == status and said in verdict.remark


def test_a_file_that_exits_fails_with_its_line(tmp_path):
    (tmp_path / "mine.py").write_text(PREDICTOR.format("z", "sys.exit(0)"))
    assert "line 12: SystemExit" in toys.con2em("check-method", tmp_path / "mine.py", status=2).stderr
