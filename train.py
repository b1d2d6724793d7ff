"""The same as `con2em train`. Run it with --help for the flags."""

import sys

from con2em_jax.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
