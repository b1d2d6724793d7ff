"""Our setting for each of DomainBed's hyperparameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Renamed(NamedTuple):
    """A hyperparameter that is one of our settings, once it is converted."""

    key: str
    convert: Callable[[Any], Any] = lambda value: value


class Fixed(NamedTuple):
    """A hyperparameter of which we have only this value."""

    value: Any


Meaning = Renamed | Fixed | None  # None for one that has no effect in DomainBed either


def _of_method(**names: str) -> dict[str, Meaning]:
    return {theirs: Renamed(f"method.{ours}") for theirs, ours in names.items()}


_SHARED: dict[str, Meaning] = {
    "lr": Renamed("train.learning_rate"),
    "weight_decay": Renamed("train.weight_decay"),
    "batch_size": Renamed("train.batch_size"),
    "class_balanced": Renamed("train.class_balanced"),
    "resnet_dropout": Renamed("model.dropout"),
    "nonlinear_classifier": Fixed(False),
    "vit": Fixed(False),
    **dict.fromkeys(("dinov2", "vit_attn_tune", "vit_dropout", "lars", "linear_steps")),
}
_DANN = _of_method(
    **{"lambda": "lam", "grad_penalty": "gamma", "beta1": "beta1", "d_steps_per_g_step": "disc_steps"},
    **{"mlp_width": "disc_width", "mlp_depth": "disc_depth", "mlp_dropout": "disc_dropout"},
    **{"lr_d": "disc_rate", "weight_decay_d": "disc_decay"},
) | {"lr_g": _SHARED["lr"], "weight_decay_g": _SHARED["weight_decay"], "lr": None, "weight_decay": None}
_IRM = _of_method(irm_lambda="lam", irm_penalty_anneal_iters="warmup")
_CAD = _of_method(lmbda="lam", temperature="temperature") | {
    "is_normalized": Fixed(False),
    "is_project": Fixed(False),
    "is_flipped": Fixed(True),
}
_BY_METHOD: dict[str, Mapping[str, Meaning]] = {
    **dict.fromkeys(("erm", "arm", "selfreg"), {}),  # noqa: RUF024 - nothing changes it
    **dict.fromkeys(("dann", "cdann"), _DANN),
    **dict.fromkeys(("cad", "condcad"), _CAD),
    **dict.fromkeys(("mmd", "coral", "causirl_mmd", "causirl_coral"), _of_method(mmd_gamma="gamma")),
    "andmask": _of_method(tau="tau"),
    "eqrm": _of_method(eqrm_quantile="alpha", eqrm_burnin_iters="warmup", eqrm_lr="later_rate"),
    "fish": _of_method(meta_lr="epsilon"),
    "fishr": _of_method(**{"lambda": "lam"}, penalty_anneal_iters="warmup", ema="gamma"),
    "groupdro": _of_method(groupdro_eta="eta"),
    "ib_erm": _of_method(ib_lambda="lam", ib_penalty_anneal_iters="warmup"),
    "ib_irm": _IRM | _of_method(ib_lambda="ib_lam", ib_penalty_anneal_iters="ib_warmup"),
    "iga": _of_method(penalty="lam"),
    "irm": _IRM,
    "mixup": _of_method(mixup_alpha="alpha"),
    "mldg": _of_method(mldg_beta="beta", n_meta_test="meta_test"),
    "mtl": _of_method(mtl_ema="batch_weight"),
    "rdm": _of_method(
        rdm_lambda="lam", rdm_penalty_anneal_iters="warmup", variance_weight="kappa", rdm_lr="later_rate"
    ),
    "rsc": _of_method(rsc_f_drop_factor="features", rsc_b_drop_factor="examples"),
    "sagnet": _of_method(sag_w_adv="adversary_weight"),
    "sandmask": _of_method(tau="tau", k="k"),
    "sd": _of_method(sd_reg="lam"),
    "trm": _of_method(cos_lambda="lam", groupdro_eta="eta", iters="warmup"),
    "vrex": _of_method(vrex_lambda="lam", vrex_penalty_anneal_iters="warmup"),
    "adrmx": {
        **_of_method(disc_lambda="lam", dclf_lambda="domain_weight", rmxd_lambda="remix_weight", beta1="beta1"),
        **_of_method(cnt_lambda="contrast_weight", d_steps_per_g_step="disc_steps"),
        **_of_method(mlp_width="disc_width", mlp_depth="disc_depth"),
        "mlp_dropout": Fixed(0),
        "weight_decay": None,
    },
    "erm_plus_plus": {
        "linear_lr": Renamed("method.head_rate"),
        "linear_steps": Renamed("method.warmup", lambda steps: steps + 1),
        "lars": Fixed(False),
    },
    "transfer": {
        **_of_method(t_lambda="lam", delta="delta", d_steps_per_g="adversary_steps", lr_d="adversary_rate"),
        **dict.fromkeys(("beta1", "weight_decay_d")),
        "gda": Fixed(False),
    },
    "urm": {
        **_of_method(urm_adv_lambda="lam", urm_discriminator_lr="disc_rate"),
        "urm_discriminator_hidden_layers": Renamed("method.disc_depth", lambda hidden: hidden + 2),
        "urm_generator_output": Renamed("method.relu", lambda name: {"tanh": False, "relu": True}[name]),
        "urm": Fixed("adversarial"),
        "urm_discriminator_optimizer": Fixed("adam"),
        "urm_discriminator_label_smoothing": Fixed(0),
    },
}


def meanings(method: str, settings: Mapping[str, Any]) -> dict[str, Meaning]:
    """Returns what each hyperparameter means for a method. One that DomainBed lacks goes by its own `settings`."""
    return _SHARED | dict(_BY_METHOD.get(method, _of_method(**{name: name for name in settings})))
