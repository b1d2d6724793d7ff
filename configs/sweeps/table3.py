"""The paper's Table III: ERM, Con2EM and its two ablations on PACS, each with the whole search.

con2em sweep table3 --dry_run
"""

import functools

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> list[ConfigDict]:
    block = functools.partial(default_sweep, datasets=["pacs"], methods=["con2em"], draws=20, keep="records")
    return [
        block(methods=["erm", "con2em"]),
        block(label="w/o L_dis", settings={"method.beta": 0.0}),
        block(label="w/o P_aug", settings={"method.mixup": False}),
    ]
