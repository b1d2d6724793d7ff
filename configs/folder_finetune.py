"""Your own images, with all of DINOv2 fine-tuned. It is meant for a GPU.

python train.py --config=configs/folder_finetune.py:erm --workdir=runs/mine --config.data.root=ROOT
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.model.update(backbone="dinov2_small", weights="facebook/dinov2-small")
    config.train.update(steps=2000, batch_size=16, eval_every=200, learning_rate=1e-5, average="sma")
    return set_method(config, method)
