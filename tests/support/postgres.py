"""Real PostgreSQL clusters on loopback, their standbys, and what may stand in front of them."""

import contextlib
import itertools
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from waiting import until


def _not_as_root():
    """PostgreSQL refuses root. Gives another user, or else words to put before the command."""
    if os.name != "posix" or os.geteuid() != 0:
        return None, []
    uid_map = Path("/proc/self/uid_map")
    if uid_map.exists() and uid_map.read_text().split()[2:] == ["1"]:  # As in the benchmark.
        return None, ["unshare", "--map-user=1000", "--map-group=1000"]
    return "postgres", []


USER, PREFIX = _not_as_root()


class Missing(Exception):
    """A program is not installed. conftest.py skips the test, with this as its reason."""


def find(program):
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", ""), "/usr/sbin"])
    if found := shutil.which(program, path=path):
        return found
    raise Missing(f"{program} is missing: install PostgreSQL and PgBouncer")


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Cluster:
    """Use it in a `with`. `settings` are those of postgresql.conf, such as fsync="off"."""

    def __init__(self, parent=None, *, standby_of=None, **settings):
        self._parent, self._primary = parent, standby_of
        self._initdb, self._pg_ctl = find("initdb"), find("pg_ctl")
        self.port, self.settings = _free_port(), settings
        self.name = f"cluster{self.port}"  # What its primary calls it, if it is a standby.
        self._numbers = standby_of._numbers if standby_of else itertools.count(1)

    def __enter__(self):
        self.home = Path(tempfile.mkdtemp(prefix="onceward-postgres-", dir=self._parent))
        self._data = self.home / "data"
        try:
            if USER:
                shutil.chown(self.home, USER)
            if self._primary:
                source = f"{self._primary.url()}?application_name={self.name}"
                self._run(find("pg_basebackup"), "-R", "--no-sync", "-c", "fast", "-d", source)
            else:
                flags = ["-A", "trust", "-U", "postgres", "-E", "UTF8", "--locale=C", "--no-sync"]
                self._run(self._initdb, *flags)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.is_running:
            self.stop("immediate")
        shutil.rmtree(self.home)

    def _run(self, program, *args):
        command = [*PREFIX, program, "-D", self._data, *args]
        subprocess.run(command, user=USER, cwd=self.home, check=True, stdout=subprocess.DEVNULL)

    @property
    def is_running(self):
        return (self._data / "postmaster.pid").exists()

    @property
    def pid(self):
        return int((self._data / "postmaster.pid").read_text().split()[0])

    def start(self):
        place = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        flags = " ".join(f"-c {name}={value}" for name, value in (place | self.settings).items())
        self._run(self._pg_ctl, "-l", self.home / "log", "-o", flags, "start")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the log."""
        self._run(self._pg_ctl, "-m", mode, "stop")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    @contextlib.contextmanager
    def standby(self, *, synchronous=False):
        """A streaming standby. If it is synchronous, commits here wait for it while it lasts."""
        with Cluster(self._parent, standby_of=self, **self.settings) as standby:
            until(lambda: self._replication(standby, "state") == "streaming")
            try:
                if synchronous:
                    self.wait_for_standby(standby.name)
                    until(lambda: self._replication(standby, "sync_state") == "sync")
                yield standby
            finally:
                if synchronous and self.is_running:
                    self.wait_for_standby("")

    def _replication(self, standby, column):
        sql = f"SELECT {column} FROM pg_stat_replication WHERE application_name = %s"
        return next((value for (value,) in query(self.url(), sql, standby.name)), None)

    def wait_for_standby(self, name):
        """Makes commits wait for the standby of this name, or with "" for none."""
        self.set("synchronous_standby_names", name)

    def set(self, name, value):
        """Changes a setting of the running server."""
        query(self.url(), f"ALTER SYSTEM SET {name} = '{value}'")
        query(self.url(), "SELECT pg_reload_conf()")
        until(lambda: query(self.url(), f"SHOW {name}") == [(value,)])

    def catch_up(self):
        """Waits until this standby shows all that its primary has committed."""
        ((position,),) = query(self._primary.url(), "SELECT pg_current_wal_flush_lsn()::text")
        sql = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        until(lambda: query(self.url(), sql, position) == [(True,)])

    def fall_behind(self):
        """This standby goes on answering reads, but receives nothing more from its primary."""
        self.catch_up()
        self.set("primary_conninfo", "")
        until(lambda: not query(self.url(), "SELECT 1 FROM pg_stat_wal_receiver"))

    def promote(self):
        """Makes this standby a primary. Stopping the old one is left to the caller."""
        self._run(self._pg_ctl, "promote")

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"ledger{next(self._numbers)}"
        query(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def drop_database(self, url):
        query(self.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    @contextlib.contextmanager
    def pooled(self, url, through=None):
        """The same database, through PgBouncer in transaction mode, and then `through` a proxy."""
        program, port = find("pgbouncer"), _free_port()
        config = self.home / f"pgbouncer-{port}.ini"
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={(through or self).port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        process = subprocess.Popen([*PREFIX, program, "-q", config], user=USER, cwd=self.home)
        try:
            until(lambda: _is_listening(port))
            yield url.replace(f":{self.port}/", f":{port}/")
        finally:
            process.kill()
            process.wait()


class Proxy:
    """A TCP address that can move, as a database's does in a failover. Use it in a `with`.

    New connections go to the port `target`. Those that are open stay where they are.
    """

    def __init__(self, target):
        self.target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._is_passing = threading.Event()
        self._is_passing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self.resume()

    def url(self, url):
        """The same URL with this proxy's port."""
        return re.sub(r":\d+/", f":{self.port}/", url, count=1)

    def switch(self, target):
        """Ends the open connections, and sends new ones to another port."""
        self.target = target
        self.cut()

    def cut(self):
        """Ends the open connections."""
        for each in self._sockets.copy():
            _shut(each)

    def silence(self):
        """A partition: nothing passes either way, not even the end of a connection."""
        self._is_passing.clear()

    def resume(self):
        """Ends the partition. What was held up arrives late."""
        self._is_passing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.add(client)
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        self._is_passing.wait()
        with contextlib.suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", self.target))
            back = threading.Thread(target=self._copy, args=[server, client], daemon=True)
            back.start()
            self._copy(client, server)
            back.join()
        self._sockets.discard(client)

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._is_passing.wait()
                sink.sendall(data)
        self._is_passing.wait()
        _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def connect(url):
    import psycopg

    return psycopg.connect(url, autocommit=True)


def query(url, sql, *parameters):
    with connect(url) as connection:
        cursor = connection.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.description else []


def dump(url):
    """Every value in the ledger."""
    tables = query(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'onceward'")
    rows = (row for (table,) in tables for row in query(url, f"SELECT * FROM onceward.{table}"))
    return b" ".join(v if isinstance(v, bytes) else str(v).encode() for row in rows for v in row)
