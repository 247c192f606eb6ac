"""`killed_at.py WHEN KEY STATE ARGUMENTS…` runs onceward, and kills it at one of its commits.

That is the commit that puts the operation or the run whose key ends with KEY into STATE. WHEN is
`before` or `after` it.
"""

import os
import signal
import sys

from onceward.cli import main
from onceward.ledger.sqlite import Sqlite

when, key, state = sys.argv[1:4]
del sys.argv[1:4]
REACHED = """SELECT 1
             FROM (SELECT key, state FROM operations UNION SELECT key, state FROM plan_runs)
             WHERE key LIKE ?1 AND state = ?2"""
write = Sqlite.write


async def write_and_die(self, work, **options):
    def watched(connection):
        result, reached = work(connection), connection.rows(REACHED, f"%{key}", state)
        if reached and when == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        return result, reached

    result, reached = await write(self, watched, **options)
    if reached:
        os.kill(os.getpid(), signal.SIGKILL)
    return result


Sqlite.write = write_and_die
main()
