"""Runs a command of `onceward` in a process that has other people's libraries loaded already.

Loading those is most of a short command's time, and the tests run thousands. The process is a real
one, forked from a server that has never imported Onceward, so Onceward itself starts as it does for
a user.
"""

import atexit
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_LIBRARIES = """
    anthropic.resources.beta apsw asyncio cel jsonschema_rs msgspec openai.resources.chat psutil
    psycopg pydantic_ai.direct pydantic_ai.models.anthropic pydantic_ai.models.openai pytest
    rich.console rich.table typer typer._adapters uvloop yaml
"""


def _read_at_start(environment):
    prefixes = ("PYTHON", "LANG", "LC_", "LD_", "TZ")
    return {name: value for name, value in environment.items() if name.startswith(prefixes)}


_at_start = None  # The server's, once it is ready.


def get_ready():
    """The server takes seconds to start, which must not fall between two steps of a test."""
    global _at_start
    if sys.platform == "linux":
        process = _forks().Process()
        process.start()
        process.join()
        _at_start = _read_at_start(os.environ)


def _forks():
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(_LIBRARIES.split())
    return forks


def can_run(environment):
    """Not if it changes what a process reads only as it starts, such as the locale."""
    return _read_at_start(environment) == _at_start


def start(command, environment, cwd, outputs, prepare=None):
    """`outputs` are the files for its stdout and stderr. It calls `prepare` first."""
    words = [os.fsdecode(word) for word in command]
    process = _forks().Process(target=_main, args=(words, environment, cwd, outputs, prepare))
    process.start()
    return process


def wait(process, outputs, seconds):
    process.join(seconds)
    if process.exitcode is None:
        process.kill()
        raise subprocess.TimeoutExpired("onceward", seconds)
    return subprocess.CompletedProcess([], process.exitcode, *map(Path.read_text, outputs))


def run(command, environment, cwd, seconds):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        return wait(start(command, environment, cwd, outputs), outputs, seconds)


def _main(command, environment, cwd, outputs, prepare):
    gc.freeze()  # A collection would copy every page that it shares with the server.
    sys.argv = command
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for number, (path, mode) in enumerate(zip([os.devnull, *outputs], "rww", strict=True)):
        with Path(path).open(mode) as file:
            os.dup2(file.fileno(), number)
    if prepare:
        prepare()

    from onceward.cli import main

    atexit._clear()
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # Before Python 3.12, a forked process ends without them.
