"""The paper's Figure 6: Con2EM on PACS against λ, with its other settings at their defaults.

con2em sweep figure6 --dry_run
"""

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> ConfigDict:
    sweep = default_sweep()
    sweep.datasets = ("pacs",)
    sweep.methods = ("con2em",)
    sweep.label = "λ searched"
    sweep.grid = {"method.lam": [tenths / 10 for tenths in range(1, 10)]}
    sweep.keep = "records"
    return sweep
