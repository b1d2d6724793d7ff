"""Your own images, as ROOT/site/class/image or in a manifest, with the paper's ResNet-50 and averaged weights.

It trains on all sites unless you hold one out.

python train.py --config=configs/folder.py --workdir=runs/mine --config.data.root=ROOT --config.data.test_domains=SITE
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.data.name = "folder"
    return set_method(config, method)
