"""A model from one step of a run."""

import os
from pathlib import Path

import numpy as np

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.config import user_code
from con2em_jax.data.settings import cache_folder, reading_of
from con2em_jax.encoders.catalog import find_encoder
from con2em_jax.features import probe
from con2em_jax.features.extraction import Extractor
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network, Picture
from con2em_jax.inference.predictor import Head
from con2em_jax.runtime import console
from con2em_jax.storage import combinations, records, results
from con2em_jax.storage.checkpoints import PREDICTOR, Checkpoints
from con2em_jax.storage.code import file_hash
from con2em_jax.storage.damage import DamagedError
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.layout import CODE, DIVERGED, DONE, DROPPED, PROBE, RECORDS


def visit(workdir: Path) -> Identity:
    """A run's identity, for use on this machine, which may not have the run's cache."""
    identity = Identity.read(workdir)
    if RECORDS in results.damaged(workdir):
        raise DamagedError(f"{workdir / RECORDS} is cut short or damaged, so the selected step is not known.")
    if combinations.is_combination(workdir):
        combinations.offered(workdir)  # raises for a later format
    if not Path(identity.config.data.cache_dir).is_dir():
        identity.config.data.cache_dir = ""
    return identity


def load_run(
    workdir: Path, identity: Identity, step: int | None, method: PathLike | None, backbone: PathLike | None
) -> Model:
    """`restore`, with the settings of `identity`."""
    config, data = identity.config, identity.config.data
    method_name = user_code.named_again("method.name", config.method.name, method, needed=identity.own_predictor)
    backbone_name = user_code.named_again("model.backbone", config.model.backbone, backbone, needed=True)
    if identity.temperature is None:
        raise UserError(f"The fit in {workdir} has lost its calibration. Run the same `con2em fit` again to mend it.")
    if step is None:
        step = _selected_step(workdir, config.train.eval_every, config.train.steps)
    variables = _variables(workdir, step, config.train.steps)

    encoder = find_encoder(backbone_name, config.model.dtype, data.image_size, data.inputs, config.model.description)
    head = Head.of(method_name, config.train.batch_size) if identity.own_predictor else Head()
    if own_files := [os.fspath(name) for name in (backbone, method) if name and user_code.is_file(os.fspath(name))]:
        _check_code(workdir, identity, method_name if method and user_code.is_file(method_name) else "", backbone_name)
        with user_code.blaming(Path(own_files[0])):  # a file that doesn't fit the weights fails here
            blank = Picture(np.zeros((data.image_size, data.image_size, 3), np.uint8), "")
            Network(encoder, head, variables, microbatch=config.train.microbatch).logits([blank])

    cache = cache_folder(data.cache_dir) if config.model.frozen else None
    network = Network(encoder, head, variables, cache, config.train.microbatch)
    if network.extractor:
        check_behaviour(workdir, network.extractor)
    return Model(identity.classes, step, network, identity.temperature, reading_of(data, identity.data))


def check_behaviour(workdir: Path, extractor: Extractor) -> None:
    """Raises if a user's frozen encoder gives other features than it did, as after an edit to a library of theirs."""
    try:
        with np.load(workdir / PROBE) as stored:
            probed = stored["features"]
    except Exception:  # most runs have no probe, and a damaged one fails in many ways
        return
    if not probe.agree(probed, extractor.probed):
        raise UserError(
            f"Something that {extractor.encoder.name} imports has changed: it gives other features than when the run in"
            f" {workdir} began. Change that back, or train again in a new --workdir."
        )


def _check_code(workdir: Path, identity: Identity, method: str, backbone: str) -> None:
    """Other code would give other answers from the same weights. `method` is empty unless it is the user's file."""
    if method:
        changed = identity.changed_code(method, 0, backbone)
    elif identity.encoder_sha256:
        changed = "" if file_hash(backbone) == identity.encoder_sha256 else backbone
    else:  # before format version 3, one hash covered both, and each of our methods was at its first revision
        name = identity.config.method.name
        changed = "" if user_code.is_file(name) else identity.changed_code(name, 1, backbone)
    if not changed:
        return
    cause = f"the code of {changed} has changed since this run began."
    if (workdir / CODE).is_dir():
        raise UserError(f"Cannot use {workdir}: {cause} Name the run's copy instead, which is in {workdir / CODE}.")
    console.warn(cause)  # a run before format version 3 kept no copy, and refusing would make its weights useless


def _selected_step(workdir: Path, eval_every: int, planned_steps: int) -> int:
    if (workdir / DIVERGED).exists():
        raise UserError(f"The run in {workdir} diverged, so it has no result. Name one of its steps with --step.")
    reached = max(Checkpoints(workdir).steps(), default=0)
    last = planned_steps if (workdir / DONE).exists() else 0
    written = records.salvage(workdir)
    records.check_complete(workdir, written, eval_every, before=max(reached, last), last=last)
    if not written:
        raise UserError(f"The run in {workdir} has not reached its first evaluation. Train it further.")
    selected = records.select(written)["step"]
    if not (workdir / DROPPED).exists() and selected not in Checkpoints(workdir).steps():
        raise DamagedError(f"{workdir} has no checkpoint of step {selected}, which {RECORDS} selects.")
    return selected


def _variables(workdir: Path, step: int, planned_steps: int) -> dict:
    checkpoints = Checkpoints(workdir)
    steps = checkpoints.steps()
    kept = f"The steps kept are: {', '.join(map(str, steps)) or 'none'}."
    if (workdir / DROPPED).exists() and not steps:
        raise UserError(
            f"The weights in {workdir} were dropped to save space. Train its config again, in a new folder."
        )
    if step not in steps:
        raise UserError(f"{workdir} has no checkpoint of step {step}. {kept}")
    if not (workdir / DONE).exists():
        console.warn(f"this run is unfinished: it has reached step {steps[-1]} of {planned_steps}.")
    try:
        items, _ = checkpoints.restore(step, [PREDICTOR])
    except DamagedError as error:
        raise UserError(f"{error} Or choose another --step. {kept}") from error
    return items[PREDICTOR]
