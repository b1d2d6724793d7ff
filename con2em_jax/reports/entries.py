"""Reads a run's folder, ours or DomainBed's, into what a report needs of it."""

import json
import os
from pathlib import Path
from typing import Any

from con2em_jax.base.errors import UserError
from con2em_jax.config.defaults import flatten
from con2em_jax.data.sources.catalog import BENCHMARKS, DATASETS, find_targets
from con2em_jax.storage import layout, records, results
from con2em_jax.storage.identity import FORMAT
from con2em_jax.storage.records import Record
from con2em_jax.storage.studies import Entry

_DOMAINBED_STEPS = 5001


def read_entry(path: Path) -> Entry | None:
    """None for a run that has no record yet, unless it is ours and diverged before its first."""
    present = set(os.listdir(path)) if path.is_dir() else set()  # noqa: PTH208 - one call, where each name would need one
    by_step = {line["step"]: line for line in records.read(path)}  # a restarted DomainBed job appends to its lines
    lines = [by_step[step] for step in sorted(by_step)]
    identity = FORMAT.read(path / layout.CONFIG) if layout.CONFIG in present else None
    if not lines and not (identity and layout.DIVERGED in present):
        return None

    args = lines[-1]["args"] if lines else _arguments(identity)
    if identity:
        is_done, origin = layout.DONE in present, _from_config(identity)
    else:
        is_marked = layout.DONE in present or layout.SUMMARY in present
        is_done = is_marked or lines[-1]["step"] + 1 == (args.get("steps") or _DOMAINBED_STEPS)
        origin = _from_record(lines[-1])

    state = "diverged" if layout.DIVERGED in present else "done" if is_done else "unfinished"
    if state == "done" and layout.SUMMARY in present:
        summary = json.loads((path / layout.SUMMARY).read_bytes())
        if lines[-1]["step"] < summary["steps"]:
            raise UserError(f"its {layout.RECORDS} is cut short; restore it from a copy")
    if identity and layout.RECORDS in results.damaged(path):
        raise UserError(f"its {layout.RECORDS} is damaged or was edited; train the run again to mend it")
    return Entry(
        records=lines,
        state=state,
        dataset=str(args["dataset"]),
        row=str(args["algorithm"]),
        targets=sorted(set(args["test_envs"])),
        draw=int(args["hparams_seed"]),
        select_by=lines[-1].get("select_by") if lines else None,
        **origin,
    )


def _from_config(identity: dict[str, Any]) -> dict[str, Any]:
    return {
        "domains": list(identity["data"]["images"]),
        "config": flatten(identity["config"]),
        "code_sha256": identity["method_sha256"],
        "encoder_sha256": identity.get("encoder_sha256"),
        "augmentation_sha256": identity.get("augmentation_sha256"),
        "weights_sha256": identity["weights"]["sha256"],
        "fingerprint": identity["data"]["fingerprint"],
        "unpublished": _unpublished(identity["config"]["data"].get("name", ""), identity["data"]),
    }


def _unpublished(name: str, data: dict[str, Any]) -> str | None:
    if (benchmark := BENCHMARKS.get(name)) is None:
        return None
    classes = data.get("classes", benchmark.num_classes)  # version 1 did not count them
    return "; ".join(benchmark.differences(data["images"], classes)) or None


def _from_record(last: Record) -> dict[str, Any]:
    """For DomainBed's runs, and for ours if they were copied without their `config.json`."""
    count = sum(f"env{index}_out_acc" in last for index in range(len(last)))
    return {"domains": _domain_names(last["args"]["dataset"], count), "args": last["args"], "hparams": last["hparams"]}


def _arguments(identity: Any) -> dict[str, Any]:
    """What a record would have said."""
    config = identity["config"]
    return {
        "dataset": DATASETS[config["data"]["name"]],
        "algorithm": f"{identity['method_title']} {config['label']}".strip(),
        "test_envs": find_targets(config["data"]["test_domains"], list(identity["data"]["images"])),
        "hparams_seed": config["draw"],
    }


def _domain_names(dataset: str, count: int) -> list[str]:
    """Records number the domains, and don't name them."""
    for benchmark in BENCHMARKS.values():
        if benchmark.title == dataset and (len(benchmark.domains) == count or benchmark.official_metric):
            return list(benchmark.domains)
    return [f"env{index}" for index in range(count)]
