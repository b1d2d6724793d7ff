"""Combines each group of a sweep's runs: those that share a data set, method, target and trial.

Trials are never pooled: one's validation images are another's training images.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from con2em_jax.base import files, text
from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.grouping import grouped
from con2em_jax.combining.making import MODEL_CODE_SETTINGS, WAYS, Way, make_combination
from con2em_jax.combining.members import LeftOut, MemberRun, find_groups, read_members, variants
from con2em_jax.config import user_code
from con2em_jax.runtime import console, locks
from con2em_jax.storage import combinations
from con2em_jax.storage.combinations import MemberCheckpoint

STATES = ("made", "found", "outdated", "too few runs", "needs your code")
REASONS = {
    "unfinished": "are unfinished. Combine again when the sweep has ended",
    "diverged": "diverged",
    "dropped": "kept no weights. Run the sweep with --keep=model, in a new --workdir",
    "damaged": "are damaged. Delete them, and run the sweep again",
    "code": "need your own code. If you trust it, name it: --config.model.backbone=FILE or --config.method.name=FILE",
    "kind": "differ from most of their group in the network, the classes, the data or its split",
    "start": "began with other weights or another head than most of their group, so DiWA can't average them."
    " Seeds share a start only with pretrained weights and model.head=probe or names",
    "variant": "change the method otherwise than most of their group, as by SWAD or a switch. To combine each variant,"
    " give it a block with a label",
    "seen": "trained on their validation images, so restricted DiWA has nothing to choose by",
}


def combine(folder: Path, ways: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the combinations that are missing or lack newer runs. `given` is as for `make_combination`.

    Returns the state of each of the "combinations", and the runs "left_out" by the reason.
    """
    if unknown := [way for way in ways if way not in WAYS]:
        raise unknown_name("way to combine", unknown[0], WAYS)
    if not (groups := find_groups(folder)):
        raise UserError(f"Found no jobs of a sweep in {folder}. Give the --workdir of `con2em sweep`.")
    files.refuse_pattern(folder, "folder for the sweep")

    states, left_out = {}, LeftOut(set)
    with locks.alone(folder / ".combine.lock", f"Another process is combining the runs in {folder}. Wait for it."):
        for group, jobs in console.progress(groups.items(), "Combining", unit="group", smoothing=0):
            members = read_members(folder, jobs, left_out)
            for way in ways:
                name = f"{combinations.FOLDER}/{group}-{way}"
                states[name] = _bring_up_to_date(folder, name, way, members, given, left_out)
    return {"combinations": states, "left_out": {reason: sorted(names) for reason, names in left_out.items() if names}}


def _bring_up_to_date(
    folder: Path, name: str, way: str, members: Sequence[MemberRun], given: Mapping[str, Any], left_out: LeftOut
) -> str:
    """Returns one of `STATES`."""
    path = folder / name
    earlier = combinations.offered(path)
    members = _fitting(members, WAYS[way], earlier, left_out)
    offered = {member.checkpoint for member in members}
    if earlier and offered <= earlier:  # also if its runs have since been cut down to their records
        return "found"
    if not earlier <= offered:
        console.warn(f"{path} lacks newer runs, but is kept, since some of its runs are gone. Delete it to remake it.")
        return "outdated"
    if len(members) < 2:
        return "too few runs"
    needed = _needed_code(members[0])
    if not given.keys() >= needed:
        left_out["code"] |= {member.checkpoint.run for member in members}
        return "outdated" if earlier else "needs your code"
    settings = {key: value for key, value in given.items() if key in needed or key not in MODEL_CODE_SETTINGS}
    console.note(text.printable(f"{name}: {make_combination(members, way, settings, path)}"))
    return "made"


def _fitting(
    candidates: Sequence[MemberRun], way: Way, checked: set[MemberCheckpoint], left_out: LeftOut
) -> list[MemberRun]:
    """Returns the runs that can be combined in this way. Those `checked` before are not read again."""
    members = list(candidates)

    def keep(kept: list[MemberRun], reason: str) -> None:
        nonlocal members
        left_out[reason] |= {member.checkpoint.run for member in members if member not in kept}
        members = kept

    def majority(key: Callable[[MemberRun], Hashable]) -> list[MemberRun]:
        return max(grouped(members, key).values(), key=len, default=[])

    keep([member for member in members if member.checkpoint in checked or member.is_sound], "damaged")
    if way.needs_validation:
        keep([member for member in members if not member.identity.config.train.on_all], "seen")
    keep(majority(lambda member: member.kind), "kind")
    if way.needs_one_start:
        keep(majority(lambda member: member.start), "start")
    by_run = variants(members)
    keep(majority(lambda member: by_run[member.checkpoint.run]), "variant")
    return members


def _needed_code(member: MemberRun) -> set[str]:
    """Returns the settings that name a file without which the run can't predict."""
    keys = MODEL_CODE_SETTINGS if member.identity.has_predictor else ["model.backbone"]
    return {key for key in keys if user_code.is_file(member.identity.config[key])}
