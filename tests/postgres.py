"""A real PostgreSQL cluster on loopback, and a PgBouncer in front of it."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from waiting import until


def _not_as_root():
    """PostgreSQL refuses root. Gives another user, or else words to put before the command."""
    if os.geteuid() != 0:
        return None, []
    uid_map = Path("/proc/self/uid_map")
    if uid_map.exists() and uid_map.read_text().split()[2:] == ["1"]:  # As in the benchmark.
        return None, ["unshare", "--map-user=1000", "--map-group=1000"]
    return "postgres", []


USER, PREFIX = _not_as_root()


class Missing(Exception):
    """A program is not installed. A test skips with this as its reason."""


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

    def __init__(self, parent=None, **settings):
        self._parent = parent
        self._initdb, self._pg_ctl = find("initdb"), find("pg_ctl")
        self.port, self.settings = _free_port(), settings
        self._numbers = itertools.count(1)

    def __enter__(self):
        self.home = Path(tempfile.mkdtemp(prefix="onceward-postgres-", dir=self._parent))
        self._data = self.home / "data"
        try:
            if USER:
                shutil.chown(self.home, USER)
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
    def pooled(self, url):
        """The same database, through PgBouncer in transaction mode."""
        program, port = find("pgbouncer"), _free_port()
        config = self.home / f"pgbouncer-{port}.ini"
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=postgres\n"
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
