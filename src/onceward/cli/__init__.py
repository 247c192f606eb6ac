"""The command line."""

import gc
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

SERVING_COMMANDS = {
    "wrap": "Stand in for one server, with its names unchanged.",
    "serve": "Serve every configured server as one.",
}


def main() -> None:
    # Loading makes many objects that stay, and a call leaves no cycles, so collect seldom.
    gc.set_threshold(20_000)
    # A client waits for `wrap` and `serve` to start, so they load nothing that only people need.
    if sys.argv[1:2] in (["wrap"], ["serve"]):
        from onceward.cli.commands import serve

        sys.exit(serve.main(sys.argv[1], sys.argv[2:]))
    # Ctrl-C kills at once. The ledger survives that, and Python's own handler cannot interrupt
    # a write to a full pipe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from onceward.cli import app

    sys.exit(app.main())


def run_async(work: Coroutine[Any, Any, T]) -> T:
    from onceward import system

    return system.run_loop(work)
