"""A run's result: the content of `summary.json`, and the text that is printed."""

from collections.abc import Mapping, Sequence
from typing import Any

from con2em_jax.data.splits import Splits
from con2em_jax.evaluation.scores import Score


def summarise(
    splits: Splits, steps: int, selected_step: int, val_accuracy: float, test_accuracy: Sequence[float]
) -> dict[str, Any]:
    targets = [splits.dataset.domains[part.domain] for part in splits.test]
    return {
        "domains": splits.dataset.domains,
        "classes": splits.classes[: splits.num_learned],
        "steps": steps,
        "selected_step": selected_step,
        "val_accuracy": val_accuracy,
        "test_accuracy": dict(zip(targets, test_accuracy, strict=True)),
        "test_images": {name: len(part.rows) for name, part in zip(targets, splits.test, strict=True)},
        "unreadable_images": len(splits.dataset.unreadable),
    }


def describe(score: Score, role: str, classes: Sequence[str]) -> dict[str, Any]:
    """One domain's accuracy, in all and for each class that it has."""
    by_class = {
        name: {"accuracy": int(row[index]) / int(row.sum()), "images": int(row.sum())}
        for index, (name, row) in enumerate(zip(classes, score.confusion, strict=True))
        if row.any()
    }
    return {"role": role, "accuracy": score.accuracy, "images": score.images, "by_class": by_class}


def format_summary(summary: Mapping[str, Any]) -> str:
    step, selected = summary.get("step", summary["selected_step"]), summary["selected_step"]
    lines = [f"Step {step}, selected on the source domains" if step == selected else f"Step {step}, not selected"]
    lines.append(f"Validation accuracy: {summary['val_accuracy']:.1%}")
    for name, accuracy in summary["test_accuracy"].items():
        lines.append(f"Test accuracy on {_printable(name)}: {accuracy:.1%} of {summary['test_images'][name]} images")
    if "by_domain" in summary:
        lines += ["", *_table(summary["by_domain"], summary["classes"])]
    return "\n".join(lines)


def _table(by_domain: Mapping[str, Any], learned: Sequence[str]) -> list[str]:
    """A column for each domain and a row for each class, as accuracy (images)."""

    def cell(entry: Mapping[str, Any] | None) -> str:
        return f"{entry['accuracy']:.1%} ({entry['images']})" if entry else "-"

    domains = by_domain.values()
    classes = dict.fromkeys([*learned, *(name for domain in domains for name in domain["by_class"])])
    rows = [
        ["", *map(_printable, by_domain)],
        ["", *(domain["role"] for domain in domains)],
        *([_printable(name), *(cell(domain["by_class"].get(name)) for domain in domains)] for name in classes),
        ["all classes", *map(cell, domains)],
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
