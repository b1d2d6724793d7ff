"""The paper's questions on the built-in digits: ERM, Con2EM, its two ablations, and λ from 0.1 to 0.9.

con2em sweep digits --jobs=2
"""

import functools

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> list[ConfigDict]:
    block = functools.partial(default_sweep, datasets=["digits"], methods=["con2em"], keep="records")
    return [
        block(methods=["erm", "con2em"]),
        block(label="w/o L_dis", settings={"method.beta": 0.0}),
        block(label="w/o P_aug", settings={"method.mixup": False}),
        block(label="λ searched", grid={"method.lam": [tenths / 10 for tenths in range(1, 10)]}),
    ]
