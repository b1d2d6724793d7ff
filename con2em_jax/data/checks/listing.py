"""Shows the checks of a data set as text and as JSON."""

from collections.abc import Iterable, Sequence
from typing import Any

from con2em_jax.base.text import counted, printable, some, table
from con2em_jax.data.checks.findings import LEFT_OUT, Finding, count_cells
from con2em_jax.data.pipeline.dataset import Dataset
from con2em_jax.data.pipeline.groups import is_named
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.data.sources.examples import Account, Collection
from con2em_jax.data.sources.folders import name_kinds
from con2em_jax.runtime import console

_IN_FULL = ("counts", "unreadable")


def introduce(collection: Collection) -> None:
    """Says what was understood of a user's files, and what was left out."""
    if not (account := collection.account):
        return
    examples, sites = collection.examples(), collection.domains
    classes = [spelt[0] for spelt in collection.class_spellings(examples)]
    groups = {example.group.casefold() for example in examples} - {""}
    found = [
        counted(len(examples), "image"),
        f"{len(sites):,} sites ({some(sites)})" if len(sites) > 1 else "one site",
        f"{len(classes):,} classes ({some(classes)})" if len(classes) > 1 else f"one class ({classes[0]})",
    ]
    if groups:
        found.append(counted(len(groups), "group"))
    lines = [f"Read {account.source}: {', '.join(found)}."]

    counts = [
        f"{counted(len(account.left_out[kind]), noun)} {which}"
        for kind, (noun, which) in LEFT_OUT.items()
        if kind in account.left_out
    ]
    if account.others:
        counts.append(name_kinds(account.others))
    if counts:
        lines.append(f"Left out: {'; '.join(counts)}.")
    for line in [*lines, *dict.fromkeys(account.notes)]:
        console.note(printable(line))


def headline(splits: Splits) -> str:
    """Says in one line what is trained on and what is held out."""
    sources, targets = (
        ", ".join(printable(splits.dataset.domains[part.domain]) for part in parts)
        for parts in (splits.train, splits.test)
    )
    images = sum(len(part.rows) for part in splits.train)
    if splits.official_metric:
        targets = f"{splits.dataset.domains[splits.validation[0].domain]} to select on, and {targets}"
    held_out = f" Held out: {targets}." if targets else ""
    return f"To train on: {images} images of {splits.num_learned} classes from {sources}.{held_out}"


def warn_of(findings: Iterable[Finding]) -> None:
    """Warns of each finding briefly, as a run does before its first step."""
    for finding in findings:
        console.warn(_format(finding, 3))


def as_text(splits: Splits, findings: Sequence[Finding]) -> str:
    """Returns what `con2em data check` prints."""
    verdicts = [_format(finding, 10) for finding in findings] or ["The checks found nothing."]
    return "\n\n".join([table(count_rows(splits.dataset)), headline(splits), *verdicts])


def as_json(dataset: Dataset, findings: Sequence[Finding], account: Account | None) -> dict[str, Any]:
    """Returns what `con2em data check --json` prints."""
    counts = zip(dataset.domains, count_cells(dataset).tolist(), strict=True)
    return {
        "fingerprint": dataset.fingerprint,
        "images": {domain: dict(zip(dataset.classes, row, strict=True)) for domain, row in counts},
        "groups": len({group for site in dataset.groups for group in site if is_named(group)}),
        "findings": {finding.kind: {"message": finding.message, "cases": finding.cases} for finding in findings},
        "left_out": account.left_out if account else {},
        "other_files": account.others if account else {},
    }


def count_rows(dataset: Dataset) -> list[list[str]]:
    """Returns the table of counts: a header, a row for each class, and the totals."""
    counts = count_cells(dataset)
    rows = [*zip(dataset.classes, counts.T, strict=True), ("all classes", counts.sum(axis=1))]
    return [["", *dataset.domains, "all sites"], *([name, *map(str, [*row, row.sum()])] for name, row in rows)]


def _format(finding: Finding, limit: int) -> str:
    shown = finding.cases if finding.kind in _IN_FULL else finding.cases[:limit]
    lines = [f"{finding.message} ({len(finding.cases)}):", *map(printable, shown)]
    if rest := len(finding.cases) - len(shown):
        lines.append(f"and {rest} more, which `con2em data check --json` lists")
    return "\n  ".join(lines)
