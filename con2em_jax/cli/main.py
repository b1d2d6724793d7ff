"""Runs a command, and turns its errors into exit statuses. JAX is imported late, so `--help` is instant."""

import argparse
import contextlib
import errno
import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from con2em_jax.base.errors import DivergedError, Interrupted, JobsFailedError, UserError
from con2em_jax.cli import flags
from con2em_jax.runtime import console

MISTAKE, DIVERGED, JOBS_FAILED, SIGNALLED = 2, 3, 4, 128  # exit statuses; the last plus the signal's number
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
Handler = Callable[[argparse.Namespace, dict[str, str]], None]  # (the flags, the settings given as --config.KEY)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs `con2em`, whose first argument names the command."""
    run_command(sys.argv[1:] if arguments is None else arguments, _named_handler)


def run_command(arguments: Sequence[str], handler: Handler) -> NoReturn:
    """Parses the arguments, hands them to `handler`, and exits. A user's mistake gets a message and no traceback."""
    try:
        status = _status_of(list(arguments), handler)
        sys.stdout.flush()  # here, where a failure can still be explained
    except UserError as error:
        _fail(MISTAKE, f"Error: {error}")
    except DivergedError as error:
        _fail(DIVERGED, f"Error: {error}")
    except JobsFailedError as error:
        _fail(JOBS_FAILED, f"Error: {error}")
    except Interrupted as error:
        _fail(SIGNALLED + error.signal_number, str(error))
    except KeyboardInterrupt:
        _fail(SIGNALLED + signal.SIGINT, "Stopped.")
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os._exit(SIGNALLED + signal.SIGPIPE)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            what = error.filename or "the output"
            _fail(MISTAKE, f"Error: Cannot write {what}: {error.strerror}. Free some space, or send it elsewhere.")
        _fail(1, traceback.format_exc())
    sys.exit(status)


def _fail(status: int, message: str) -> NoReturn:
    """Exits without the interpreter's clean-up, in which a host would wait for peers that may be dead."""
    with contextlib.suppress(OSError):  # the reader of a pipe may be gone
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(status)


def _named_handler(options: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Imports the code of this command alone, and runs it."""
    module, function = options.handler
    getattr(importlib.import_module(f"con2em_jax.cli.{module}"), function)(options, overrides)


def _status_of(arguments: list[str], handler: Handler) -> str | int | None:
    try:
        options, overrides = flags.parse(arguments)
    except SystemExit as request:  # as after --help
        return request.code
    console.quieten_libraries()
    gc.set_threshold(100_000)  # imports and tracing make millions of objects that live on, so collect less often
    try:
        handler(options, overrides)
    except SystemExit as request:  # none of our code raises it, and its status might pass for success
        caller = traceback.extract_tb(request.__traceback__)[-1]
        raise UserError(f"{caller.filename}, line {caller.lineno}: sys.exit ended the command. Remove it.") from None
    return 0
