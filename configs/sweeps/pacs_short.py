"""ERM and Con2EM with the paper's encoder on every target of PACS, in one trial, and ERM with averaged weights.

con2em sweep pacs_short
"""

import functools

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> list[ConfigDict]:
    block = functools.partial(default_sweep, datasets=["pacs_short"], trials=1, keep="model")
    return [
        block(methods=["erm", "con2em"]),
        block(methods=["erm"], label="averaged", settings={"train.average": "sma", "train.eval_every": 400}),
    ]
