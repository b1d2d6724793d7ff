"""The figures of a table: learning curves, confusion matrices, cost, t-SNE and accuracy against a setting."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from con2em_jax.base.text import printable, slug
from con2em_jax.rendering.drawing import Drawing, colours, panels, short, style
from con2em_jax.rendering.pages import Chart
from con2em_jax.reports.caveats import (
    Caveat,
    find_caveats,
    flagging,
    flagging_curve,
    marked,
    missing_targets,
    unnamed_changes,
)
from con2em_jax.reports.grids import scope
from con2em_jax.reports.selection import Targets
from con2em_jax.reports.statistics import Mean
from con2em_jax.reports.tables import Curve, Row, Table, find_curves, grouped
from con2em_jax.storage.details import Confusion, Sample
from con2em_jax.storage.metrics import FIGURES

_MOST_COLUMNS, _MOST_LINES, _MOST_NAMES, _MOST_NUMBERED = 6, 6, 20, 10
_SHAPES = "o^sDvPX*<>"
_LONGEST_NAME, _NAME_WIDTH = 120, 30  # in characters. A row's name is wrapped, since its end tells it from others
_NOTE_WIDTH = 17  # in characters an inch


class Saved(NamedTuple):
    name: str  # of its file
    chart: Chart
    pdf: bytes


Sketch = Callable[[], Drawing | None]  # one that the runs don't allow gives None


def plan(table: Table, shown: Sequence[Row], target: Targets) -> Iterator[Sketch]:
    """A table's figures, each ready to be sent to a process.

    The larger ones hold only the `shown` rows, and t-SNE only one `target`.
    """
    caveats = find_caveats(table)
    labels = {row.name: _label(row.name, flagging(caveats, row.name)) for row in table.rows}
    chosen = dataclasses.replace(table, runs=[])  # the others may be thousands

    def noted(sketch: Sketch, rows: Sequence[str], flags: Sequence[Caveat]) -> Sketch:
        explained = [f"{caveat.mark} {caveat.text}" for caveat in flags]
        return partial(_with_notes, sketch, [*unnamed_changes(table, rows), *explained])

    def of_rows(draw_rows: Callable[..., Drawing | None], rows: Sequence[Row], *arguments: Any) -> Sketch:
        labelled, names = [Row(labels[row.name], row.picks) for row in rows], [row.name for row in rows]
        return noted(partial(draw_rows, chosen, labelled, *arguments), names, flagging(caveats, *names))

    lines = [*shown, *(row for row in table.rows if row not in shown)][: max(_MOST_LINES, len(shown))]
    yield of_rows(_learning_curves, lines)
    yield of_rows(_confusions, shown)
    yield of_rows(_embeddings, shown, target)
    for curve in find_curves(table):
        flags = flagging_curve(table, curve)
        sketch = partial(_curve, chosen, curve, _label(curve.row, flags))
        yield noted(sketch, curve.rows, [*flags, *missing_targets(table)])
    yield of_rows(
        _cost, table.rows, {labels.get(name): seconds for name, seconds in _seconds_per_update(table).items()}
    )


def _label(name: str, caveats: Sequence[Caveat]) -> str:
    return textwrap.fill(marked(short(name, _LONGEST_NAME), caveats), _NAME_WIDTH)


def _with_notes(sketch: Sketch, notes: Sequence[str]) -> Drawing | None:
    """Sets the notes in the figure itself, since its PDF goes into a paper without the page."""
    drawing = sketch()
    if drawing and notes:
        figure = drawing.figure
        width = int(_NOTE_WIDTH * figure.get_figwidth())
        lines = [line for note in notes for line in textwrap.wrap(printable(note), width)]
        figure.suptitle("\n".join(lines), x=0.01, ha="left", size=7)
        figure.set_figheight(figure.get_figheight() + 0.12 * len(lines))
    return drawing


def draw(sketch: Sketch) -> Saved | None:
    with style():
        if drawing := sketch():
            chart = Chart(drawing.title, drawing.caption, drawing.saved("svg"))
            return Saved(drawing.name, chart, drawing.saved("pdf"))
    return None


def _drawing(table: Table, name: str, title: str, caption: str, figure: Figure) -> Drawing:
    return Drawing(f"{slug(table.dataset)}-{name}", f"{scope(table)}: {title}", caption, figure)


def _axis_title(table: Table) -> str:
    return f"{FIGURES[table.official_metric or 'accuracy'].title} (%)"


def _learning_curves(table: Table, rows: Sequence[Row]) -> Drawing:
    columns = table.columns[:_MOST_COLUMNS]
    figure, axes = panels(2, len(columns), 2.7, 2.3, sharex=True, sharey="row")
    for targets, (upper, lower) in zip(columns, axes.T, strict=True):
        for row, colour in zip(rows, colours(len(rows)), strict=True):
            chosen = row.runs(targets)
            runs = [run for run in chosen if np.array_equal(run.steps, chosen[0].steps)]
            if runs:
                look = {"color": colour, "marker": "." if len(runs[0].steps) < 8 else None}
                on_target = np.mean([run.inside[:, list(targets)].mean(axis=1) for run in runs], axis=0)
                upper.plot(runs[0].steps, 100 * on_target, **look)
                upper.plot(runs[0].steps, 100 * np.mean([run.validation for run in runs], axis=0), ls="--", **look)
                lower.plot(runs[0].steps, np.mean([run.loss for run in runs], axis=0), **look)
        upper.set_title(short(table.heading(targets)))
        lower.set_xlabel("step")
    axes[0, 0].set_ylabel(_axis_title(table))
    axes[1, 0].set_ylabel("training loss")
    keys = [Line2D([], [], color=colour) for colour in colours(len(rows))]
    _legend(figure, [row.name for row in rows], keys, "outside lower center")
    caption = (
        "The chosen runs, averaged over repeats. Solid lines are the target, and dashed ones the sources' validation."
        " Each method has a loss of its own."
    )
    return _drawing(table, "learning", "learning curves", caption, figure)


def _confusions(table: Table, rows: Sequence[Row]) -> Drawing | None:
    columns = table.columns[:_MOST_COLUMNS]
    found = {(i, j): _confusion(row, targets) for i, row in enumerate(rows) for j, targets in enumerate(columns)}
    if not any(found.values()):
        return None
    figure, axes = panels(len(rows), len(columns), 3.0, 3.1)
    for (i, j), confusion in found.items():
        if confusion:
            _matrix(axes[i, j], *confusion)
            axes[i, j].set_title(f"{rows[i].name}\non {short(table.heading(columns[j]))}")
        else:
            axes[i, j].set_axis_off()
    caption = "Percent of each true class (row) that was given each class (column), on the target, repeats summed."
    return _drawing(table, "confusion", "confusion matrices", caption, figure)


def _matrix(axis: Axes, classes: Sequence[str], counts: np.ndarray) -> None:
    shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axis.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    names = [short(name, 14) for name in classes] if len(classes) <= _MOST_NAMES else []
    are_long = any(len(name) > 2 for name in names)
    axis.set_xticks(range(len(names)), names, rotation=90 if are_long else 0, fontsize=7)
    axis.set_yticks(range(len(names)), names, fontsize=7)
    if len(classes) <= _MOST_NUMBERED:
        for true, given in np.argwhere(shares >= 0.5):
            share = shares[true, given]
            axis.text(given, true, f"{share:.0f}", ha="center", va="center", size=7, c="w" if share > 55 else "k")


def _confusion(row: Row, targets: Targets) -> tuple[list[str], np.ndarray] | None:
    stored = [own for run in row.runs(targets) if (own := run.location.detail(Confusion))]
    alike = [own for own in stored if np.array_equal(own.classes, stored[0].classes)]
    counts = [own.counts[np.isin(own.domains, targets)].sum(axis=0) for own in alike]
    return (alike[0].classes.tolist(), np.sum(counts, axis=0)) if alike else None


def _in_the_plane(features: np.ndarray) -> np.ndarray:
    """The t-SNE [n, 2] of features [n, F]."""
    perplexity = min(30, (len(features) - 1) / 3)  # a point can't have more neighbours than there are points
    with threadpool_limits(1):  # figures are drawn in several processes already
        return TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0).fit_transform(features)


def _embeddings(table: Table, rows: Sequence[Row], targets: Targets) -> Drawing | None:
    found = []
    for row in rows:
        for run in row.runs(targets):
            sample, confusion = run.location.detail(Sample), run.location.detail(Confusion)
            if sample and confusion and len(sample.features) > 4 and np.ptp(sample.features, axis=0).any():
                found.append((row.name, sample))
                classes = confusion.classes.tolist()
                break
    if not found:
        return None

    figure, axes = panels(2, len(found), 4.2, 3.6, extra_width=1.8)
    by_class, by_domain = np.array(colours(len(classes))), np.array(colours(len(table.domains)))
    for (name, sample), (upper, lower) in zip(found, axes.T, strict=True):
        points = _in_the_plane(sample.features)
        for domain in np.unique(sample.domains):
            own, outline = sample.domains == domain, 0.5 if domain in targets else 0
            look = {"marker": _SHAPES[domain % len(_SHAPES)], "s": 16, "lw": outline, "ec": "k"}
            upper.scatter(*points[own].T, c=by_class[sample.labels[own] % len(classes)], **look)
            lower.scatter(*points[own].T, color=by_domain[domain], **look)
        upper.set(title=f"{name}, by class", xticks=[], yticks=[])
        lower.set(title=f"{name}, by domain", xticks=[], yticks=[])

    def key(colour: Any, shape: str = "o") -> Line2D:
        return Line2D([], [], color=colour, marker=shape, ls="")

    if len(classes) <= _MOST_NAMES:
        _legend(figure, list(map(short, classes)), list(map(key, by_class)), "outside right upper")
    names = [short(name) + (" (target)" if index in targets else "") for index, name in enumerate(table.domains)]
    _legend(figure, names, [key(c, _SHAPES[i % len(_SHAPES)]) for i, c in enumerate(by_domain)], "outside right lower")
    caption = (
        "t-SNE of the features of images that training never saw, from one repeat, as in the paper's Figures 3"
        " and 5. Shapes are domains, and the target's are outlined. Distances between clusters mean little."
    )
    return _drawing(table, "tsne", f"features with {table.heading(targets)} held out", caption, figure)


def _curve(table: Table, curve: Curve, label: str) -> Drawing:
    columns = table.columns[:_MOST_COLUMNS]
    figure, axes = panels(1, len(columns) + 2, 2.1, 2.5, sharex=True)
    series: dict[str, list[Mean | None]] = {
        table.heading(targets): [row.average([targets]) for row in curve.points.values()] for targets in columns
    }
    means = [row.average(table.columns) for row in curve.points.values()]
    scores = [Mean(row.score(), None, 1) for row in curve.points.values()]
    mean_title = marked("mean of the targets", missing_targets(table))
    titled: list[tuple[str, Any]] = [*series.items(), (mean_title, means), ("validation", scores)]
    for axis, (title, values) in zip(axes[0], titled, strict=True):
        known = [(x, 100 * y.mean, 100 * (y.error or 0)) for x, y in zip(curve.points, values, strict=True) if y]
        if known:
            axis.errorbar(*zip(*known, strict=True), marker="o", ms=3, capsize=2, color=colours(1)[0])
        axis.set(title=short(title), xlabel=curve.key)
        if min(curve.points) > 0 and max(curve.points) / min(curve.points) >= 50:
            axis.set_xscale("log")
            axis.set_xticks(list(curve.points), [f"{x:g}" for x in curve.points])
            axis.minorticks_off()
    axes[0, 0].set_ylabel(f"{label}\n{_axis_title(table)}")
    caption = "As in the paper's Figure 6. Bars are the tables' errors, and each panel has its own scale."
    return _drawing(table, f"curve-{slug(curve.row)}", f"{curve.row}, by {curve.key}", caption, figure)


def _seconds_per_update(table: Table) -> dict[str, float]:
    """By row, from its first draw. Later draws vary the batch size."""
    seconds = {}
    for name, runs in grouped(table.runs, lambda run: run.row).items():
        first = min(run.draw for run in runs)
        times = np.concatenate([run.step_time for run in runs if run.draw == first])
        if np.isfinite(times).any():
            seconds[name] = float(np.nanmedian(times))
    return seconds


def _cost(table: Table, rows: Sequence[Row], seconds: Mapping[str, float]) -> Drawing | None:
    names = [row.name for row in rows if row.name in seconds]
    if not names:
        return None
    figure, ((axis,),) = panels(1, 1, 6.5, 0.8 + 0.28 * len(names) * max(1 + 0.6 * name.count("\n") for name in names))
    bars = axis.barh(range(len(names)), [seconds[name] for name in names], color=colours(1)[0])
    axis.bar_label(bars, fmt="%.3g", padding=3)
    axis.set_yticks(range(len(names)), names)
    axis.set(xlabel="seconds per update", ylim=(len(names) - 0.5, -0.5))
    axis.margins(x=0.12)
    caption = "The median that the runs of the first draw recorded. It compares only if they had like, idle machines."
    return _drawing(table, "cost", "cost per update", caption, figure)


def _legend(figure: Figure, names: Sequence[str], keys: Sequence[Line2D], place: Any) -> None:
    across = min(len(names), 1 + int(figure.get_figwidth() / 2.2)) if place.endswith("center") else 1
    figure.legend(keys, names, loc=place, ncols=across, frameon=False)
