"""The comparison of the sweep `last_stage` on PACS, whose many pictures take longer runs, in one trial.

con2em sweep pacs_last_stage --jobs=2
"""

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> ConfigDict:
    return default_sweep(
        datasets=["pacs_last_stage"],
        methods=["erm", "coral", "mixup", "con2em_tied"],
        settings={"train.steps": 600, "train.eval_every": 150},
        grid={"train.learning_rate": [5e-4, 2e-3]},
        trials=1,
        keep="records",
    )
