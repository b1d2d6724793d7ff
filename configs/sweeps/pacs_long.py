"""The paper's Con2EM at the paper's rate and length, on a last stage. It shows whether the distribution loss wakes.

con2em sweep pacs_long
"""

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> ConfigDict:
    settings = {
        **{"train.steps": 5000, "train.eval_every": 1000, "train.learning_rate": 5e-5, "train.warmup": 0},
        **{"train.average": "none", "train.class_balanced": False, "train.select_by": "accuracy"},
    }
    return default_sweep(datasets=["pacs_last_stage"], methods=["con2em"], trials=1, keep="records", settings=settings)
