"""Whether a method and an encoder can work with a run's settings, said before any slow work."""

from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError
from con2em_jax.config import user_code
from con2em_jax.config.defaults import SETTINGS, flatten
from con2em_jax.config.user_photos import photo_defaults
from con2em_jax.data.pipeline.groups import is_named
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.encoders.catalog import encoder_of
from con2em_jax.encoders.class_names import check_prompt
from con2em_jax.encoders.live_norm import STATISTICS
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import Method
from con2em_jax.runtime import console
from con2em_jax.training.first_head import check_head
from con2em_jax.training.options.swad import SETTLING
from con2em_jax.training.options.tuning import layers_above

IDLE_PREDICTOR = (
    "The method's predictor answers just as the plain head does. query.encode has fixed weights, so their gradient"
    " through it is 0. To learn at test time, write an adapter, as docs/test_time.md shows."
)
_NEED_THE_ENCODER = (
    *("model.frozen_stages", "model.lora_rank", "model.batch_norm", "train.layer_decay", "train.head_first"),
    *("data.randaugment", "data.augmentation", "train.stored_views"),
)


def works_on_images(method: Method) -> bool:
    """Tells whether the method needs images, and so can't train on frozen features."""
    return any(
        (method.needs_images, method.needs_stages, method.views > 1, method.extra_channels, method.needs_teacher)
    )


def check_method(config: ConfigDict, num_sources: int) -> None:
    """Raises unless the method, the encoder and the options can work together on so many source domains."""
    method, train = find_method(config.method.name), config.train
    if num_sources < method.min_domains:
        raise UserError(
            f"{method.title} needs at least {method.min_domains} source domains, and this run has {num_sources}."
            " Hold out fewer in data.test_domains, or choose another method."
        )
    if train.batch_size < method.min_batch_size:
        raise UserError(f"{method.title} needs a train.batch_size of at least {method.min_batch_size}. Raise it.")
    if config.model.frozen and works_on_images(method):
        raise UserError(
            f"{method.title} works on images or inside the encoder, so it can't train on frozen features."
            " Set model.frozen to false, or choose another method."
        )
    if train.stored_views and works_on_images(method):
        raise UserError(
            f"{method.title} works on images or inside the encoder, so it can't train on stored activations."
            " Set train.stored_views to 0, or choose another method."
        )
    if train.microbatch and not method.microbatches:
        raise UserError(
            f"{method.title} works on a whole batch's images at once, so it takes no train.microbatch."
            " Set that to 0, and lower train.batch_size if memory is short."
        )
    if method.needs_teacher and config.model.teacher != "none" and config.data.inputs != "imagenet":
        raise UserError(f"{method.title} shows the images to a teacher, which needs data.inputs=imagenet.")
    if train.on_all and train.average == "swad":
        raise UserError("SWAD follows the validation loss, and train.on_all leaves no validation. Average with sma.")
    user_encoder = encoder_of(config) if user_code.is_file(config.model.backbone) else None  # all of ours have stages
    if method.needs_stages and user_encoder and not user_encoder.stage_widths:
        raise UserError(
            f"{method.title} works between an encoder's stages, and {config.model.backbone} shows none. Give its"
            " __call__ an argument after_stage, as docs/encoders.md says, or choose another method."
        )
    _check_tuning(config)
    _check_head(config, method)


def check_validation(train: ConfigDict, splits: Splits) -> None:
    """Raises unless the validation images can serve as the `train.*` settings ask."""
    if train.on_all and splits.official_metric:
        raise UserError("An official split keeps its validation images out of training. Set train.on_all to false.")
    groups = (splits.dataset.groups[part.domain][row] for part in splits.validation for row in part.rows)
    if train.select_by == "worst_group_accuracy" and not any(map(is_named, groups)):
        raise UserError(
            "train.select_by is worst_group_accuracy, but no validation image has a group. Name the groups, as with"
            " data.group_pattern. For the worst class of any domain, choose worst_cell_accuracy."
        )


def _check_head(config: ConfigDict, method: Method) -> None:
    check_head(config)
    check_prompt(config.model.prompt)
    if config.model.head != "names" and (method.needs_names or config.train.blend):
        who = method.title if method.needs_names else "train.blend"
        raise UserError(f"{who} needs a head that is right before any training. Set model.head to names.")


def _check_tuning(config: ConfigDict) -> None:
    model, asked = config.model, [key for key in _NEED_THE_ENCODER if config[key] != SETTINGS[key].default]
    if not asked:
        return
    if model.frozen:
        key, off = asked[0], SETTINGS[asked[0]].default
        raise UserError(f"model.frozen trains on stored features, which {key} can't reach. Set that to {off!r}.")
    if config.train.stored_views and not model.frozen_stages:
        raise UserError("train.stored_views keeps what frozen stages give. Set model.frozen_stages, such as to 3.")
    if model.batch_norm == "live" and config.train.microbatch:
        raise UserError(
            "Live batch norm needs a whole batch at once, so it takes no train.microbatch."
            " Set that to 0, or model.batch_norm to frozen."
        )
    encoder = encoder_of(config)
    if model.batch_norm == "live" and STATISTICS not in encoder.shapes().variables:
        raise UserError(f"{encoder.name} has no batch norm. Set model.batch_norm to frozen.")
    if model.frozen_stages and model.frozen_stages > (stages := len(encoder.stage_widths)):
        raise UserError(f"model.frozen_stages can be at most {stages}, the stages that {encoder.name} shows. Lower it.")
    if model.lora_rank and not layers_above(encoder, model.frozen_stages, model.lora_rank):
        raise UserError(
            f"LoRA adapts parameters named kernel, and {encoder.name} has none outside its frozen stages."
            " Lower model.frozen_stages, or set model.lora_rank to 0."
        )


def warn_of_idleness(config: ConfigDict, num_sources: int) -> None:
    """Warns where a method would run under its name without doing its work."""
    method, warmup = find_method(config.method.name), config.method.get("warmup", 0)
    if method.compares_domains and num_sources == 1:
        console.warn(f"{method.title} works across domains, so with one source domain it does what ERM does.")
    if method.shapes_features and config.model.frozen:
        console.warn(f"{method.title} shapes the features, so with model.frozen it does no more than ERM.")
    if config.train.on_all:
        console.warn("with train.on_all the validation images are trained on, so their figures estimate nothing.")
    if config.train.average == "swad" and config.train.steps <= (SETTLING - 1) * config.train.average_every:
        console.warn(
            "this run is too short for SWAD to find a valley. Lower train.average_every, or raise train.steps."
        )
    asks_for_average = config.train.average != photo_defaults(flatten(config)).get("train.average")
    if asks_for_average and config.train.average in ("sma", "ema") and config.train.steps < config.train.average_start:
        console.warn("this run ends before its average begins. Lower train.average_start, or raise train.steps.")
    if config.train.steps <= config.train.head_first:
        console.warn("this run ends before its encoder learns. Lower train.head_first, or raise train.steps.")
    elif config.train.steps < config.train.head_first + config.train.warmup:
        console.warn("this run ends before its rate has warmed up. Lower train.warmup, or raise train.steps.")
    if config.train.schedule == "step" and config.train.steps <= config.train.decay_every:
        console.warn("this run ends before its rate first drops. Lower train.decay_every, or raise train.steps.")
    if config.train.steps - 1 < warmup:
        console.warn(
            f"this run of {config.train.steps} steps never leaves {method.title}'s warm-up of {warmup:g}."
            " Lower method.warmup, or raise train.steps."
        )
