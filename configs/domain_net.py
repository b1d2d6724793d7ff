"""DomainNet as in the paper: ResNet-50, 224 pixels, 32 images a domain, 5,000 steps. Meant for a GPU.

con2em data get domain_net
python train.py --config=configs/domain_net.py --workdir=runs/domain_net --config.data.test_domains=sketch
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()  # the defaults are the paper's
    config.data.name = "domain_net"
    config.data.test_domains = "sketch"
    config.train.eval_every = 1000
    return set_method(config, method)
