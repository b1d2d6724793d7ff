"""The paper's questions on PACS at a CPU's size: ERM and Con2EM in three trials, and the others in one.

con2em sweep pacs_cpu
"""

import functools

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> list[ConfigDict]:
    block = functools.partial(default_sweep, datasets=["pacs_cpu"], methods=["con2em"], keep="model")
    return [
        block(methods=["erm", "con2em"]),
        block(methods=["con2em_tied"], trials=1),
        block(label="w/o L_dis", settings={"method.beta": 0.0}, trials=1),
        block(label="w/o P_aug", settings={"method.mixup": False}, trials=1),
    ]
