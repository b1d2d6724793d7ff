"""`last_stage` on PACS. It has many pictures, so each gets fewer views.

python train.py --config=configs/pacs_last_stage.py --workdir=runs/pacs_last_stage
"""

from ml_collections import ConfigDict

from con2em_jax import load_config


def get_config(method: str = "con2em") -> ConfigDict:
    return load_config(
        f"last_stage:{method}", {"data.name": "pacs", "data.test_domains": "sketch", "train.stored_views": 4}
    )
