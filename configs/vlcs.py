"""VLCS as in the paper: ResNet-50, 224 pixels, 32 images a domain, 5,000 steps. Meant for a GPU.

con2em data get vlcs
python train.py --config=configs/vlcs.py --workdir=runs/vlcs --config.data.test_domains=VOC2007
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()  # the defaults are the paper's
    config.data.name = "vlcs"
    config.data.test_domains = "VOC2007"
    return set_method(config, method)
