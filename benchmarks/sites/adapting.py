"""What labels and shares bring at a site, and whether the promises that they make hold, over repeated draws."""

import collections
from collections.abc import Iterator

import numpy as np

from con2em_jax.inference.model import Outputs
from con2em_jax.sites import asking, intervals, vouching
from con2em_jax.sites.adaptation import Unadapted, adaptation
from con2em_jax.sites.calibration import Answers, fit_temperature
from con2em_jax.sites.catching import Trade

_DOMINANT_SHARE = 0.8
_ERROR_RATE, _RECALL = 0.2, 0.7  # which so few labels can support
_FEWEST_LEFT = 20  # of a site's pictures, to score on


def measure(site: Unadapted, labels: np.ndarray, draws: int) -> dict[str, float]:
    """Returns means over the draws. Each is scored on the pictures that got no label."""
    site, found = _compact(site), collections.defaultdict(list)
    for seed in range(draws):
        for kind, among in _populations(labels, np.random.default_rng(seed)):
            for count in (20, 50) if kind == "even" else (20,):
                if among.sum() >= count and len(labels) >= count + _FEWEST_LEFT:
                    for figure, value in _one_draw(site, labels, among, count, seed).items():
                        found[f"{kind}, {count} labels: {figure}"].append(value)
    return {figure: float(np.mean(values)) for figure, values in found.items()}


def _populations(labels: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yields masks of the whole site, and of a part in which one class dominates. A fifth of that class stays out."""
    yield "even", np.ones(len(labels), bool)
    dominant = rng.choice(np.unique(labels))
    common = rng.permutation(np.flatnonzero(labels == dominant))
    common = common[len(common) // 5 :]
    rare = rng.permutation(np.flatnonzero(labels != dominant))[: round(len(common) * (1 / _DOMINANT_SHARE - 1))]
    yield "uneven", np.isin(np.arange(len(labels)), [*common, *rare])


def _one_draw(site: Unadapted, labels: np.ndarray, among: np.ndarray, count: int, seed: int) -> dict[str, float]:
    part = Unadapted(Outputs(*(column[among] for column in site.outputs)), site.kernel, site.cells, site.groups[among])
    asked = asking.draw(part.points, part.groups, np.arange(among.sum()), count, seed)
    answered, groups = dict(zip(asked, labels[among][asked], strict=True)), part.groups[asked]
    rest = np.setdiff1d(np.arange(len(labels)), np.flatnonzero(among)[asked])
    shares = np.bincount(labels[among], minlength=site.kernel.shape[1]) / among.sum()
    weights = shares[labels[rest]] / np.bincount(labels[rest])[labels[rest]]  # which give the rest the same shares

    before = Answers(site.outputs.logits[rest], labels[rest])
    after = Answers(site.logits_with(adaptation(part, answered).correction, rest), labels[rest])
    by_shares = Answers(site.logits_with(adaptation(part, {}, shares).correction, rest), labels[rest])
    plain, plain_before = (np.average(answers.correct, weights=weights) for answers in (after, before))

    witnesses = vouching.cross_validated(part, answered)
    interval, temperature = vouching.accuracy(witnesses, groups), fit_temperature([witnesses])
    witnesses = witnesses._replace(logits=witnesses.logits / temperature)
    least = vouching.unchecked(witnesses, groups, _ERROR_RATE)["least_confidence"]
    unchecked = after.confidence(temperature) >= (np.inf if least is None else least)
    errors = np.average(~after.correct[unchecked], weights=weights[unchecked]) if weights[unchecked].any() else 0

    costly = int(shares.argmax())
    trade = Trade.of(witnesses, costly, groups)
    offset = trade.offset_for(_RECALL)
    is_promised = trade.at(offset)["least_recall"] >= _RECALL
    recall = Trade.of(after._replace(logits=after.logits / temperature), costly, site.groups[rest]).at(offset)["recall"]
    return {
        "balanced accuracy": after.balanced_accuracy,
        "balanced gain": after.balanced_accuracy - before.balanced_accuracy,
        "plain gain": plain - plain_before,
        "balanced gain by shares alone": by_shares.balanced_accuracy - before.balanced_accuracy,
        "interval holds": interval["low"] <= plain <= interval["high"],
        "interval is too hopeful": interval["low"] > plain,
        "estimate less the truth": interval["value"] - plain,
        "interval's width": interval["high"] - interval["low"],
        "width of a count on half": np.ptp(intervals.wilson(interval["value"], count / 2)),
        "threshold is promised": least is not None,
        "threshold is promised and broken": errors > _ERROR_RATE,
        "recall is promised": is_promised,
        "recall is promised and broken": is_promised and recall is not None and recall < _RECALL,
    }


def _compact(site: Unadapted) -> Unadapted:
    """Returns the same site in the few dimensions that its pictures and the classes' means span, which is faster."""
    means = (site.cells.class_means - site.origin) @ site.cells.whitening
    basis = np.linalg.svd(np.vstack([site.points, means]), full_matrices=False)[2].T
    cells = site.cells._replace(class_means=means @ basis, whitening=np.eye(basis.shape[1], dtype=np.float32))
    kernel = basis.T @ np.linalg.solve(site.cells.whitening, site.kernel)
    return Unadapted(site.outputs._replace(features=site.points @ basis), kernel, cells, site.groups)
