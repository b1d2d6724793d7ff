"""What the distribution loss is worth at the paper's size and length, in 20 pairs with averaged weights. It needs GPUs.

con2em sweep pacs_worth --dry_run
"""

import functools

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> list[ConfigDict]:
    block = functools.partial(default_sweep, datasets=["pacs"], trials=5, keep="records")
    averaged = {"train.average": "sma"}
    return [
        block(methods=["erm", "con2em", "con2em_plus", "con2em_tied"], settings=averaged),
        block(methods=["con2em_plus"], label="w/o L_dis", settings=averaged | {"method.beta": 0.0}),
    ]
