"""PACS on frozen DINOv2 features. That encoder saw far more images than the paper's, so the figures don't compare.

con2em data get pacs
python train.py --config=configs/pacs_frozen.py --workdir=runs/pacs_frozen
"""

from ml_collections import ConfigDict

from con2em_jax import load_config


def get_config(method: str = "con2em") -> ConfigDict:
    return load_config(f"folder_frozen:{method}", {"data.name": "pacs", "data.test_domains": "sketch"})
