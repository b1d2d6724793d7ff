"""TerraIncognita as in the paper: ResNet-50, 224 pixels, 32 images a domain, 5,000 steps. Meant for a GPU.

con2em data get terra_incognita
python train.py --config=configs/terra_incognita.py --workdir=runs/terra --config.data.test_domains=location_46
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()  # the defaults are the paper's
    config.data.name = "terra_incognita"
    config.data.test_domains = "location_46"
    return set_method(config, method)
