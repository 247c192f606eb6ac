"""The kernel's own account of P2: the sync comes first, and a read waits for none."""

import dataclasses
import re
import shutil
import subprocess

import pytest
from clients import NEW, OLD, Stdio
from rig import ONCEWARD, operation, until, words

pytestmark = [
    pytest.mark.sqlite,
    pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed"),
]

KEYED = {"onceward/key": "k", "onceward/locks": ["account"]}
SYNCS = ("fsync", "fdatasync")
WRITES = ("write", "writev", "pwrite64")
STARTED = re.compile(r"(\d+) +(\w+)\(\d+<([^>]*)>(.*)")
RESUMED = re.compile(r"(\d+) +<\.\.\. \w+ resumed>(.*)")


@dataclasses.dataclass
class SystemCall:
    """`began` and `ended` are line numbers in the trace, which is in the order of events."""

    name: str
    file: str
    text: str
    began: int
    ended: int

    @property
    def is_on_wal(self):
        return self.file.endswith("ledger.db-wal")


class Traced:
    """A stdio gateway under strace. Each sync is slowed, so that no order is mere luck."""

    def __init__(self, rig, era, sync_ms):
        self._path = rig.home / "trace"
        options = ["-f", "--detach-on=execve", "-y", "-s", "8192", "-o", str(self._path)]
        options += ["-e", f"trace=read,{','.join(WRITES + SYNCS)}"]
        options += ["-e", f"inject={','.join(SYNCS)}:delay_enter={sync_ms * 1000}"]
        assert rig.cli("call", "echo").returncode == 0  # Creating a ledger takes many syncs.
        self.process = rig.launch(
            ["strace", *options, *ONCEWARD, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.client = Stdio(self.process, era)
        self.client.call("pay", {"ref": "warm-up"})  # The first commit also syncs a new WAL.

    def calls(self):
        calls, latest = [], {}
        for number, line in enumerate(self._path.read_text().splitlines()):
            if started := STARTED.match(line):
                thread, name, file, text = started.groups()
                latest[thread] = SystemCall(name, file, text, number, number)
                calls.append(latest[thread])
            elif (resumed := RESUMED.match(line)) and resumed[1] in latest:
                latest[resumed[1]].text += resumed[2]
                latest[resumed[1]].ended = number
        return calls

    def on_pipe(self, names, *texts):
        """The first of these calls that carried all these texts over a pipe."""

        def find():
            calls = (call for call in self.calls() if call.file.startswith(("pipe", "socket")))
            return [c for c in calls if c.name in names and all(text in c.text for text in texts)]

        return until(find)[0]

    def syncs(self):
        return [call for call in self.calls() if call.name in SYNCS]

    def is_synced_before(self, text, event):
        """Whether the commit that first put this text in the WAL was on disk before the event."""
        wal = [call for call in self.calls() if call.is_on_wal and call.ended < event.began]
        writes = [call for call in wal if call.name in WRITES]
        stored = next((call for call in writes if text in call.text), None)
        return stored and any(
            call.name in SYNCS and call.began > stored.ended and " = 0" in call.text for call in wal
        )

    def close(self):
        """Killing strace would leave the gateway running, so the gateway is stopped first."""
        self.process.stdin.close()
        self.process.wait(timeout=30)


@pytest.fixture
def traced(rig):
    gateways = []

    def start(era, sync_ms):
        gateways.append(Traced(rig, era, sync_ms))
        return gateways[-1]

    yield start
    for gateway in gateways:
        gateway.close()


@pytest.mark.parametrize(("era", "meta"), [(OLD, {}), (NEW, KEYED)], ids=["plain", "keyed"])
def test_a_write_is_synced_before_it_is_sent_and_again_before_it_is_answered(traced, era, meta):
    gateway = traced(era, sync_ms=100)
    assert words(gateway.client.call("pay", {"ref": "the-rent"}, meta=meta)) == "paid the-rent"
    sent = gateway.on_pipe(WRITES, "the-rent")
    heard = gateway.on_pipe(["read"], "paid the-rent")
    told = gateway.on_pipe(WRITES, "paid the-rent")
    assert "tools/call" in sent.text and sent.began < heard.ended < told.began
    assert gateway.is_synced_before("the-rent", sent)
    assert gateway.is_synced_before("paid the-rent", told)


def test_a_read_causes_no_sync(traced):
    gateway = traced(OLD, sync_ms=100)
    before = len(gateway.syncs())
    for number in range(5):
        assert words(gateway.client.call("echo", {"text": f"read-{number}"})) == f"read-{number}"
    until(lambda: any(call.is_on_wal and "read-4" in call.text for call in gateway.calls()))
    assert len(gateway.syncs()) == before > 0


def test_a_read_does_not_wait_for_the_sync_of_a_write(traced):
    gateway = traced(NEW, sync_ms=1000)
    client, before = gateway.client, len(gateway.syncs())
    write = client.start("pay", {"ref": "the-rent"})
    until(lambda: len(gateway.syncs()) > before)
    read = client.call("echo", {"text": "a-read"})
    client.finish(write)
    sync = gateway.syncs()[before]
    asked = gateway.on_pipe(["read"], "a-read")
    answered = gateway.on_pipe(WRITES, operation(read)["id"], "replayed")
    assert sync.is_on_wal and sync.began < asked.ended < answered.began < sync.ended
