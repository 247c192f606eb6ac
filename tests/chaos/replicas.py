"""Three replicas on PostgreSQL, which callers reach only through the nginx of deploy/."""

import asyncio
import contextlib
import subprocess

import ledger_sql
import nginx
import postgres
from rig import NEW, OLD, RECONCILE, free_port

from chaos import evidence, processes, wires
from chaos.fleet import Fleet

LEASE, LONGEST_FREEZE = 2, 3.5
SETTLE = 5  # A replica that was taken over has thawed by then, and its server has done its work.


@contextlib.contextmanager
def replicas(home, top):
    # PostgreSQL runs as another user, who may not reach $TMPDIR.
    with postgres.Cluster(parent="/tmp") as cluster:
        ports = [free_port() for _ in range(3)]
        with nginx.balancing(home, ports, preexec_fn=processes.die_with_parent) as balancer:
            yield Replicas(home, top, cluster, ports, *balancer)


class Replicas(Fleet):
    quorum = 2
    ledger_faults = "refused|starting up|shutting down|not yet accepting|closed the|terminating"

    def __init__(self, home, top, cluster, ports, balancer, port):
        top, rule = f'lease = "{LEASE}s"\n{top}', f'{RECONCILE}settle = "{SETTLE}s"\n'
        super().__init__(home, cluster.url(), top, rule)
        self.cluster, self.ports = cluster, ports
        self._balancer, self._port, self._wires = balancer, port, []

    def start(self, tasks):
        super().start(tasks)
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
        ours = self.cluster.pid, self._balancer.pid
        return [process for process in super().processes() if process.pid not in ours]

    def figures(self):
        return {"writes taken over": len(ledger_sql.rows(self.ledger, evidence.LAPSED))}

    def keep_ledger(self):
        dump = [postgres.find("pg_dump"), "--file", self.home / "ledger.sql", self.ledger]
        subprocess.run(dump, check=False)
