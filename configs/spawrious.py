"""Spawrious: four breeds of dog before misleading backgrounds. It has not met the real data. Meant for a GPU.

python train.py --config=configs/spawrious.py --workdir=runs/spawrious --config.data.root=DOMAINBED_DATA \
    --config.data.name=spawrious_m2m_hard
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.data.update(name="spawrious_o2o_easy", test_domains="Test", crop_area=1.0)  # DomainBed crops nothing here
    config.train.eval_every = 100
    return set_method(config, method)
