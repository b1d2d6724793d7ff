"""The same as `con2em eval`. Run it with --help for the flags."""

import sys

from con2em_jax.cli.main import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
