"""A model from the Orbax checkpoint of one step of a run."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.config import user_code
from con2em_jax.config.defaults import FREE_SETTINGS, SETTINGS, defaults, flatten
from con2em_jax.data.settings import cache_folder, reading_of
from con2em_jax.encoders.catalog import find_encoder
from con2em_jax.features import probe
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head
from con2em_jax.runtime import console
from con2em_jax.storage import models, records
from con2em_jax.storage.checkpoints import PREDICTOR, Checkpoints
from con2em_jax.storage.code import file_hash
from con2em_jax.storage.damage import DamagedError
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.layout import CODE, DIVERGED, DONE, DROPPED, RECORDS
from con2em_jax.storage.models import Origin


def origin_of_run(workdir: Path) -> Origin:
    """Returns the origin of a run's models."""
    identity = Identity.read(workdir)
    if RECORDS in records.damaged_results(workdir):
        raise DamagedError(f"{workdir / RECORDS} is cut short or damaged, so the selected step is not known.")
    return Origin(identity.config, identity.data, _source(identity), command="train")


def load_run(
    workdir: Path, config: ConfigDict, step: int | None, method: PathLike | None, backbone: PathLike | None
) -> Model:
    """Returns the model of a step, by default the selected one. `config` is its origin's."""
    identity, data = Identity.read(workdir), config.data
    method_name = user_code.named_again("method.name", config.method.name, method, needed=identity.has_predictor)
    backbone_name = user_code.named_again("model.backbone", config.model.backbone, backbone, needed=True)
    if identity.temperature is None:
        raise UserError(f"The fit in {workdir} has lost its calibration. Run the same `con2em fit` again to mend it.")
    if step is None:
        step = _selected_step(workdir, config.train.eval_every, config.train.steps)
    variables = _restore_variables(workdir, step, config.train.steps)

    encoder = find_encoder(backbone_name, config.model.dtype, data.image_size, data.inputs, config.model.description)
    head = Head.of(method_name, config.train.batch_size) if identity.has_predictor else Head()
    cache = cache_folder(data.cache_dir) if config.model.frozen else None
    network = Network(encoder, head, variables, cache, config.train.microbatch)
    method_file = method_name if method and user_code.is_file(method_name) else ""
    if method_file or network.user_files:
        _check_code(workdir, identity, method_file, backbone_name)
    if network.user_files:  # a file that doesn't fit the weights fails here too
        probe.check_unchanged(probe.of_run(workdir), network.probed(), network.user_files, workdir, encoder.precision)
    return Model(identity.classes, step, network, identity.temperature, reading_of(data, identity.data))


def _source(identity: Identity) -> str:
    """Returns a mark that is the same for every step of a run, however far it is continued and wherever it is moved."""
    usual, free = defaults(SETTINGS), FREE_SETTINGS | {"train.steps"}
    settings = flatten(identity.config)
    chosen = {key: settings[key] for key in settings.keys() - free if settings[key] != usual.get(key)}
    return models.mark_of(chosen, identity.weights_sha256, identity.data["fingerprint"])


def _check_code(workdir: Path, identity: Identity, method: str, backbone: str) -> None:
    """Raises unless the user's files are those that the run began with. `method` is empty unless it is such a file."""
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


def _restore_variables(workdir: Path, step: int, planned_steps: int) -> dict[str, Any]:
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
