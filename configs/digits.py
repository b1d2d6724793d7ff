"""scikit-learn's digits, rotated into four domains, one of them held out. Needs no network.

python train.py --config=configs/digits.py --workdir=runs/digits
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.data.name = "digits"
    config.data.test_domains = "deg45"
    config.data.image_size = 12
    # No augmentation, as the protocol has it for MNIST.
    config.data.crop_area = 1.0
    config.data.flip = False
    config.data.colour_jitter = 0.0
    config.data.greyscale = 0.0

    config.model.backbone = "mnist"
    config.model.weights = "none"

    config.train.steps = 200
    config.train.batch_size = 16
    config.train.learning_rate = 1e-3
    config.train.eval_every = 50
    return set_method(config, method)
