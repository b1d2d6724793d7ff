"""ColoredMNIST as in the paper: the MNIST network, 64 images a domain, rate 1e-3, 5,000 steps.

con2em data get colored_mnist
python train.py --config=configs/colored_mnist.py --workdir=runs/colored_mnist --config.data.test_domains=-90%
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.data.update(name="colored_mnist", test_domains="-90%", image_size=28, inputs="red_green")
    config.data.update(crop_area=1.0, flip=False, colour_jitter=0.0, greyscale=0.0)  # no augmentation
    config.model.update(backbone="mnist", weights="none")
    config.train.update(batch_size=64, learning_rate=1e-3, eval_every=100)
    return set_method(config, method)
