"""Image classifiers that hold up in a domain they never saw. The names here are the public API: see docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from con2em_jax.base.errors import DivergedError, UserError

if TYPE_CHECKING:
    from con2em_jax.con2em.bank import Bank
    from con2em_jax.con2em.loss import Con2EM
    from con2em_jax.config.defaults import default_config
    from con2em_jax.config.setting import Setting
    from con2em_jax.evaluation.adapters.contract import Adapter, Trained
    from con2em_jax.evaluation.evaluate import evaluate
    from con2em_jax.inference.export import export
    from con2em_jax.inference.model import Model
    from con2em_jax.inference.restore import restore
    from con2em_jax.methods.contract import Batch, Learned, Method, Query, Rule
    from con2em_jax.methods.parts import Parts, minimise
    from con2em_jax.sites.adapt import adapt
    from con2em_jax.sites.fit import fit, fit_images
    from con2em_jax.sweeps.definition import default_sweep
    from con2em_jax.training.configure import load_config, set_method
    from con2em_jax.training.run import train

__version__ = "0.2.0"
__all__ = [
    "Adapter",
    "Bank",
    "Batch",
    "Con2EM",
    "DivergedError",
    "Learned",
    "Method",
    "Model",
    "Parts",
    "Query",
    "Rule",
    "Setting",
    "Trained",
    "UserError",
    "adapt",
    "default_config",
    "default_sweep",
    "evaluate",
    "export",
    "fit",
    "fit_images",
    "load_config",
    "minimise",
    "restore",
    "set_method",
    "train",
]

# Imported on first use, so that `con2em --help` need not wait for JAX, nor the loss for tfds.
_HOMES = {
    "Adapter": "evaluation.adapters.contract",
    "Bank": "con2em.bank",
    "Batch": "methods.contract",
    "Con2EM": "con2em.loss",
    "Learned": "methods.contract",
    "Method": "methods.contract",
    "Model": "inference.model",
    "Parts": "methods.parts",
    "Query": "methods.contract",
    "Rule": "methods.contract",
    "Setting": "config.setting",
    "Trained": "evaluation.adapters.contract",
    "adapt": "sites.adapt",
    "default_config": "config.defaults",
    "default_sweep": "sweeps.definition",
    "evaluate": "evaluation.evaluate",
    "export": "inference.export",
    "fit": "sites.fit",
    "fit_images": "sites.fit",
    "load_config": "training.configure",
    "minimise": "methods.parts",
    "restore": "inference.restore",
    "set_method": "training.configure",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
