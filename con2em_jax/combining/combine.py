"""Combines the runs of each data set, method, target and trial of a sweep. Again, it does only what is missing.

Trials are never pooled: one's validation images are another's training images.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from con2em_jax.base import files, text
from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.combining.making import OWN_CODE, Maker
from con2em_jax.combining.members import LeftOut, Member, find_cells, read_members, variants
from con2em_jax.combining.ways import WAYS, Way
from con2em_jax.config import user_code
from con2em_jax.runtime import console, locks
from con2em_jax.storage import combinations
from con2em_jax.storage.combinations import Source

STATES = ("made", "found", "outdated", "too few runs")
REASONS = {
    "unfinished": "are unfinished. Combine again when the sweep has ended",
    "diverged": "diverged",
    "dropped": "kept no weights. Run the sweep with --keep=model, in a new --workdir",
    "damaged": "are damaged. Delete them, and run the sweep again",
    "code": "need your own code. If you trust it, name it: --config.model.backbone=FILE or --config.method.name=FILE",
    "kind": "differ from most of their trial in the network, the classes, the data or its split",
    "start": "began with other weights or another head than most of their trial, so DiWA can't average them."
    " Seeds share a start only with pretrained weights and model.head=probe or names",
    "variant": "change the method otherwise than most of their trial, as by SWAD or a switch. To combine each variant,"
    " give it a block with a label",
    "seen": "trained on their validation images, so restricted DiWA has nothing to choose by",
}


def combine(folder: Path, ways: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the state of each of the "combinations", and the runs "left_out" by reason. `given` is `Maker`'s."""
    if unknown := [way for way in ways if way not in WAYS]:
        raise unknown_name("way to combine", unknown[0], WAYS)
    if not (cells := find_cells(folder)):
        raise UserError(f"Found no jobs of a sweep in {folder}. Give the --workdir of `con2em sweep`.")
    files.refuse_pattern(folder, "folder for the sweep")

    states, left_out = {}, LeftOut()
    with locks.alone(folder / ".combine.lock", f"Another process is combining the runs in {folder}. Wait for it."):
        for cell, jobs in console.progress(cells.items(), "Combining", unit="trial", smoothing=0):
            members = read_members(folder, jobs, left_out)
            for way in ways:
                name = f"{combinations.FOLDER}/{cell}-{way}"
                states[name] = _bring_up_to_date(folder, name, way, members, given, left_out)
    return {"combinations": states, "left_out": left_out.by_reason()}


def _bring_up_to_date(
    folder: Path, name: str, way: str, members: Sequence[Member], given: Mapping[str, Any], left_out: LeftOut
) -> str:
    """Returns one of `STATES`."""
    path = folder / name
    earlier = combinations.offered(path) if path.exists() else set()
    members = _fitting(members, WAYS[way], earlier, left_out)
    offered = {member.source for member in members}
    if earlier and offered <= earlier:  # also if its runs have since been cut down to their records
        return "found"
    if not earlier <= offered:
        console.warn(f"{path} lacks newer runs. It is kept, since some of its own are gone. Delete it to make it anew.")
        return "outdated"
    if len(members) < 2:
        return "too few runs"
    needed = _needed_code(members[0])
    if not left_out.unless(lambda _: all(key in given for key in needed), members, "code"):
        return "outdated" if earlier else "too few runs"
    settings = {key: value for key, value in given.items() if key in needed or key not in OWN_CODE}
    console.note(text.printable(f"{name}: {Maker(members, settings).make(way, path)}"))
    return "made"


def _fitting(members: Sequence[Member], way: Way, checked: set[Source], left_out: LeftOut) -> list[Member]:
    members = left_out.unless(lambda member: member.source in checked or member.is_sound, members, "damaged")
    if way.needs_validation:
        members = left_out.unless(lambda member: not member.identity.config.train.on_all, members, "seen")
    members = left_out.unlike_most(lambda member: member.kind, members, "kind")
    if way.needs_one_start:
        members = left_out.unlike_most(lambda member: member.start, members, "start")
    by_run = variants(members)
    return left_out.unlike_most(lambda member: by_run[member.source.run], members, "variant")


def _needed_code(member: Member) -> list[str]:
    """The settings that name a file without which the run can't predict."""
    keys = OWN_CODE if member.identity.own_predictor else ["model.backbone"]
    return [key for key in keys if user_code.is_file(member.identity.config[key])]
