"""A reload, a stop or a cancel that comes between two steps of a call changes no rule."""

import asyncio
import contextlib
import gc
import os
import signal

import apsw
import pytest
from msgspec import Raw
from rig import OLD, code, operation
from turns import start_running, start_waiting
from waiting import PATIENCE, until

from onceward.config import load
from onceward.core.callers import LOCAL_USER
from onceward.core.operation import Code, State
from onceward.engine import describe
from onceward.engine.call import Call
from onceward.engine.execution import Execution
from onceward.engine.waiter import Waiter
from onceward.ledger import nodes
from onceward.ledger.operations import transitions
from onceward.node import open_node
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import encode
from onceward.upstream.exchange import Origin

pytestmark = pytest.mark.sqlite

PAY = "[servers.bank.tools.pay]\n"
DENY = f"{PAY}deny = \"args.ref == 'bad'\"\n"
RESTART = 'env = { WITNESS = "2" }\n'


@contextlib.contextmanager
def busy_ledger(rig):
    with contextlib.closing(apsw.Connection(rig.ledger)) as database:
        database.set_busy_timeout(10_000)
        database.execute("BEGIN IMMEDIATE")
        yield


def start_and_sync(client, arguments, meta=None):
    """Starts a payment, and returns once the gateway has taken it as far as it can."""
    pending = client.start("pay", arguments, meta=meta)
    client.request("ping")
    client.request("ping")
    return pending


def reload(rig, client, server):
    rig.configure(server)
    client.process.send_signal(signal.SIGHUP)
    until(lambda: "Reloaded" in rig.stderr())


def test_a_new_rule_denies_a_call_that_is_being_recorded(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    with busy_ledger(rig):
        call = start_and_sync(client, {"ref": "bad"})
        reload(rig, client, DENY)
    assert code(client.finish(call)) == "DENIED"
    assert rig.effects() == ["warm"]


def test_a_new_rule_denies_a_call_that_waits_for_room_in_a_pipe(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    os.kill(server := rig.events("boot")[0]["pid"], signal.SIGSTOP)
    client.start("echo", {"text": "x" * 2_000_000})
    call = client.start("pay", {"ref": "bad"})
    rig.reaches("running")
    reload(rig, client, DENY)
    os.kill(server, signal.SIGCONT)
    assert code(client.finish(call)) == "DENIED"
    client.call("pay", {"ref": "last"})
    assert rig.effects() == ["warm", "last"]


def test_a_call_that_is_being_recorded_moves_to_its_servers_new_process(rig):
    client, lock = rig.stdio(), {"onceward/locks": ["books"]}
    start_running(rig, client, "pay", {"ref": "a", "gate": "go"}, meta=lock)
    with busy_ledger(rig):
        call = start_and_sync(client, {"ref": "b"}, lock)
        reload(rig, client, RESTART)
    rig.reaches("queued")
    rig.mark("go")
    assert code(client.finish(call)) is None
    old, new = (event["pid"] for event in rig.events("effect"))
    assert old != new


def test_a_call_that_is_being_recorded_counts_against_a_new_bound(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    with busy_ledger(rig):
        start_and_sync(client, {"ref": "a", "gate": "never"})
        reload(rig, client, f"{PAY}max_running = 1")
    until(lambda: rig.effects("a"))
    second = client.call("pay", {"ref": "b"}, meta={"onceward/deadlineMs": 300})
    assert code(second) in ("DEADLINE_EXCEEDED", "LEDGER_UNAVAILABLE")
    assert rig.effects() == ["warm", "a"]


def test_a_new_rule_holds_back_a_key_whose_earlier_attempt_had_no_effect(rig):
    client, lock = rig.stdio(), {"onceward/locks": ["books"]}
    payment = {"ref": "b", "fault": "die_before"}
    lost = operation(client.call("pay", payment, key="b"))
    assert rig.cli("resolve", lost["id"], "--not-done").returncode == 0
    start_running(rig, client, "pay", {"ref": "a", "gate": "go"}, meta=lock)
    start_waiting(client, "pay", payment, "b", lock)
    reload(rig, client, f"{PAY}approve = true")
    rig.mark("go")
    assert rig.reaches("waiting")["id"] == lost["id"]
    assert len(rig.calls()) == 2


def test_a_stop_answers_a_call_that_a_busy_ledger_has_not_recorded(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    with busy_ledger(rig):
        call = start_and_sync(client, {"ref": "a"})
        client.process.terminate()
        assert code(client.finish(call)) == "LEDGER_UNAVAILABLE"
    client.process.wait(PATIENCE)
    assert not rig.operations("unknown") and rig.effects() == ["warm"]


# These moments are too short to hit from outside, so the node runs in this process.


class Caller:
    origin = Origin(LOCAL_USER, Client(OLD, {}, None))

    def notify(self, method, params):
        pass


def pay(node, arguments, **options):
    params = {"name": "pay", "arguments": Raw(encode(arguments))}
    call = Call(node.engine.backends["bank"], "pay", params, Caller.origin, **options)
    return asyncio.create_task(node.engine.call(call, Waiter(node.ledger, Caller())))


async def eventually(condition):
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


def on_node(rig, scenario):
    async def run():
        async with open_node(load(rig.config), rig.ledger, "test") as node:
            return await scenario(node)

    return asyncio.run(run())


def test_a_call_is_denied_although_the_tool_list_expires_as_it_arrives(rig, monkeypatch):
    rig.configure(DENY)
    real = describe.describe

    def slowly(call, route):
        call.connection.forget_tools()
        return real(call, route)

    async def scenario(node):
        await pay(node, {"ref": "warm"})
        monkeypatch.setattr(describe, "describe", slowly)
        return await pay(node, {"ref": "bad"})

    assert on_node(rig, scenario).code is Code.DENIED
    assert rig.effects() == ["warm"]


def test_a_stop_tells_a_call_that_is_being_recorded_that_it_had_no_effect(rig):
    async def scenario(node):
        await pay(node, {"ref": "warm"})
        paying = pay(node, {"ref": "a"})
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        await node.engine.drain()
        return await paying

    outcome = on_node(rig, scenario)
    assert (outcome.code, outcome.operation.state) == (Code.SERVER_UNAVAILABLE, State.ABORTED)
    assert rig.effects() == ["warm"]


def test_a_caller_whose_task_was_cancelled_no_longer_counts_as_waiting(rig):
    async def scenario(node):
        paying = pay(node, {"ref": "a", "gate": "go"})
        await eventually(rig.effects)
        paying.cancel()
        await eventually(lambda: not node.engine.waiters)
        rig.mark("go")
        await eventually(lambda: not node.engine.executions)

    on_node(rig, scenario)
    assert rig.operations("succeeded", "pay")


def test_a_reload_leaves_no_process_behind_for_an_operation_that_changed_hands(rig):
    rig.configure(f"{PAY}approve = true")

    async def scenario(node):
        engine, ledger = node.engine, node.ledger
        paying = pay(node, {"ref": "a"})
        (first,) = await eventually(lambda: [e for e in engine.executions if e.question])
        await ledger.commit(nodes.take_over, ledger.node, "Its lease lapsed")
        await eventually(lambda: any(e.question for e in engine.executions if e is not first))
        rig.configure(f"{RESTART}{PAY}approve = true")
        node.reload(lambda: load(rig.config))
        await ledger.commit(transitions.decide_approval, first.operation.id, True, "ann", "")
        assert (await paying).code is None
        rig.configure(f"{PAY}approve = true")
        node.reload(lambda: load(rig.config))
        await eventually(lambda: not rig.servers_alive())

    on_node(rig, scenario)


@pytest.mark.parametrize("cause", ["no server", "a lock without a name", "a stop"])
def test_a_refused_call_is_freed_without_the_garbage_collector(rig, cause):
    if cause == "no server":
        rig.config.write_text('[servers.bank]\ncommand = "no-such-server"\n')
    elif cause == "a lock without a name":
        rig.configure('locks = ["{{ args.missing }}"]')

    async def scenario(node):
        await pay(node, {"ref": "warm"})
        paying = pay(node, {"ref": "a"}, key="freed")
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        if cause == "a stop":
            await node.engine.drain()
        assert (await paying).operation.state is State.ABORTED
        await eventually(lambda: not node.engine.executions)
        await asyncio.sleep(0)
        return [each for each in gc.get_objects() if type(each) is Call and each.key == "freed"]

    gc.collect()
    gc.disable()
    try:
        assert on_node(rig, scenario) == []
    finally:
        gc.enable()


def test_a_deadline_ends_the_wait_for_a_delivery_from_before_a_reload(rig, monkeypatch):
    monkeypatch.setattr(Waiter, "patience", lambda _: PATIENCE)  # That limit is for a slow ledger.

    async def scenario(node):
        await pay(node, {"ref": "a"})  # Nobody says whether this answer arrived.
        rig.configure(flags=["--page", "5"])
        node.reload(lambda: load(rig.config))
        await pay(node, {"ref": "warm"})
        return await pay(node, {"ref": "a"}, deadline=0.2)

    assert on_node(rig, scenario).code is Code.DEADLINE_EXCEEDED
    assert rig.effects() == ["a", "warm"]


def test_a_write_is_not_resent_if_its_server_goes_as_the_attempt_is_recorded(rig, monkeypatch):
    other, advance = rig.table("other"), Execution.advance
    rig.configure(f'{PAY}effect = "idempotent"')

    async def scenario(node):
        async def advance_and_reload(execution, transition):
            await advance(execution, transition)
            if transition.state is State.RUNNING:
                rig.config.write_text(other)
                node.reload(lambda: load(rig.config))

        monkeypatch.setattr(Execution, "advance", advance_and_reload)
        return await pay(node, {"ref": "a", "fault": "die_before"})

    outcome = on_node(rig, scenario)
    assert outcome.code is Code.OUTCOME_UNKNOWN and "was removed" in outcome.detail
    assert len(rig.calls()) == 1
