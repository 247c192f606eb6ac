"""The ledger's real SQL, on a disk that fails, lies and loses what was not synced."""

import asyncio
import functools

import apsw

from onceward.ledger import schema
from onceward.ledger.database import Busy, LedgerError
from onceward.ledger.operations import batch


@functools.cache
def _database():
    """One for all histories, since making the schema would take longer than most of them."""
    database = apsw.Connection(":memory:", statementcachesize=300)
    for script in schema.migrations("sqlite"):
        database.execute(script)
    return database


class Disk:
    """One open transaction holds all that is committed but not yet synced."""

    batch_sql = batch.SQLITE

    def __init__(self, dice):
        self.dice, self.fault_rate = dice, 0.0
        self.hosts = {}
        self.booted_at = -1000
        self.writer = None
        self.synced = {}  # Each operation's state and attempts, as a power cut would leave them.
        self._db = _database()
        self._cursor = self._db.cursor()
        if self._db.in_transaction:
            self.run("ROLLBACK")
        for (table,) in self.rows("SELECT name FROM sqlite_schema WHERE type = 'table'"):
            self.run(f"DELETE FROM {table}")
        self.run("BEGIN")

    def run(self, sql, *parameters):
        self._cursor.execute(sql, parameters)

    def rows(self, sql, *parameters):
        return self._cursor.execute(sql, parameters).fetchall()

    def run_many(self, sql, rows):
        self._cursor.executemany(sql, rows)

    def was_evicted(self):
        return False

    def is_alive(self, node):
        return not self.hosts[node].is_dead

    is_present = is_alive

    def evict(self, node):
        return not self.is_alive(node)

    def commit(self, work, *, sync, fails):
        changes = self._db.total_changes()
        self.run("SAVEPOINT work")
        try:
            result = work(self)
            if fails:
                raise LedgerError("the commit failed")
        except Exception:
            self.run("ROLLBACK TO work; RELEASE work")
            raise
        self.run("RELEASE work")
        if sync and self._db.total_changes() > changes:  # SQLite syncs no empty commit.
            self.run("COMMIT; BEGIN")
            rows = self.rows("SELECT id, state, attempts FROM operations")
            self.synced = {row[0]: row[1:] for row in rows}
        return result

    def cut_power(self):
        self.run("ROLLBACK; BEGIN")


class Database:
    secret = b"simulated"
    death_is_certain, notifies = True, False

    def __init__(self, disk, host):
        self._disk, self._host = disk, host

    async def write(self, work, *, sync):
        disk, dice = self._disk, self._disk.dice
        if disk.writer and not disk.writer.is_dead:
            raise Busy("another node is writing")
        disk.writer = self._host
        try:
            await asyncio.sleep(dice.uniform(0, 0.003))
            is_faulty = dice.random() < disk.fault_rate
            lies = is_faulty and dice.random() < 0.5
            result = disk.commit(work, sync=sync, fails=is_faulty and not lies)
        finally:
            if not self._host.is_dead:
                disk.writer = None
        await asyncio.sleep(dice.uniform(0, 0.001))
        if lies:
            raise LedgerError("the commit succeeded, but says it failed")
        return result

    async def read(self, work):
        if self._disk.fault_rate and self._disk.dice.random() < self._disk.fault_rate / 10:
            raise LedgerError("the read failed")
        return work(self._disk)

    async def size(self):
        return 0

    def clock(self):
        booted_at = self._disk.booted_at
        return f"boot at {booted_at}", asyncio.get_running_loop().time() - booted_at

    def hold(self, node):
        self._disk.hosts[node] = self._host

    def has_held(self, since):
        return True

    async def close(self):
        self._host.kill()
