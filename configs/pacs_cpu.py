"""PACS at a size that two cores can run in minutes. Its figures don't compare with the paper's.

con2em data get pacs
python train.py --config=configs/pacs_cpu.py --workdir=runs/pacs_cpu
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.data.name = "pacs"
    config.data.test_domains = "sketch"
    config.data.image_size = 112

    config.model.backbone = "resnet18"
    config.model.weights = "timm/resnet18.a1_in1k"

    config.train.steps = 300
    config.train.batch_size = 16
    config.train.learning_rate = 3e-4
    config.train.eval_every = 100
    return set_method(config, method)
