"""OfficeHome as in the paper: ResNet-50, 224 pixels, 32 images a domain, 5,000 steps. Meant for a GPU.

con2em data get office_home
python train.py --config=configs/office_home.py --workdir=runs/office_home --config.data.test_domains=Art
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()  # the defaults are the paper's
    config.data.name = "office_home"
    config.data.test_domains = "Art"
    return set_method(config, method)
