"""The command line."""

import signal
import sys


def main() -> None:
    # A client waits for `wrap` and `serve` to start, so they load nothing that only people need.
    if sys.argv[1:2] in (["wrap"], ["serve"]):
        from onceward.cli import serving

        sys.exit(serving.main(sys.argv[1], sys.argv[2:]))
    # The ledger is built to survive a crash, and only this ends a write into a full pipe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from onceward.cli import running

    sys.exit(running.main())
