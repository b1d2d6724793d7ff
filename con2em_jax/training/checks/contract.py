"""The checks of `con2em check-method`, which say what every method must do. They need four CPU devices.

Each takes a `Trial`. It raises a `UserError` if the method fails, and a `_Remark` for any other verdict with words.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.data.sources.catalog import DATASETS
from con2em_jax.methods import find_method
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, Checkpoints
from con2em_jax.training.checks import causes, toy_problem
from con2em_jax.training.checks.trial import STEPS, History, Trial, learned, named
from con2em_jax.training.configure import declaration
from con2em_jax.training.requirements import IDLE_PREDICTOR, works_on_images
from con2em_jax.training.step import TrainState

ENOUGH = 0.9  # the accuracy that counts as learned


class Verdict(NamedTuple):
    """The outcome of one check. A remark gives the cause and the cure."""

    status: Literal["ok", "skipped", "warning", "FAILED"]
    remark: str = ""


class _Remark(Exception):
    """Ends a check with the fields of its `Verdict`."""


Check = Callable[[Trial], None]
CHECKS: dict[str, Check] = {}  # by title, in the order of this file
_NEEDED_BY_THE_REST: set[str] = set()


def check_method(name: str, overrides: Mapping[str, Any]) -> Iterator[tuple[str, Verdict]]:
    """Runs all checks on a method with these settings, and yields each one's title and verdict."""
    return run_checks(Trial(name, overrides), CHECKS)


def run_checks(trial: Trial, titles: Iterable[str]) -> Iterator[tuple[str, Verdict]]:
    """Runs these checks in turn. After a failure that would spoil the rest, those are skipped."""
    has_stopped = False
    for title in titles:
        verdict = Verdict("skipped") if has_stopped else _verdict(CHECKS[title], trial)
        has_stopped |= verdict.status == "FAILED" and title in _NEEDED_BY_THE_REST
        yield title, verdict


def _verdict(check: Check, trial: Trial) -> Verdict:
    try:
        with jax.enable_x64(trial.in_float64):
            check(trial)
    except _Remark as remark:
        return Verdict(*remark.args)
    except Exception as error:  # the method's own code may raise anything
        return Verdict("FAILED", causes.explain(error, trial.name))
    return Verdict("ok")


def _check(title: str, is_needed_by_the_rest: bool = False) -> Callable[[Check], Check]:
    if is_needed_by_the_rest:
        _NEEDED_BY_THE_REST.add(title)
    return lambda check: CHECKS.setdefault(title, check)


@_check("presets and searches stay in range")
def _stays_in_range(trial: Trial) -> None:
    def checked(key: str, value: Any, origin: str) -> Any:
        try:
            return declaration(key, trial.name).check(key, value)
        except UserError as error:
            raise UserError(f"In {origin}: {error} Mend that, or the setting.") from None

    method = find_method(trial.name)
    for dataset in DATASETS:
        for key, value in method.defaults_on(dataset).items():
            checked(key, value, f"the preset on {dataset}")
    searches = {pair: dataset for dataset in DATASETS for pair in method.searches_on(dataset).items()}
    rng, constant = np.random.default_rng(0), []
    for (key, search), dataset in searches.items():
        if search and len({checked(key, search(rng), f"the search on {dataset}") for _ in range(100)}) == 1:
            constant.append(key)
    if constant:
        raise _Remark("warning", f"The search of {constant[-1]} always gives the same. Draw from rng.")


@_check("the step compiles", is_needed_by_the_rest=True)
def _compiles(trial: Trial) -> None:
    try:
        trial.begin()
    except Exception:  # runs are in float32, and a method may rely on that
        trial.in_float64 = False
        with jax.enable_x64(False):
            trial.begin()
    if not trial.in_float64:
        raise _Remark("warning", "It fails in float64, as where it names float32. So the later checks are coarser.")


@_check("the metrics are numbers, with a loss", is_needed_by_the_rest=True)
def _logs_a_loss(trial: Trial) -> None:
    metrics = trial.lowered.out_info[1]
    if not isinstance(metrics, dict) or "loss" not in metrics:
        raise UserError('The metrics have no "loss". End update with `return learned, {"loss": value}`.')
    for name, value in metrics.items():
        if getattr(value, "shape", None) != ():
            raise UserError(f"The metric {name!r} is not one number. Take its mean, or name each entry.")


@_check("the state keeps its shapes and types", is_needed_by_the_rest=True)
def _keeps_its_shapes(trial: Trial) -> None:
    def kinds(state: Any) -> dict[str, str]:
        leaves = _leaves(state)
        with jax.enable_x64(trial.is_strict):  # in a run, 64 bits are 32
            return {name: f"{jax.dtypes.canonicalize_dtype(x.dtype)} {list(x.shape)}" for name, x in leaves.items()}

    states, cure = (trial.start, trial.lowered.out_info[0]), "Make init give what every step returns."
    before, after = map(kinds, states)
    for name in before | after:
        if (was := before.get(name, "absent")) != (now := after.get(name, "absent")):
            raise UserError(f"{name} is {was} at first, and {now} after a step, so no run could resume. {cure}")
    if len(set(map(jax.tree.structure, states))) > 1:
        raise UserError(f"A step puts the state in other containers, such as a list for a tuple. {cure}")


@_check("all stays finite", is_needed_by_the_rest=True)
def _stays_finite(trial: Trial) -> None:
    batches = toy_problem.every_class(8, trial.shape)
    if not (fault := _not_finite(trial.stepper.history(trial.start, batches))):
        return
    for gentler, start in trial.gentler_starts():
        if not _not_finite(trial.stepper.history(start, batches)):
            trial.start = start
            raise _Remark("warning", f"{fault}, perhaps from the toy's large steps. The checks go on with {gentler}.")
    raise UserError(
        f"{fault}. Look for a division by 0, or a log, root or norm of 0, as in an example's distance to itself or the"
        " deviation of a class with one example. Add a small number inside: a jnp.where around it spares no gradient."
    )


@_check("a source domain may lack a class", is_needed_by_the_rest=True)
def _bears_an_absent_class(trial: Trial) -> None:
    if fault := _not_finite(trial.stepper.history(trial.start, toy_problem.lacking_a_class(8, trial.shape))):
        cure = "Divide by jnp.maximum(count, 1), and mask the term."
        raise UserError(f"{fault}. A mean over the examples of an absent class is 0/0. {cure}")


@_check("random draws follow the seed", is_needed_by_the_rest=True)
def _draws_from_keys(trial: Trial) -> None:
    if trial.drew_globally or not (_agrees_at_once(trial) or trial.is_traced_alike_again()):
        raise UserError(
            "NumPy's and Python's random numbers are drawn once, when the step is compiled, and ignore the seed."
            " Use jax.random, with the key of init or of minimise(..., draw=)."
        )


@_check("all devices hold the same state", is_needed_by_the_rest=True)
def _keeps_devices_alike(trial: Trial) -> None:
    for name, leaf in _leaves(trial.end).items():
        first, *others = (np.asarray(shard.data) for shard in leaf.addressable_shards)
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise UserError(
                f"{name} differs between the devices. Take gradients with parts.grad rather than jax.grad, and pass"
                " what comes from batch.images through batch.whole."
            )


@_check("one device gives what four give")
def _ignores_the_device_count(trial: Trial) -> None:
    if not _agrees_at_once(trial) and (difference := trial.difference_on_one_device(0)):
        raise UserError(
            f"{difference}. batch.images and the maps of after_stage are one device's share, with padding. Pass each"
            " example's values through batch.whole before any mean or mixing, or read the maps with parts.read_maps."
            " Draw for the whole batch [N, B], and take batch.share of that."
        )


@_check("microbatches change nothing")
def _ignores_microbatches(trial: Trial) -> None:
    if not trial.microbatch:
        raise _Remark("skipped", "It takes none.")
    if _agrees_at_once(trial):
        return
    cure = "after_stage needs a device's images at once. Use parts.read_maps, or declare microbatches=False."
    try:
        difference = trial.difference_on_one_device(trial.microbatch)
    except Exception as error:
        raise UserError(causes.explain(error, trial.name, cure)) from error
    if trial.difference_on_one_device(0):
        raise _Remark("skipped", "Mend the check above first.")
    raise UserError(f"{difference}. {cure}")


@_check("a checkpoint resumes exactly")
def _resumes(trial: Trial) -> None:
    """The steps after the checkpoint cross the end of the warm-up."""
    setup, paused = trial.setup, jax.device_get(trial.stepper.last(trial.start, trial.batches[:2]))
    setup.shapes = lambda: paused  # type: ignore[method-assign]  # with its float64
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        checkpoints.save(2, setup.to_items(paused), {})
        restored = setup.restored_state(checkpoints.restore(2, [PREDICTOR, TRAINING])[0])
    restored = restored._replace(hparams=paused.hparams)  # which may be those of a gentler start
    resumed = trial.stepper.history(restored, trial.batches[2:5])
    if difference := trial.difference(trial.opening[2:], resumed, is_exact=True):
        raise UserError(f"{difference}. Keep all that outlasts a step in the state, and call nothing outside JAX.")


@_check("the step can be traced on frozen features")
def _takes_frozen_features(trial: Trial) -> None:
    if works_on_images(trial.method):
        raise _Remark("skipped", "It needs images.")
    try:
        trial.trace_on_features()
    except Exception as error:
        cure = "With model.frozen, batch.images holds features [N, b, F]. Declare needs_images=True to refuse that."
        raise UserError(causes.explain(error, trial.name, cure)) from error


@_check("matrix products are precise on a GPU")
def _multiplies_precisely(trial: Trial) -> None:
    if rough := sum("dot_general" in line and "HIGHEST" not in line for line in trial.lowered.as_text().splitlines()):
        cure = 'Give jnp.matmul, jnp.einsum and nn.Dense precision="highest", which @ cannot take.'
        raise _Remark("warning", f"{rough} of the step's matrix products would keep only three digits on a GPU. {cure}")


@_check("a prediction depends only on what it may")
def _predicts_soundly(trial: Trial) -> None:
    if not trial.method.predict:
        raise _Remark("skipped", "It has no predictor of its own.")
    images, _ = trial.new_pictures
    is_real = np.arange(len(images)) < len(images) // 2 + 1
    with_others = np.where(is_real[:, None, None, None], images, 3 * images[0])
    first, second = (trial.logits(trial.end, batch, is_real)[is_real] for batch in (images, with_others))
    if not np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise UserError(
            "The logits change with the padding at the end of a query, so the score would depend on the number of"
            " images at once. Weigh every mean over the images by query.real."
        )
    among_all = trial.logits(trial.end, images)
    if not trial.method.test_batch and not np.allclose(first, among_all[is_real], rtol=1e-4, atol=1e-6, equal_nan=True):
        raise UserError(
            "An image's logits depend on the other images of its query, so the score would move with train.microbatch."
            " Declare how many a query has, as with Method(test_batch=64)."
        )
    if np.allclose(among_all, trial.logits_of_head(trial.end, images), rtol=1e-6, atol=1e-9):
        raise _Remark("warning", IDLE_PREDICTOR)


@_check("it learns")
def _learns(trial: Trial) -> None:
    scores = [trial.score(trial.end)]  # which also tries the predictor
    if trial.method.needs_names:
        raise _Remark("skipped", "It needs a head from class names.")
    if scores[0].accuracy > ENOUGH:
        return
    batches = toy_problem.any_classes(5 * STEPS, trial.shape)
    for gentler, start in trial.gentler_starts():
        scores.append(trial.score(trial.stepper.last(start, batches)))
        if scores[-1].accuracy > ENOUGH:
            raise _Remark("ok", f"It took {len(batches)} steps, with {gentler}.")
    best, first = f"Its best accuracy is {max(score.accuracy for score in scores):.0%}", trial.score(trial.start)
    if any(score.loss < first.loss for score in scores):
        cure = "A heavy weight or a low rate in its code may not suit the toy. Try it with --config=digits."
        raise _Remark("warning", f"{best}, where ERM has over {ENOUGH:.0%}. {cure}")
    raise UserError(
        f"{best}, and its cross-entropy never falls, even with gentler settings. See that the loss holds the risk with"
        " a plus sign, and that update returns what parts.descend gives."
    )


def _agrees_at_once(trial: Trial) -> bool:
    """Tries one device and microbatches in one program. Only a method that fails this costs a third program."""
    try:
        return not trial.difference_on_one_device(trial.microbatch)
    except Exception:  # the check that is concerned meets it again
        return False


def _leaves(state: TrainState) -> dict[str, Any]:
    """Returns the leaves by the names that a method knows, such as "state.centre" rather than "method_state.centre"."""
    return named(state._asdict() | {"method_state": None} | learned(state)._asdict())


def _not_finite(history: History) -> str:
    """Says what first stops being finite, or returns ""."""
    for step, values in enumerate(history):
        faults = [name for name, x in named(values).items() if np.isnan(x).any()]
        if not np.isfinite(values["metrics"]["loss"]):
            return f"The loss is {values['metrics']['loss']} in step {step}"
        if faults:
            return f"{'The gradient' if faults[0].startswith('opt_state') else faults[0]} is nan in step {step}"
    return ""
