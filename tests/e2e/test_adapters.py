"""Test-time adaptation. The reference is what the authors' code gave in float64: T3A at ff8cde5, Tent at e9e926a."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from con2em_jax import UserError, evaluate, train
from con2em_jax.encoders.description import Encoder, Preprocessing
from con2em_jax.evaluation.adapters import find_adapter, stream
from con2em_jax.reports.document import Report
from con2em_jax.storage import adaptations
from con2em_jax.sweeps import adapting
from tests import toys
from tests.fitting import con2em


class Small(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Dense(5, use_bias=False, name="dense")(images)
        return jnp.tanh(nn.BatchNorm(use_running_average=True, name="norm")(x)).mean(axis=(1, 2))


@pytest.mark.parametrize("case", toys.reference("adapters"))
def test_an_adapter_answers_a_stream_as_its_reference_does(case):
    rng, (name, key, value) = np.random.default_rng(0), re.split("[ =]", case)
    dense, kernel, bias, batches = (rng.normal(size=shape) for shape in [(3, 5), (5, 3), 3, (4, 6, 2, 2, 3)])
    encoder = {"dense": {"kernel": dense}, "norm": {"scale": np.ones(5), "bias": np.zeros(5)}}
    variables = {
        "params": {"encoder": encoder, "head": {"kernel": kernel, "bias": bias}},
        "stats": {"batch_stats": {"norm": {"mean": np.zeros(5), "var": np.ones(5)}}},
    }
    with jax.enable_x64(True):
        trained, adapter = stream._trained(Encoder("small", Small(), Preprocessing(2)), variables), find_adapter(name)
        state, step = adapter.build(trained, **{key: int(value)}, **({"learning_rate": 0.1} if name == "tent" else {}))
        step = jax.jit(step)
        for images, expected in zip(batches, toys.reference("adapters")[case], strict=True):
            state, logits = step(state, images if adapter.needs_images else trained.encode(trained.params, images), 0)
            np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-9)


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    train(toys.config(photos, toys.PLAIN, "erm"), workdir := tmp_path_factory.mktemp("adapted"))
    return workdir


def adapted(workdir, adapter, **settings):
    backbone = toys.TINY["model.backbone"]
    return evaluate(workdir, adapt=adapter, adapt_settings=settings, backbone=backbone)["test_log_loss"]["south"]


def test_the_stream_is_seeded_keeps_each_answer_with_its_label_and_lets_gradients_act(trained, tmp_path):
    before, plain = toys.contents(trained), adapted(trained, None)
    page = (toys.REPOSITORY / "docs/test_time.md").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    assert adapted(trained, tmp_path / "mine.py", rate=0, batch_size=5) == pytest.approx(plain, rel=1e-5)
    assert adapted(trained, tmp_path / "mine.py", rate=1, batch_size=5) != pytest.approx(plain, rel=1e-3)

    slow, fast = (adapted(trained, "tent", learning_rate=rate, batch_size=5) for rate in (1e-9, 0.1))
    assert slow != pytest.approx(fast, rel=1e-3) and slow != pytest.approx(plain, rel=1e-3)
    assert adapted(trained, "tent", learning_rate=0.1, batch_size=5) == fast
    assert adapted(trained, "tent", learning_rate=0.1, batch_size=5, seed=1) != fast
    assert toys.contents(trained) == before


def test_the_command_says_what_adapted_and_names_mistakes(trained):
    command = ["eval", f"--workdir={trained}", f"--config.model.backbone={toys.TINY['model.backbone']}"]
    printed, _ = con2em(*command, "--adapt=t3a", "--config.adapt.supports=5")
    assert "Adapted by T3A" in printed and "supports=5" in printed and "calibration error" in printed
    assert "adapt.supports" in con2em(*command, "--adapt=t3a", "--config.adapt.support=5", status=2)[1]
    assert "--adapt" in con2em(*command, "--config.adapt.supports=5", status=2)[1]
    with pytest.raises(UserError, match="tent"):
        adapted(trained, "tnet")


def test_a_search_scores_the_targets_only_once_it_has_chosen(trained, tmp_path, monkeypatch):
    asked, scores = [], stream.Stream.scores
    monkeypatch.setattr(adaptations, "folder_of", lambda *_: tmp_path)
    monkeypatch.setattr(stream.Stream, "scores", lambda *call: asked.append(call[1:]) or scores(*call))
    adapting.search(trained, "t3a", "erm", toys.TINY["model.backbone"])
    stored = adaptations.read(tmp_path)
    assert [{part.domain for part in parts} for parts, _ in asked] == [{0, 1}] * 5 + [{2}]
    assert asked[-1][1] == stored.settings == max(stored.tried, key=lambda trial: trial["validation"])["settings"]


def test_a_sweep_over_sources_adapts_its_finished_runs_and_the_report_marks_them(photos, tmp_path):
    block = {"methods": "erm", "trials": 1, "targets": (), "sources": "each"}
    command = ["sweep", toys.write_sweep(tmp_path / "sweep.py", photos, block), f"--workdir={tmp_path / 'out'}"]
    con2em(*command, "--sources=east")
    run = tmp_path / "out/folder/erm/north+south/trial0-draw00"
    records = (run / "results.jsonl").read_bytes()
    con2em(*command, "--adapters=t3a", "--keep=records", "--config.data.title=Mine")
    assert (run / "results.jsonl").read_bytes() == records
    assert json.loads(con2em(*command, "--adapters=t3a", "--status", "--json")[0])["done"] == 3

    grids = {grid.title: grid for grid in Report.of(tmp_path / "out").grids}
    table = grids["Mine, one source: source by target"]
    rows = {row[0]: row[1:4] for row in table.rows}
    for name, scores in [("ERM", json.loads(records)), ("ERM (T3A) *", adaptations.read(run / "adapted-t3a").scores)]:
        assert rows[f"{name} from east"] == ["-", *(f"{100 * scores[f'env{at}_in_acc']:.1f}" for at in (1, 2))]
    assert len(rows) == 6 and any(note.startswith("* ERM (T3A) saw the target's pictures") for note in table.notes)
    assert [row[0] for row in grids["Mine, one source: calibration"].rows] == ["ERM", "ERM (T3A) *"]
