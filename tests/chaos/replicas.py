"""Three replicas on PostgreSQL, which callers reach only through the nginx of deploy/."""

import asyncio
import contextlib
import subprocess

import ledger_sql
import nginx
import postgres
from rig import NEW, OLD, free_port

from chaos import evidence, processes, wires
from chaos.fleet import SETTLING, Fleet

LEASE, LONGEST_FREEZE = 2, 3.5


class Database:
    """A primary. With `fails_over` it has a synchronous standby, and an address that can move."""

    def __init__(self, stack, *, fails_over):
        self._stack = stack
        # PostgreSQL runs as another user, who may not reach $TMPDIR.
        self.primary = stack.enter_context(postgres.Cluster(parent="/tmp"))
        self.url, self.standby = self.primary.url(), None
        if fails_over:
            self._address = stack.enter_context(postgres.Proxy(self.primary.port))
            self.url = self._address.url(self.url)
            self.add_standby()

    def add_standby(self):
        self.standby = self._stack.enter_context(self.primary.standby(synchronous=True))
        self.standby.catch_up()  # Commits have not waited for it until now.

    def promote_standby(self):
        self.standby.promote()
        self.primary, self.standby = self.standby, None
        self._address.switch(self.primary.port)

    def pids(self):
        return [cluster.pid for cluster in (self.primary, self.standby) if cluster]


@contextlib.contextmanager
def replicas(home, top, *, fails_over):
    with contextlib.ExitStack() as stack:
        database, ports = Database(stack, fails_over=fails_over), [free_port() for _ in range(3)]
        with nginx.balancing(home, ports, preexec_fn=processes.die_with_parent) as balancer:
            yield Replicas(home, top, database, ports, *balancer)


class Replicas(Fleet):
    quorum = 2
    ledger_faults = "refused|starting up|shutting down|not yet accepting|closed the|terminating"

    def __init__(self, home, top, database, ports, balancer, port):
        super().__init__(home, database.url, f'lease = "{LEASE}s"\n{top}', SETTLING)
        self.database, self.ports = database, ports
        self._balancer, self._port, self._wires = balancer, port, []

    async def start(self, tasks):
        await super().start(tasks)
        tasks.create_task(self._greet())

    async def _greet(self):
        """Each session is begun once, and must outlive every replica."""
        while len(self.up()) < len(self.ports):
            await asyncio.sleep(0.01)
        greeted = [wires.Http(era, self._port) for era in (OLD, NEW)]
        for wire in greeted:
            await wire.greet()
        self._wires = greeted

    def ways_in(self):
        return [self._wires] if self._wires else []

    def processes(self):
        ours = *self.database.pids(), self._balancer.pid
        return [process for process in super().processes() if process.pid not in ours]

    def figures(self):
        return {"writes taken over": len(ledger_sql.rows(self.ledger, evidence.LAPSED))}

    def keep_ledger(self):
        dump = [postgres.find("pg_dump"), "--file", self.home / "ledger.sql", self.ledger]
        subprocess.run(dump, check=False)
