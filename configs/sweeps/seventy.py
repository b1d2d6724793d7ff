"""A try for a mean of 70% on the five photo benchmarks with ResNet-50. It needs GPUs, and has not been run.

Their papers report 66.9 for SWAD, 68.0 for DiWA and 68.9 for ERM++. So this takes ERM++'s settings, and adds what that
lacks: a mean over runs. That must bring 1.1 points, and it may not, since both are kinds of averaging. The row to hold
against 70 is DiWA's, which is one ResNet-50. With AugMix weights, its figures don't compare with the protocol's.

Nothing is left to validate on, so the length is fixed beforehand, and six seeds take the place of a search.

con2em sweep seventy --dry_run
con2em combine runs/sweep-seventy --ways=diwa,ensemble
con2em report runs/sweep-seventy --baseline="ERM strong"
"""

import functools

from ml_collections import ConfigDict

from con2em_jax import default_sweep

RECIPE = {
    "model.weights": "timm/resnet50.ram_in1k",
    "model.batch_norm": "live",
    "model.head": "probe",  # it does the work of ERM++'s warm start, and all seeds share it
    "train.average": "sma",
    "train.on_all": True,  # so the last step is the model, and an evaluation serves only to save
}


def get_config() -> list[ConfigDict]:
    block = functools.partial(default_sweep, methods=["erm", "con2em_tied"], label="strong", seeds=6, keep="model")
    return [
        block(
            datasets=["pacs", "vlcs", "office_home", "terra_incognita"], settings=RECIPE | {"train.eval_every": 1000}
        ),
        # The length is that of the ERM++ authors' example, since 5,000 steps see its images one to three times.
        block(datasets=["domain_net"], settings=RECIPE | {"train.steps": 60_000, "train.eval_every": 10_000}),
    ]
