"""Your own images, with only the last stage of a small ConvNeXt trained, on stored views. A run takes under a minute.

python train.py --config=configs/last_stage.py:erm --workdir=runs/mine --config.data.root=ROOT
"""

from ml_collections import ConfigDict

from con2em_jax import default_config, set_method


def get_config(method: str = "con2em") -> ConfigDict:
    config = default_config()
    config.data.update(image_size=128, crop_area=0.7, flip=True, colour_jitter=0.3, greyscale=0.1, randaugment=2)
    config.model.update(backbone="auto", weights="timm/convnext_atto.d2_in1k", frozen_stages=3)
    config.train.update(stored_views=8, steps=250, batch_size=16, eval_every=50, learning_rate=1e-3, warmup=30)
    config.train.update(average="sma", average_start=50, class_balanced=True, select_by="balanced_accuracy")
    return set_method(config, method)
