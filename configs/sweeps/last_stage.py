"""Con2EM against ERM and two other regularisers on your own sites, cheaply enough for two cores.

con2em sweep last_stage --config.data.root=ROOT --jobs=2

All methods get the same views, batches and averaging. Source validation chooses between two rates in the first trial,
and the second repeats its choice.
"""

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> ConfigDict:
    return default_sweep(
        datasets=["last_stage"],
        methods=["erm", "coral", "mixup", "con2em_tied"],
        grid={"train.learning_rate": [5e-4, 2e-3]},
        protocol="budget",
        trials=2,
        keep="records",
    )
