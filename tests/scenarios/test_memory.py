"""A message that does not fit in memory is refused, or ends the gateway. None grows unduly."""

import contextlib
import hashlib
import http.client
import json
import os
import sys
import threading
from decimal import Decimal
from pathlib import Path

import machine
import pytest
from clients import NEW, OLD
from hypothesis import example, given
from hypothesis import strategies as st
from machine import cap, mebibytes
from msgspec import Raw
from packeting import packet, post
from rig import code, operation, words
from waiting import PATIENCE, until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from onceward.protocol.rawjson import Abridged, canonical

SIZE = 20  # Of a large message, in MB. With more room, it gets further before memory runs out.
ROOMS = [10, 30, 50, 70, 90, 120]
LAST_WORDS = "Out of memory, so the gateway exits"


def leave_room(client, room):
    cap(client.process.pid, "DATA", (mebibytes(client.process.pid, "VmData") + room) << 20)


def answer_or_exit(rig, client, message):
    """None if the gateway has exited, which it must explain."""
    answers = []

    def ask():
        with contextlib.suppress(OSError, AssertionError, http.client.HTTPException):
            answers.append(client.answer(client.send(message)))

    threading.Thread(target=ask, daemon=True).start()
    until(lambda: answers or client.process.poll() is not None)
    if not answers:
        assert client.process.returncode == 1 and LAST_WORDS in rig.stderr()
    return answers[0] if answers else None


def write_again(rig, client):
    """It shares a lock with the large call, so it shows that nothing was left behind."""
    if client.process.poll() is not None:
        client = rig.stdio()
    assert words(client.call("pay", {"ref": "later", "path": "notes.md"})) == "paid later"
    assert not rig.operations("running")


@pytest.mark.parametrize("front", ["stdio", "http"])
def test_a_request_that_cannot_even_be_read_is_refused(rig, front):
    client = getattr(rig, front)()
    client.call("pay", {"ref": "warm"})
    leave_room(client, 30)
    answer = client.answer(client.start("pay", {"ref": "a", "note": "x" * 50_000_000}))
    assert "does not fit in the gateway's memory" in answer["error"]["message"]
    assert words(client.call("pay", {"ref": "b"})) == "paid b"
    assert rig.effects() == ["warm", "b"]


def test_a_packet_that_cannot_be_read_is_refused(rig):
    rig.configure(top='max_payload = "60MB"')
    client = rig.http()
    client.call("pay", {"ref": "warm"})
    leave_room(client, 30)
    refused = post(client.port, packet({"ref": "a", "note": "x" * 50_000_000}))
    assert refused.status == 413 and b"does not fit in memory" in refused.data
    assert post(client.port, packet({"ref": "b"})).status == 200
    assert rig.effects() == ["warm", "b"]


@pytest.mark.parametrize("room", ROOMS)
@pytest.mark.parametrize(("front", "over"), [("stdio", "stdio"), ("http", "http")])
def test_a_large_request_spoils_no_other_wherever_memory_runs_out(rig, front, over, room):
    rig.configure(over=over)
    client = getattr(rig, front)()
    client.call("pay", {"ref": "warm"})
    leave_room(client, room)
    payment = {"ref": "a", "path": "notes.md", "note": "x" * SIZE * 1_000_000}
    answer = answer_or_exit(rig, client, client.tool_call("pay", payment, key="k"))
    if answer and "error" in answer:
        assert "memory" in answer["error"]["message"]
    elif answer:
        state = operation(answer["result"])["state"]
        assert state == "succeeded" or "memory" in words(answer["result"]).lower()
        assert state == "unknown" or rig.effects("a") == (state == "succeeded")
    write_again(rig, client)
    assert rig.effects("a") <= 1


@pytest.mark.parametrize("room", ROOMS)
@pytest.mark.parametrize(
    ("front", "over", "revision"),
    [("stdio", "stdio", OLD), ("http", "http", NEW), ("stdio", "sse", "2024-11-05")],
)
def test_a_large_answer_is_given_or_honestly_lost(rig, front, over, revision, room):
    rig.configure(over=over, revision=revision)
    client = getattr(rig, front)()
    client.call("pay", {"ref": "warm"})
    leave_room(client, room)
    payment = {"ref": "a", "path": "notes.md", "size": SIZE * 1_000_000}
    answer = answer_or_exit(rig, client, client.tool_call("pay", payment))
    is_given = bool(answer) and "result" in answer and code(answer["result"]) is None
    if is_given:
        assert len(words(answer["result"])) > SIZE * 1_000_000
    elif answer:
        assert "error" in answer or code(answer["result"]) == "OUTCOME_UNKNOWN"
        assert "memory" in json.dumps(answer)
    if not is_given:
        rig.stdio().call("pay", payment)  # A retry without a key, where there is room.
    write_again(rig, client)
    assert rig.effects() == ["warm", "a", "later"]


@pytest.mark.parametrize("room", ROOMS)
def test_writes_that_share_commits_with_a_large_answer_all_succeed(rig, room):
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    leave_room(client, room)
    large = client.start("pay", {"ref": "large", "size": SIZE * 1_000_000})
    refs = []
    while client.box(large).empty():
        fresh = [str(len(refs) + n) for n in range(5)]
        calls = {ref: client.start("pay", {"ref": ref}) for ref in fresh}
        assert all(words(client.finish(call)) == f"paid {ref}" for ref, call in calls.items())
        refs += calls
    assert sorted(rig.effects()) == sorted(["warm", "large", *refs])


@pytest.mark.parametrize("room", ROOMS[:4])
def test_a_large_websocket_message_is_answered_or_ends_its_socket(rig, room):
    rig.configure(top='max_payload = "60MB"')
    client = rig.http()
    client.call("pay", {"ref": "warm"})
    sent = packet({"ref": "a", "path": "notes.md", "note": "x" * SIZE * 1_000_000})
    with connect(f"ws://127.0.0.1:{client.port}/v1/ws", compression=None, proxy=None) as socket:
        leave_room(client, room)
        with contextlib.suppress(ConnectionClosed):
            socket.send(json.dumps({"type": "INIT", "endpoint": "bank/pay", "packet": sent}))
            while json.loads(socket.recv(PATIENCE))["type"] == "INIT_ACK":
                pass
    if answer_or_exit(rig, client, client.tool_call("echo")):
        write_again(rig, client)


def test_the_gateway_exits_and_says_why_when_a_thread_runs_out_of_memory(rig):
    (rig.home / "sitecustomize.py").write_text(
        "import os\n"
        "def read(descriptor, size, read=os.read):\n"
        "    data = read(descriptor, size)\n"
        "    if b'too much' in data: raise MemoryError\n"
        "    return data\n"
        "os.read = read\n"
    )
    rig.env["PYTHONPATH"] = str(rig.home)
    client = rig.stdio()
    client.call("echo")
    assert answer_or_exit(rig, client, client.tool_call("echo", {"text": "too much"})) is None
    until(lambda: not rig.servers_alive())


# Numbers with huge exponents


def pay_raw(client, numbers, key=None, more=""):
    message = client.tool_call("pay", {"ref": "a", "n": "NUMBERS"}, key=key)
    client.write(json.dumps(message).replace('"NUMBERS"', f"[{','.join(numbers)}]{more}").encode())
    return client.finish(message["id"])


@pytest.mark.parametrize(
    ("number", "settings"),
    [
        ("1e4300", ""),
        ("1e4300", 'identity = ["n"]\nvalidate = true\napprove = "size(args.n) == 0"'),
        ("1e308", 'locks = ["{{ [args.n] }}"]'),
    ],
)
def test_numbers_with_huge_exponents_cost_little_more_than_their_text(rig, number, settings):
    rig.configure(f"[servers.bank.tools.pay]\n{settings}")
    client = rig.stdio()
    pay_raw(client, ["1"])
    before = mebibytes(client.process.pid, "VmHWM")
    assert words(pay_raw(client, [number] * 60_000)) == "paid a"
    assert mebibytes(client.process.pid, "VmHWM") - before < 50


def spelt_out(text):
    """A number as every stored digest has it that is not abridged."""
    sign, digits, exponent = Decimal(text).as_tuple()
    whole = "".join(map(str, digits))
    if not (significant := whole.rstrip("0")):
        return "0"
    scale = exponent + len(whole) - len(significant)
    return "-" * sign + significant + ("0" * scale if 0 <= scale <= 4300 else f"e{scale}")


NUMBERS = st.from_regex(
    r"-?(0|[1-9][0-9]{0,5}0{0,30})(\.[0-9]{1,5})?([eE][+-]?[0-9]{1,4})?", fullmatch=True
)


@given(st.lists(NUMBERS, min_size=1, max_size=5), st.sampled_from([1, 40]))
@example(["1e4300", "10e4300", "-0.0", "1e20", "1e21"], 40)
def test_the_canonical_form_can_always_be_had_as_it_was_stored(numbers, times):
    form = canonical(Raw(f"[{','.join(numbers * times)}]"))
    in_full = b"".join(form.in_full()) if type(form) is Abridged else form
    assert in_full.decode() == f"[{','.join(map(spelt_out, numbers * times))}]"


@pytest.mark.parametrize("times", [1, 16, 17, 200])
def test_equal_numbers_stay_equal_however_many_there_are(times):
    def form(number):
        return canonical(Raw(f"[{','.join([number] * times)}]"))

    assert form("1e4000") == form("1" + "0" * 4000) == form("0.10e4001") != form("1e3999")
    assert form("100") == form("100.0") == form("1e2")
    assert len(form("1e4000")) < 70_000


def as_stored_before(rig, numbers, more):
    """Gives the only operation the digests that it would have had with every zero spelt out."""
    ((secret,),) = rig.rows("SELECT value FROM secrets WHERE name = 'digest'")
    (scope,) = rig.rows("SELECT principal, setup, tool FROM operations")
    text = json.dumps(scope, separators=(",", ":"))
    text += f'{{{more}"n":[{",".join(map(spelt_out, numbers))}],"ref":"a"}}'
    digest = hashlib.blake2b(text.encode(), key=bytes.fromhex(secret), digest_size=16).hexdigest()
    rig.rows(f"UPDATE operations SET digest = '{digest}', likeness = '{digest}' RETURNING id")


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("settings", ["", '[servers.bank.tools.pay]\nredact = ["n"]'])
def test_a_key_that_was_stored_with_its_zeros_spelt_out_is_still_recognised(rig, count, settings):
    rig.configure(settings)
    client, numbers = rig.stdio(), ["1e4300"] * count
    pay_raw(client, numbers, "k")
    as_stored_before(rig, numbers, "")
    retry = pay_raw(client, ["10e4299"] * count, "k")
    assert words(retry) == "paid a" and operation(retry)["replayed"]
    assert code(pay_raw(client, ["2e4300"] * count, "k")) == "KEY_REUSED"
    assert rig.effects() == ["a"]


def test_an_unknown_write_that_was_stored_with_its_zeros_spelt_out_is_not_repeated(rig):
    client, numbers, fault = rig.stdio(), ["1e4300"] * 100, '"fault":"die_after"'
    assert code(pay_raw(client, numbers, more=f",{fault}")) == "OUTCOME_UNKNOWN"
    as_stored_before(rig, numbers, f"{fault},")
    assert code(pay_raw(client, numbers, more=f",{fault}")) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a"]


GROWING = """
import os
from machine import cap, mebibytes
from onceward.protocol.framing import Collector

used = mebibytes(os.getpid(), "VmData")
for quarters in range(40, 48):
    cap(os.getpid(), "DATA", (used << 20) + (quarters << 18))
    message = Collector(1 << 30)
    while not message.overflowed:
        bytes(1 << 20)  # The reads of other connections.
        message.add(bytes(1 << 18))
    assert message.take().lacked_memory
"""


def test_a_growing_message_is_given_up_before_anything_else_runs_out_of_memory(rig):
    mebibytes(os.getpid())  # It skips where there is no way to measure.
    rig.env["PYTHONPATH"] = str(Path(machine.__file__).parent)
    grown = rig.run([sys.executable, "-c", GROWING])
    assert grown.returncode == 0, grown.stderr
