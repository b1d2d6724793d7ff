"""What `con2em domainbed` does. The command that it stands for, and then the result, go to standard output."""

import argparse
import shlex
from collections.abc import Mapping

from con2em_jax.base import files
from con2em_jax.config.defaults import flatten
from con2em_jax.domainbed.translation import translate
from con2em_jax.evaluation.summary import format_summary
from con2em_jax.runtime import hardware
from con2em_jax.storage.workdir import Workdir
from con2em_jax.training.configure import load_config, validate
from con2em_jax.training.run import train


def domainbed(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Trains the run that DomainBed's flags stand for. Settings of our own have the last word."""
    hardware.configure_process()
    name, settings = translate(options)
    usual, settings = flatten(load_config(name)), settings | dict(overrides)
    config = validate(load_config(name, settings))

    flags = [f"--config.{key}={value}" for key, value in settings.items() if value != usual.get(key)]
    print(shlex.join(["con2em", "train", f"--config={name}", f"--workdir={options.output_dir}", *flags]), flush=True)
    if options.dry_run:
        return
    print(format_summary(train(config, options.output_dir)))
    if options.skip_model_save:
        Workdir(files.local(options.output_dir)).cut_down("records")
