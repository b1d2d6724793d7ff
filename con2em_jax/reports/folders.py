"""Reads what a report needs from the folder of a run, ours or DomainBed's, or of a combination or an adaptation."""

import json
import os
from pathlib import Path
from typing import Any

from con2em_jax.base.errors import UserError
from con2em_jax.config.defaults import flatten
from con2em_jax.data.sources.catalog import BENCHMARKS, DATASETS, find_targets
from con2em_jax.storage import adaptations, combinations, layout, records
from con2em_jax.storage.formats import Content
from con2em_jax.storage.identity import FORMAT
from con2em_jax.storage.records import Record
from con2em_jax.storage.studies import RecordedRun

_DOMAINBED_STEPS = 5001


def read_folder(path: Path) -> RecordedRun | None:
    """Reads a run. Returns None if it has no record yet, unless it is ours and diverged before its first."""
    present = set(os.listdir(path)) if path.is_dir() else set()  # noqa: PTH208 - one call, where each name would need one
    if combinations.NAME in present:
        return _read_combination(path)
    if adaptations.NAME in present:
        return _read_adaptation(path)
    by_step = {line["step"]: line for line in records.read(path)}  # a restarted DomainBed job appends to its lines
    lines = [by_step[step] for step in sorted(by_step)]
    identity = FORMAT.read(path / layout.CONFIG) if layout.CONFIG in present else None
    if not lines and not (identity and layout.DIVERGED in present):
        return None

    is_done = layout.DONE in present
    if not identity and not is_done:
        planned_steps = lines[-1]["args"].get("steps") or _DOMAINBED_STEPS
        is_done = layout.SUMMARY in present or lines[-1]["step"] + 1 == planned_steps
    state = "diverged" if layout.DIVERGED in present else "done" if is_done else "unfinished"

    if state == "done" and layout.SUMMARY in present:
        summary = json.loads((path / layout.SUMMARY).read_bytes())
        if lines[-1]["step"] < summary["steps"]:
            raise UserError(f"its {layout.RECORDS} is cut short; restore it from a copy")
    if identity and layout.RECORDS in records.damaged_results(path):
        raise UserError(f"its {layout.RECORDS} is damaged or was edited; train the run again to mend it")
    return _recorded(lines, state, identity)


def _read_combination(path: Path) -> RecordedRun:
    """A combination has one evaluation. It compares as its runs do, but with its own label and its longest's length."""
    combination = combinations.read(path)
    config = combination.first_run["config"]
    config.update(label=combination.label, draw=0)
    config["train"]["steps"] = combination.step
    record = {"step": combination.step, "select_by": config["train"]["select_by"], **combination.scores}
    return _recorded([record | {combinations.COUNT: len(combination.runs)}], "done", combination.first_run)


def _read_adaptation(path: Path) -> RecordedRun | None:
    """It is the run above it with one evaluation. Returns None if that run has been trained further since."""
    run, adaptation = read_folder(path.parent), adaptations.read(path)
    if not (run and adaptation and run.state == "done" and run.records[-1]["step"] == adaptation.steps):
        return None
    return run._replace(records=[{"step": adaptation.steps, "adapter": adaptation.title, **adaptation.scores}])


def _recorded(lines: list[Record], state: str, identity: Content | None) -> RecordedRun:
    last = lines[-1] if lines else {}
    args = last.get("args") or _arguments(identity)
    return RecordedRun(
        records=lines,
        state=state,
        dataset=str(args["dataset"]),
        row=str(args["algorithm"]),
        targets=sorted(set(args["test_envs"])),
        draw=int(args["hparams_seed"]),
        select_by=last.get("select_by"),
        **(_from_identity(identity) if identity else _from_record(last)),
    )


def _arguments(identity: Any) -> dict[str, Any]:
    """Returns the "args" that a record of this run would have had."""
    config = identity["config"]
    return {
        "dataset": DATASETS[config["data"]["name"]],
        "algorithm": f"{identity['method_title']} {config['label']}".strip(),
        "test_envs": find_targets(config["data"]["test_domains"], list(identity["data"]["images"])),
        "hparams_seed": config["draw"],
    }


def _from_identity(identity: Content) -> dict[str, Any]:
    data, benchmark = identity["data"], BENCHMARKS.get(identity["config"]["data"].get("name"))
    differences = benchmark.differences(data["images"], data["classes"]) if benchmark else []
    return {
        "domains": list(data["images"]),
        "config": flatten(identity["config"]),
        "code_sha256": identity["method_sha256"],
        "encoder_sha256": identity["encoder_sha256"],
        "augmentation_sha256": identity["augmentation_sha256"],
        "weights_sha256": identity["weights"]["sha256"],
        "fingerprint": data["fingerprint"],
        "unpublished": "; ".join(differences) or None,
    }


def _from_record(last: Record) -> dict[str, Any]:
    """Serves DomainBed's runs, and ours if they were copied without `config.json`. Records only number the domains."""
    count = sum(f"env{index}_out_acc" in last for index in range(len(last)))
    domains = [f"env{index}" for index in range(count)]
    for known in BENCHMARKS.values():
        if known.title == last["args"]["dataset"] and (len(known.domains) == count or known.official_metric):
            domains = list(known.domains)
    return {"domains": domains, "args": last["args"], "hparams": last["hparams"]}
