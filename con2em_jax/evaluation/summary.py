"""A run's result: its figures in a record, the content of `summary.json`, and the text that is printed."""

from collections.abc import Mapping, Sequence
from typing import Any

from con2em_jax.base.text import printable, table
from con2em_jax.data.pipeline.splits import Part, Splits
from con2em_jax.evaluation.scores import Score
from con2em_jax.storage.metrics import CALIBRATION, FIGURES, WORST

METRICS = ("accuracy", "balanced_accuracy", "macro_f1")  # the figures that every record and every summary has
TITLES = {name: figure.title for name, figure in FIGURES.items()} | {"majority_baseline": "majority baseline"}
_OF_DOMAIN = (*METRICS, "present_macro_f1", "majority_baseline", "worst_cell_accuracy", "worst_group_accuracy")


def figures(splits: Splits, parts: Sequence[Part], scores: Sequence[Score]) -> dict[str, float]:
    """Returns the figures of each part, and those of the validation, in whose means each domain weighs the same."""
    record = {}
    for name, figure in FIGURES.items():
        by_part = {}
        for part, score in zip(parts, scores, strict=True):
            if (value := getattr(score, figure.of_domain)) is not None:
                by_part[figure.key(part.domain, part.name)] = value
        if validation := list(_by_domain(splits, splits.validation, name, by_part).values()):
            record[f"val_{name}"] = min(validation) if figure.is_worst else sum(validation) / len(validation)
        record |= sorted(by_part.items())
    return record


def summarise(splits: Splits, steps: int, selected_step: int, record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the summary of a step whose `figures` are in `record`. One that an older record lacks is left out."""
    validation: dict[str, Any] = {}
    test: dict[str, Any] = {}
    for name, figure in FIGURES.items():
        if f"val_{name}" in record or name in METRICS:
            validation[f"val_{name}"] = record.get(f"val_{name}")
        if (by_target := _by_domain(splits, splits.test, name, record)) or name in METRICS:
            test[f"test_{name}"] = min(by_target.values()) if figure.is_worst else by_target
    return {
        "domains": splits.dataset.domains,
        "classes": splits.classes[: splits.num_learned],
        "steps": steps,
        "selected_step": selected_step,
        **({"official_metric": splits.official_metric} if splits.official_metric else {}),
        **validation,
        **test,
        "test_images": {splits.dataset.domains[part.domain]: len(part.rows) for part in splits.test},
        "unreadable_images": len(splits.dataset.unreadable),
    }


def _by_domain(splits: Splits, parts: Sequence[Part], name: str, record: Mapping[str, Any]) -> dict[str, Any]:
    keys = {splits.dataset.domains[part.domain]: FIGURES[name].key(part.domain, part.name) for part in parts}
    return {domain: record[key] for domain, key in keys.items() if key in record}


def describe(score: Score, role: str, classes: Sequence[str]) -> dict[str, Any]:
    """Returns a domain's figures: in all, by group, and for each class that it has or was given. 0/0 is None."""
    counts = zip(classes, *(column.tolist() for column in score.counts), strict=True)
    by_class = {
        name: {
            "images": images,
            "predicted": predicted,
            "correct": correct,
            "recall": correct / images if images else None,
            "precision": correct / predicted if predicted else None,
        }
        for name, images, predicted, correct in counts
        if images or predicted
    }
    overall = {metric: getattr(score, metric) for metric in _OF_DOMAIN}
    overall |= {name: getattr(score, FIGURES[name].of_domain) for name in CALIBRATION}
    by_group = {name: {"images": images, "correct": correct} for name, images, correct in score.groups}
    return {"role": role, "images": score.images, **overall, "by_class": by_class, "by_group": by_group}


def format_summary(summary: Mapping[str, Any]) -> str:
    """Returns the text that `train` and `eval` print for a summary."""
    step, selected = summary.get("step", summary["selected_step"]), summary["selected_step"]
    official = summary.get("official_metric")
    where = "the official validation split" if official else "the source domains"
    lines = [f"Step {step}, selected on {where}" if step == selected else f"Step {step}, not selected"]
    if not summary["steps"]:
        lines = ["The head was solved, not trained"]
    if adapter := summary.get("adapter"):
        settings = ", ".join(f"{key}={value}" for key, value in adapter["settings"].items())
        lines.append(f"Adapted by {adapter['title']} to each domain's unlabelled pictures, with {settings}")
    if summary["val_accuracy"] is not None:
        lines.append(f"Validation accuracy: {summary['val_accuracy']:.1%}")
    for name, accuracy in summary["test_accuracy"].items():
        lines.append(f"Test accuracy on {printable(name)}: {accuracy:.1%} of {summary['test_images'][name]} images")
    if official:
        validation, test = summary[f"val_{official}"], summary[f"test_{official}"]
        (test,) = test.values() if isinstance(test, dict) else [test]
        lines.append(f"Official metric, {TITLES[official]}: validation {validation:.1%}, test {test:.1%}")
    if "by_domain" in summary:
        lines += [*_worst(summary), "", _table(summary["by_domain"], summary["classes"])]
    return "\n".join(lines)


def _worst(summary: Mapping[str, Any]) -> list[str]:
    rows = []
    for name in WORST:
        validation, test = summary.get(f"val_{name}"), summary.get(f"test_{name}")
        if validation is not None or test is not None:
            rows.append([TITLES[name], _percent(validation), _percent(test)])
    return ["", table([["", "validation", "test"], *rows])] if rows else []


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _nats(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _table(by_domain: Mapping[str, Any], learned: Sequence[str]) -> str:
    """Lays out a column for each domain: its metrics, then each class's recall and precision."""
    domains = by_domain.values()
    rows = [
        ["", *by_domain],
        ["", *(domain["role"] for domain in domains)],
        ["images", *(str(domain["images"]) for domain in domains)],
    ]
    for metric in (*_OF_DOMAIN, *CALIBRATION):
        values = [domain.get(metric) for domain in domains]
        if any(value is not None for value in values):
            rows.append([TITLES[metric], *map(_nats if metric == "log_loss" else _percent, values)])
    if any(worst_groups := [_worst_group(domain.get("by_group", {})) for domain in domains]):
        rows.append(["worst group", *worst_groups])

    classes = dict.fromkeys([*learned, *(name for domain in domains for name in domain["by_class"])])
    blank = [""] * len(domains)
    for metric, total in [("recall", "images"), ("precision", "predicted")]:
        rows += [["", *blank], [metric, *blank]]
        for name in classes:
            rows.append([f"  {name}", *(_share(domain["by_class"].get(name), metric, total) for domain in domains)])
    return table(rows)


def _share(of_class: Mapping[str, Any] | None, metric: str, total: str) -> str:
    if not (of_class and of_class[total]):
        return "-"
    return f"{of_class[metric]:.1%} ({of_class['correct']}/{of_class[total]})"


def _worst_group(by_group: Mapping[str, Mapping[str, int]]) -> str:
    name = min(by_group, key=lambda name: by_group[name]["correct"] / by_group[name]["images"], default="")
    return name and f"{name} ({by_group[name]['correct']}/{by_group[name]['images']})"
