"""The command line."""

import sys


def main() -> None:
    # A client waits for `wrap` and `serve` to start, so they load nothing that only people need.
    if sys.argv[1:2] in (["wrap"], ["serve"]):
        from onceward.cli import serving

        sys.exit(serving.main(sys.argv[1], sys.argv[2:]))
    from onceward.cli.commands import app

    app()
