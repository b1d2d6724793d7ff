"""DiWA on the five photo benchmarks: 18 runs in each trial, from one probed head. It needs GPUs, and has not been run.

It is the published recipe, but for a grid in place of 20 random draws, each with its own seed. DiWA's authors also
train the probe by Adam on augmented pictures, where ours is solved on plain ones.

con2em sweep diwa --dry_run
con2em combine runs/sweep-diwa --ways=diwa,restricted
"""

from ml_collections import ConfigDict

from con2em_jax import default_sweep

EVALUATED_EVERY = {"pacs": 100, "vlcs": 50, "office_home": 100, "terra_incognita": 100, "domain_net": 500}


def get_config() -> list[ConfigDict]:
    return [
        default_sweep(
            datasets=[dataset],
            methods=["erm", "con2em_tied"],
            settings={"model.head": "probe", "train.weight_decay": 1e-6, "train.eval_every": every},
            grid={"train.learning_rate": [1e-5, 3e-5, 5e-5], "model.dropout": [0.0, 0.1, 0.5]},
            seeds=2,
            keep="model",
        )
        for dataset, every in EVALUATED_EVERY.items()
    ]
