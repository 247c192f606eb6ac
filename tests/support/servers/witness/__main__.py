"""An MCP server that keeps its own record of what reached it.

Usage: python tests/support/servers/witness DIR [OPTIONS]

Every event is one line of DIR/events.jsonl, so a test can count real effects without trusting the
gateway. The witness runs calls concurrently, never deduplicates, and refuses what the protocol
forbids. It needs only the standard library.
"""

import os
import signal
import sys
import time

from journal import marked, record, wait_for
from options import OPTIONS


def main():
    record("boot", env={name: value for name, value in os.environ.items() if "WITNESS" in name})
    if OPTIONS.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if OPTIONS.crash is not None and not marked("repaired"):
        print(OPTIONS.crash, file=sys.stderr, flush=True)
        os._exit(47)
    wait_for(OPTIONS.start_gate)
    if OPTIONS.over == "stdio":
        from pipes import serve
    else:
        from web import serve
    serve()
    if OPTIONS.stubborn:
        time.sleep(60)
    os._exit(0)


main()
