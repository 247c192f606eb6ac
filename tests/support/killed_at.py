"""`killed_at.py WHEN KEY STATE ARGUMENTS…` runs onceward, and kills it at one of its commits.

That is the commit that puts the operation or the run whose key ends with KEY into STATE. WHEN is
`before` or `after` it.
"""

import os
import signal
import sys

from onceward.cli import main

if os.environ["ONCEWARD_LEDGER"].startswith("postgresql:"):
    from onceward.ledger.postgres.database import Postgres as Database
else:
    from onceward.ledger.sqlite import Sqlite as Database

when, key, state = sys.argv[1:4]
del sys.argv[1:4]
REACHED = """SELECT 1 FROM operations WHERE key LIKE ?1 AND state = ?2
             UNION SELECT 1 FROM plan_runs WHERE key LIKE ?1 AND state = ?2"""
write = Database.write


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


Database.write = write_and_die
main()
