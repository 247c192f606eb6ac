"""Starts `onceward` as a user would, in a home folder of its own, in front of a witness."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import ledger_sql
import postgres
import preloaded
from clients import MODEL, NEW, OLD, Exchange, Http, Sse, Stdio
from waiting import PATIENCE, until

BESIDE_PYTHON = str(Path(sys.executable).with_name("onceward"))
ONCEWARD = shlex.split(os.environ.get("ONCEWARD", "")) or [BESIDE_PYTHON]
WITNESS = Path(__file__).parent / "servers" / "witness"
LEASE = 2
RECONCILE = """
[servers.bank.tools.pay.reconcile]
tool = "receipt"
arguments = { ref = "{{ args.ref }}" }
done = "result.structuredContent.found"
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def command_line(pid):
    """Empty for a process that has ended, even if nobody has reaped it yet."""
    if sys.platform == "win32":
        import psutil

        with contextlib.suppress(psutil.Error):
            return " ".join(psutil.Process(pid).cmdline())
        return ""
    if sys.platform != "linux":
        ps = ["ps", "-ww", "-o", "command=", "-p", str(pid)]
        line = subprocess.run(ps, capture_output=True, text=True).stdout.strip()
        return "" if "<defunct>" in line else line
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


def alive(pid):
    return bool(command_line(pid))


def kill(pid):
    os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))  # On Windows, that one kills.


def operation(result):
    return result["_meta"]["onceward/operation"]


def code(result):
    """The code of an answer that Onceward gave itself, or None if the server answered."""
    return operation(result).get("code")


def words(result):
    return "\n".join(block.get("text", "") for block in result["content"])


class Rig:
    """One ledger and one witness record, shared by every gateway that a test starts."""

    def __init__(self, home, url=None):
        """The ledger is an SQLite file, unless `url` names a PostgreSQL database."""
        self.home, self.processes, self.env = home, [], {}
        self.url, self.ledger = url, url or str(home / "ledger.db")
        self.config = home / "onceward.toml"
        self.configure()

    def configure(self, server="", top="", flags=(), over="stdio", revision=OLD):
        """`server` is TOML that continues [servers.bank]; `top` stands before that table."""
        table = self.table("bank", *flags, over=over, revision=revision)
        if self.url and "lease =" not in top:  # A killed node is taken over when this has passed.
            top = f'lease = "{LEASE}s"\n{top}'
        self.config.write_text(f'{top}\n{table}prefix = ""\n{server}\n')

    def reconcile_after_kills(self):
        """On PostgreSQL no death is certain, so "not found" is believed only after a `settle`."""
        self.configure(RECONCILE + ('settle = "1s"' if self.url else ""))

    def table(self, name, *flags, over="stdio", revision=OLD):
        """The TOML table for a witness. One that speaks HTTP is started now."""
        flags = [*flags, "--name", name, "--revisions", revision]
        if over != "stdio":
            return f'[servers.{name}]\nurl = "{self.remote(*flags, over=over)}"\n'
        command, *args = self.witness(*flags)
        return f"[servers.{name}]\ncommand = {json.dumps(command)}\nargs = {json.dumps(args)}\n"

    def witness(self, *flags):
        return [sys.executable, "-S", str(WITNESS), str(self.home), *flags]

    def remote(self, *flags, over="http"):
        pid = self.launch(self.witness("--over", over, *flags)).pid
        return until(lambda: [e["url"] for e in self.events("serving") if e["pid"] == pid])[0]

    def disturb(self, how):
        """Makes the latest HTTP witness `forget` its sessions, or `hang-up` its streams."""
        port = urlsplit(self.events("serving")[-1]["url"]).port
        assert Exchange(port, "POST", f"/{how}", None, {}).response().status == 204

    def mark(self, name):
        """Opens a gate that calls wait at, or sets a mark that changes the witness."""
        (self.home / f"{name}.mark").touch()

    def environment(self):
        """Nothing in it leads to the real home folder, its configuration or a proxy."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("ONCEWARD", "XDG_", "GIT_")) and "proxy" not in name.lower()
        }
        homes = ["USERPROFILE", "APPDATA", "LOCALAPPDATA"] if sys.platform == "win32" else []
        own = dict.fromkeys(["HOME", *homes], str(self.home))
        return {**inherited, **own, "ONCEWARD_LEDGER": self.ledger, **self.env}

    def launch(self, command, **options):
        with (self.home / "stderr.log").open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stderr": log, "cwd": self.home, **options}
            process = subprocess.Popen(command, env=self.environment(), **options)
        self.processes.append(process)
        return process

    def run(self, command, seconds=2 * PATIENCE):
        process = self.launch(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        out, err = process.communicate(timeout=seconds)
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def spawn(self, *args, **streams):
        return self.launch([*ONCEWARD, *args], **streams)

    def cli(self, *args):
        command, environment = [*ONCEWARD, *args], self.environment()
        if [BESIDE_PYTHON] == ONCEWARD and preloaded.can_run(environment):
            return preloaded.run(command, environment, self.home, 2 * PATIENCE)
        return self.run(command)

    def stdio(self, era=OLD, args=("serve",), **options):
        process = self.spawn(*args, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return Stdio(process, era, **options)

    def agent(self, era=OLD, args=("serve",), **options):
        """A stdio client that a model drives. `options` are for its gateway's process."""
        process = self.spawn(*args, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        return Stdio(process, era, name=MODEL)

    def http(self, era=NEW, session=None, args=("serve",), **options):
        return Http(*self.gateway(*args), era, session, **options)

    def sse(self, era="2024-11-05", args=("serve",), **options):
        return Sse(*self.gateway(*args), era, **options)

    def gateway(self, command, *args):
        port = free_port()
        process = self.spawn(command, "--http", f"127.0.0.1:{port}", *args)
        self.await_port(process, port)
        return process, port

    def await_port(self, process, port):
        until(lambda: process.poll() is not None or listening(port), 2 * PATIENCE)
        assert process.poll() is None, self.stderr()

    def wrap(self, *flags):
        """The arguments that wrap a stdio witness."""
        return ("wrap", "--", *self.witness(*flags))

    def stderr(self):
        log = self.home / "stderr.log"
        return log.read_text(errors="replace") if log.exists() else ""

    def operations(self, state=None, tool=None):
        listed = self.cli("log", "--json", *(["--state", state] if state else []))
        if "There is no ledger" in listed.stderr:  # The gateway may still be starting.
            return []
        assert listed.returncode in (0, 3), listed.stderr
        found = map(json.loads, listed.stdout.splitlines())
        return [entry for entry in found if tool in (None, entry["tool"])]

    def reaches(self, state, tool="pay"):
        """Waits for an operation of this tool to be in this state, and returns it."""
        return until(lambda: self.operations(state, tool))[0]

    def show(self, operation_id):
        return json.loads(self.cli("show", operation_id, "--json").stdout)

    def rows(self, sql):
        return ledger_sql.rows(self.ledger, sql)

    def await_leases(self):
        """On PostgreSQL, a killed node counts as alive until its lease lapses."""
        leased = "SELECT pid FROM nodes JOIN live_nodes ON node = id"
        until(lambda: not self.url or all(alive(pid) for (pid,) in self.rows(leased)))

    def ledger_files(self):
        """On PostgreSQL, a file of all its rows."""
        if self.url:
            dump = self.home / "ledger.dump"
            dump.write_bytes(postgres.dump(self.url))
            return [dump]
        found = self.home.glob("ledger.db*")
        return [path for entry in found for path in [entry, *entry.rglob("*")] if path.is_file()]

    def events(self, *kinds):
        path = self.home / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] in kinds]

    def calls(self, tool="pay"):
        return [event for event in self.events("call") if event["tool"] == tool]

    def effects(self, ref=None):
        refs = [event["ref"] for event in self.events("effect")]
        return refs.count(ref) if ref else refs

    def servers_alive(self):
        return [event["pid"] for event in self.events("boot") if alive(event["pid"])]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for event in self.events("boot"):
            if str(self.home) in command_line(event["pid"]):
                with contextlib.suppress(OSError):
                    kill(event["pid"])
