"""SVIRO: what is on a car's rear seat, in ten cars. It has not met the real data. Meant for a GPU.

python train.py --config=configs/sviro.py --workdir=runs/sviro --config.data.root=DOMAINBED_DATA
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.data.update(name="sviro", test_domains="zoe")
    return set_method(config, method)
