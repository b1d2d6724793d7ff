"""Parses the command line and turns errors into exit statuses. JAX is imported late, so `--help` is instant."""

import argparse
import contextlib
import importlib
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import con2em_jax
from con2em_jax.data.catalog import BENCHMARKS
from con2em_jax.errors import DivergedError, Interrupted, UserError, unknown_name

MISTAKE, DIVERGED, SIGNALLED = 2, 3, 128  # exit statuses; the last plus the signal's number
OVERRIDE = "--config."


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except UserError as error:
        _fail(MISTAKE, f"Error: {error}")
    except DivergedError as error:
        _fail(DIVERGED, f"Error: {error}")
    except Interrupted as error:
        _fail(SIGNALLED + error.signal_number, str(error))
    except KeyboardInterrupt:
        _fail(SIGNALLED + signal.SIGINT, "Stopped.")
    except Exception:
        _fail(1, traceback.format_exc())
    sys.exit(0)


def _fail(status: int, message: str) -> NoReturn:
    """Exits without the interpreter's clean-up, in which a host would wait for peers that may be dead."""
    with contextlib.suppress(OSError):  # the reader of a pipe may be gone
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(status)


def _dispatch(arguments: list[str]) -> None:
    arguments, overrides = _take_overrides(arguments)
    options = _parser(arguments).parse_args(arguments)
    _quieten()
    module, function = options.handler
    getattr(importlib.import_module(f"con2em_jax.cli.{module}"), function)(options, overrides)


def _quieten() -> None:
    """Orbax, tfds and Pillow tell of their own affairs. What concerns the user reaches us as an exception."""
    importlib.import_module("absl.logging")  # first, since it must be the one to create its logger
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="PIL")
    sys.unraisablehook = _hide_stragglers


def _hide_stragglers(event: Any) -> None:
    """When one array of a checkpoint fails, the others finish after Orbax has closed its loop. That is no news."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _take_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.KEY=VALUE` and `--config.KEY VALUE` from the other arguments."""
    rest, overrides = [], {}
    queue = iter(arguments)
    for argument in queue:
        if not argument.startswith(OVERRIDE):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(OVERRIDE).partition("=")
        if not equals and (value := next(queue, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value: {argument}=VALUE.")
        overrides[key] = value
    return rest, overrides


def _parser(arguments: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="con2em", description="Train image classifiers for domains they never saw.")
    parser.add_argument("--version", action="version", version=con2em_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Command)

    train = commands.add_parser(
        "train",
        help="train a model, or resume its training",
        epilog="Change any setting with --config.KEY=VALUE, such as --config.data.root=PACS or"
        " --config.train.steps=100. Exit status: 0 done, 2 a mistake, 3 diverged, 130 or 143 stopped by a signal.",
    )
    train.set_defaults(handler=("runs", "train"))
    train.add_argument(
        "--config", default="digits", metavar="NAME[:METHOD]", help="a shipped config or a file, such as pacs:erm"
    )
    train.add_argument("--workdir", help="where the run is kept (default: runs/NAME, or runs/NAME-METHOD)")
    train.add_argument("--json", action="store_true", help="print the summary as JSON")
    train.add_argument("--coordinator", metavar="HOST:PORT", help="for a run on several hosts: where process 0 listens")
    train.add_argument("--num_processes", type=int, metavar="N", help="its processes; 1 ignores Slurm's other tasks")
    train.add_argument("--process_id", type=int, metavar="I", help="this process, from 0")

    evaluate = commands.add_parser(
        "eval",
        help="restore a checkpoint, and report accuracy by domain and class",
        epilog="If the data has moved, add --config.data.root=FOLDER or --config.data.cache_dir=FOLDER."
        " If memory is short, add --config.train.microbatch=N.",
    )
    evaluate.set_defaults(handler=("runs", "eval"))
    evaluate.add_argument("--workdir", required=True, help="the run")
    evaluate.add_argument("--step", type=int, help="the checkpoint (default: the selected one)")
    evaluate.add_argument("--data", metavar="FOLDER_OR_MANIFEST", help="score a new labelled site instead")
    evaluate.add_argument("--json", action="store_true", help="print JSON")

    data = commands.add_parser("data", help="fetch a benchmark, or check images before training on them")
    _add_data_commands(data.add_subparsers(dest="data command", required=True, parser_class=_Command))

    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands.choices:
        raise unknown_name("command", arguments[0], commands.choices)
    return parser


def _add_data_commands(commands: Any) -> None:
    get = commands.add_parser("get", help="download a benchmark, or import its archives")
    get.set_defaults(handler=("data", "get"))
    get.add_argument("name", help=", ".join(BENCHMARKS))
    get.add_argument("--root", metavar="FOLDER", help="the data folder (default: where runs look, in ~/.cache/con2em)")
    get.add_argument("--archive", nargs="+", action="extend", default=[], metavar="FILE", help="files fetched by hand")

    check = commands.add_parser(
        "check",
        help="count the images, and report unreadable files, duplicates and other hazards",
        epilog="It takes --config.KEY=VALUE as training does, such as --config.data.test_domains=SITE.",
    )
    check.set_defaults(handler=("data", "check"))
    check.add_argument("images", nargs="?", metavar="FOLDER_OR_MANIFEST", help="default: the config's data.root")
    check.add_argument("--config", metavar="NAME", help="a shipped config or a file (default: folder)")
    check.add_argument("--html", metavar="FILE", help="also write a page with sample pictures")
    check.add_argument("--json", action="store_true", help="print JSON, with every case of each finding")


class _Command(argparse.ArgumentParser):
    """A parser that answers a misspelt flag with the nearest valid one."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        for flag in (argument.partition("=")[0] for argument in args if argument.startswith("--")):
            if flag not in flags and not self._subparsers:
                raise unknown_name("flag", flag, flags, nearest=OVERRIDE + flag[2:] if "." in flag else None)
        return super().parse_known_args(args, namespace)
