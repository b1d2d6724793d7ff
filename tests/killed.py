"""Runs Python code, and sends itself SIGKILL just before its Nth change to a folder: killed.py FOLDER EVENTS N CODE"""

import itertools
import os
import signal
import sys

folder, events, fatal, code = sys.argv[1:]
changes = itertools.count(1)


def before(event, arguments):
    if event in events.split(",") and str(arguments[0]).startswith(folder) and next(changes) == int(fatal):
        os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(before)
exec(code)
