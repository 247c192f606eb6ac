"""onceward.EventStore, inside a real server of the official SDK."""

import asyncio
import contextlib
import http.client
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import apsw
import pytest
from mcp import Client
from mcp.types import JSONRPCResponse
from waiting import PATIENCE, let_pass, until

import onceward

SERVER = Path(__file__).parents[1] / "support" / "servers" / "resumable.py"


class Event(NamedTuple):
    id: str
    message: dict | None


class Server:
    def __init__(self, folder, options):
        self.folder = folder
        command = [sys.executable, SERVER, folder, json.dumps(options)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self.port = int(self._process.stdout.readline())

    def open_gate(self):
        (self.folder / "gate").touch()

    def stored(self, rows):
        with contextlib.closing(apsw.Connection(str(self.folder / "events.db"))) as db:
            db.set_busy_timeout(5000)
            return db.execute(f"SELECT count(*) FROM {rows}").get

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


class Session:
    def __init__(self, server, revision="2025-11-25"):
        self.server = server
        self.headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": revision,
        }
        hello = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        greeting = self._post(
            id=0, method="initialize", params={"protocolVersion": revision, **hello}
        )
        self.id = self.headers["Mcp-Session-Id"] = greeting.getheader("Mcp-Session-Id")
        greeting.read()
        self._post(method="notifications/initialized").read()

    def request(self, verb, body=None, after=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=PATIENCE)
        cursor = {"Last-Event-ID": after} if after else {}
        connection.request(verb, "/mcp", body, {"Connection": "close", **self.headers, **cursor})
        return connection.getresponse()

    def _post(self, **message):
        return self.request("POST", json.dumps({"jsonrpc": "2.0", **message}).encode())

    def call(self, tool="talk", **arguments):
        """Every call has the same request id."""
        params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": 1}}
        return events(self._post(id=1, method="tools/call", params=params))

    def resume(self, after):
        response = self.request("GET", after=after)
        assert response.status == 200
        return events(response)


def events(response):
    with response:
        fields = {}
        for line in response:
            name, _, value = line.decode().strip().partition(":")
            fields[name] = value.strip()
            if not line.strip() and "id" in fields:
                yield Event(fields["id"], json.loads(fields.get("data") or "null"))
                fields = {}


def cut(stream):
    """Drops the connection after one event, and gives that event's id."""
    with contextlib.closing(stream):
        return next(stream).id


def words(stream):
    """What each log message and answer says, and how far each progress report is."""
    messages = (event.message for event in stream if event.message)
    return [
        message["result"]["content"][0]["text"]
        if "result" in message
        else message["params"].get("data", message["params"].get("progress"))
        for message in messages
    ]


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**options):
            server = Server(tmp_path, options)
            stack.callback(server.kill)
            return server

        yield start


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25"])
def test_every_event_id_replays_exactly_the_rest(start, revision):
    session = Session(start(), revision)
    sent = list(session.call(word="né", logs=3))
    assert words(sent) == ["né 0", "né 1", "né 2", "né"]
    for place, event in enumerate(sent, 1):
        assert list(session.resume(event.id)) == sent[place:]


def test_a_cut_stream_gets_the_events_that_come_after_it_resumed(start):
    session = Session(start())
    resumed = session.resume(cut(session.call(word="a", logs=2, gate="gate")))
    session.server.open_gate()
    assert words(resumed) == ["a 0", "a 1", "a"]


def test_a_stream_cut_again_and_again_while_it_flows_has_no_gap_and_no_repeat(start):
    session = Session(start())
    cursor, heard = cut(session.call(word="a", logs=600)), []
    while words(heard[-1:]) != ["a"]:
        with contextlib.closing(session.resume(cursor)) as stream:
            heard += [event for _, event in zip(range(40), stream, strict=False)]
        cursor = heard[-1].id
    assert words(heard) == [*(f"a {number}" for number in range(600)), "a"]


def test_two_sessions_with_one_request_id_never_hear_each_other(start):
    server = start()
    ann, bob = Session(server), Session(server)
    anns = cut(ann.call(word="ann", logs=1, gate="gate"))
    bobs = cut(bob.call(word="bob", logs=1, gate="gate"))
    stolen_early = bob.resume(anns)
    server.open_gate()
    assert words(ann.resume(anns)) == ["ann 0", "ann"]
    assert words(bob.resume(bobs)) == ["bob 0", "bob"]
    assert list(stolen_early) == list(bob.resume(anns)) == list(ann.resume(bobs)) == []


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25"])
def test_a_reused_request_id_is_a_new_stream(start, revision):
    session = Session(start(), revision)
    first, second = (list(session.call(word=word, logs=1)) for word in "ab")
    assert list(session.resume(first[0].id)) == first[1:]
    assert list(session.resume(second[0].id)) == second[1:]
    assert (words(first), words(second)) == (["a 0", "a"], ["b 0", "b"])


def test_the_sessions_own_stream_resumes_and_ends_with_the_session(start):
    session = Session(start())
    own = events(session.request("GET"))
    list(session.call("announce"))
    cursor = cut(own)
    list(session.call("announce"))
    resumed = session.resume(cursor)
    assert next(resumed).message["method"] == "notifications/tools/list_changed"
    session.request("DELETE").read()
    assert list(resumed) == []


def test_the_official_client_gets_its_answer_after_the_server_hangs_up(start):
    async def call(server):
        async with Client(f"http://127.0.0.1:{server.port}/mcp", mode="legacy") as client:
            return await client.call_tool("talk", {"word": "a", "hang_up": True})

    server = start()
    assert asyncio.run(call(server)).content[0].text == "a"
    assert server.stored('events WHERE CAST(body AS TEXT) LIKE \'%"text":"a"%\'') == 1


def test_an_unknown_id_replays_nothing(start):
    session = Session(start(counted_ids=True))
    assert cut(session.call(word="a", gate="gate")) == "stream1-0"
    for unknown in ("stream1", "stream1-7", "stream9-0", "stream1-" + "9" * 30, "é-0", "-"):
        assert list(session.resume(unknown)) == []


@pytest.mark.parametrize("bound", [{"max_events": 5}, {"max_bytes": 600}])
def test_past_a_bound_old_ids_replay_nothing_rather_than_leave_a_gap(start, bound):
    session = Session(start(**bound))
    sent = list(session.call(word="a", logs=30))
    assert session.server.stored("events") < 10
    assert list(session.resume(sent[0].id)) == []
    assert words(session.resume(sent[-3].id)) == ["a 29", "a"]


def test_progress_makes_room_first(start):
    session = Session(start(max_events=4))
    sent = list(session.call(word="a", logs=2, progress=30))
    assert words(session.resume(sent[0].id)) == ["a 0", "a 1", 29, "a"]


def test_an_answer_beyond_the_bound_is_kept(start):
    session = Session(start(max_bytes=100))
    assert words(session.resume(cut(session.call(word="a" * 5000)))) == ["a" * 5000]


def test_old_streams_replay_nothing_and_leave_the_file(start):
    session = Session(start(max_age=2))
    silent = session.call(word="late", gate="gate")
    other = Session(session.server)
    cursor = cut(other.call(word="a"))
    assert words(other.resume(cursor)) == ["a"]
    let_pass(2.05)
    assert list(other.resume(cursor)) == []
    until(lambda: session.server.stored("streams") == session.server.stored("events") == 0)
    session.server.open_gate()
    assert words(silent) == ["late"]


def test_events_outlive_the_process_though_the_sdk_forgets_the_session(start):
    first = start(counted_ids=True)
    session = Session(first)
    sent = list(session.call(word="a", logs=2))
    unanswered = cut(session.call(word="never", gate="gate"))
    first.kill()

    session.server = start(counted_ids=True)
    assert session.request("GET", after=sent[0].id).status == 404
    stranger = Session(session.server)
    assert list(stranger.resume(sent[0].id)) == []
    assert cut(stranger.call(word="b")) == sent[0].id
    assert words(stranger.resume(sent[0].id)) == ["b"]

    session.server = start(restored_session=session.id)
    assert list(session.resume(sent[0].id)) == sent[1:]
    assert list(session.resume(unanswered)) == []


def test_outside_any_session_nothing_is_stored_or_replayed(start, caplog):
    async def use(store):
        async def hear(event):
            heard.append(event)

        await store.store_event("1", JSONRPCResponse(jsonrpc="2.0", id=1, result={}))
        await store.replay_events_after(sent[0].id, hear)

    server, heard = start(), []
    sent = list(Session(server).call(word="a"))
    before = server.stored("events")
    asyncio.run(use(onceward.EventStore(server.folder / "events.db")))
    assert (heard, server.stored("events")) == ([], before)
    assert "its session cannot be told" in caplog.text


def test_a_bound_must_be_above_zero(tmp_path):
    with pytest.raises(ValueError, match="above zero"):
        onceward.EventStore(tmp_path / "events.db", max_age=0)


def test_the_gateway_starts_without_loading_the_sdk():
    script = """import sys
import onceward.cli.commands.serve, onceward.front.http.server, onceward.front.stdio
print("mcp" in sys.modules)"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("False\n", "")
