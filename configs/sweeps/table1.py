"""The paper's Table I: every method on the six benchmarks, with 20 draws in each of three trials.

con2em sweep table1 --dry_run
con2em sweep table1 --methods=erm,con2em --protocol=budget --slurm
"""

from ml_collections import ConfigDict

from con2em_jax import default_sweep

METHODS = (
    *("erm", "mixup", "dann", "mldg", "groupdro", "irm", "arm", "vrex", "eqrm", "fish", "fishr", "coral", "mmd"),
    *("sagnet", "mixstyle", "rdm", "sagm", "pgrad", "tcri", "con2em", "con2em_l"),
)


def get_config() -> ConfigDict:
    sweep = default_sweep()
    sweep.datasets = ("colored_mnist", "vlcs", "pacs", "office_home", "terra_incognita", "domain_net")
    sweep.methods = METHODS
    sweep.draws = 20
    sweep.keep = "records"
    return sweep
