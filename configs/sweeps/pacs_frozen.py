"""ERM and Con2EM on frozen DINOv2 features of PACS, in three trials. The images are encoded once for all jobs.

con2em sweep pacs_frozen
"""

from ml_collections import ConfigDict

from con2em_jax import default_sweep


def get_config() -> ConfigDict:
    return default_sweep(datasets=["pacs_frozen"], methods=["erm", "con2em"], keep="records")
