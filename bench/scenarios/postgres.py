"""One replica on PostgreSQL, and what each write costs the database."""

import contextlib
import importlib
import sys
import time

from bench import peers, processes
from bench.load import load
from bench.report import RATE, compare
from bench.rig import new_rig, scratch
from bench.scenarios.speed import CONNECTIONS, first_answer, under_load

sys.path.append(str(peers.BENCH.parent / "tests" / "support"))
postgres = importlib.import_module("postgres")

ON_POSTGRES = "onceward on PostgreSQL"
COUNTERS = """SELECT pg_current_wal_insert_lsn() - '0/0',
    pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_database_size(current_database())"""
STATEMENTS = "SELECT sum(calls) FROM pg_stat_statements"


def writes(options):
    """The writes again, on a PostgreSQL with default settings that shares this machine."""

    def speed(name):
        with new_rig() as rig, contextlib.ExitStack() as stack:
            if name == ON_POSTGRES:
                rig.ledger = stack.enter_context(postgres.Cluster(rig.folder)).url()
            client, _ = first_answer(rig.http("onceward" if name == ON_POSTGRES else name))
            return under_load(rig, client, options.seconds)

    others = [name for name in options.gateways if name in peers.VERSIONS]
    compare([ON_POSTGRES, *others], speed, options.rounds)
    widths = {f"{CONNECTIONS} connections": CONNECTIONS, "a lone caller": 1}
    compare(list(widths), lambda name: _cost(widths[name], options.seconds), options.rounds)


def _track(url, statements):
    postgres.query(url, f"ALTER SYSTEM SET pg_stat_statements.track = '{statements}'")
    postgres.query(url, "SELECT pg_reload_conf()")
    time.sleep(0.2)


def _cost(connections, seconds):
    """Statements are counted in a load of their own, since counting them takes CPU time."""
    counting = {"shared_preload_libraries": "pg_stat_statements"}
    with scratch() as folder, postgres.Cluster(folder, **counting) as cluster, new_rig() as rig:
        rig.ledger = url = cluster.url()
        postgres.query(url, "CREATE EXTENSION pg_stat_statements")
        _track(url, "none")
        gateway = rig.http()
        client, _ = first_answer(gateway)

        def totals():
            database = processes.cpu_seconds(processes.tree(cluster.pid), with_ended=True)
            ((log, commits, size),) = postgres.query(url, COUNTERS)
            return {
                "CPU of the database, µs a call": database * 1e6,
                "CPU of the gateway, µs a call": gateway.cpu_seconds() * 1e6,
                "WAL, bytes a call": float(log),
                "Storage, bytes a call": size,
                "Synced commits a call": commits,
            }

        def for_each_call(count, seconds):
            before, mark = count(), rig.mark()
            rate = load(rig, client, connections, seconds).rate
            time.sleep(0.2)  # For the calls left in flight.
            calls = len(rig.effects(mark))
            return rate, {name: (value - before[name]) / calls for name, value in count().items()}

        load(rig, client, connections, max(1, seconds // 3))
        rate, figures = for_each_call(totals, seconds)
        _track(url, "top")
        _, statements = for_each_call(
            lambda: {"Statements a call": float(postgres.query(url, STATEMENTS)[0][0] or 0)}, 2
        )
        return {RATE: rate, **figures, **statements}
