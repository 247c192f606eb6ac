"""The same faults against every gateway. No call has a key, as with today's clients."""

import contextlib
import time

from bench.checks import Failed, check, check_done, eventually, text_of
from bench.clients import Http, notification, tool_call
from bench.report import attempt, table
from bench.rig import new_rig

ANSWER_TIMEOUT = 5  # How long the client waits for an answer.
PAUSE = 0.5  # Between the steps of a fault, so that the gateway has seen each.
EDITS = 20


def faults(options):
    """What each gateway lets happen, by the server's own record."""

    def run(fault, name):
        with new_rig() as rig:
            gateway = rig.http(name)
            client = Http(gateway, patience=ANSWER_TIMEOUT)
            client.call("write", 0)
            return fault(rig, name, gateway, client)

    rows = [
        [fault.__doc__, *(attempt(name, run, fault, name) for name in options.gateways)]
        for fault in (timeout, dropped, server_dies, gateway_dies, edits, left_behind)
    ]
    table(["", *options.gateways], rows)


def _in_mid_call(rig, client):
    """The write has happened, and its answer is held back."""
    message = tool_call("hold", 1)
    connection = client.send(message)
    rig.await_effect(1)
    return message["id"], connection


def _retry(rig, gateway, client, tool):
    """Calls again. If that fails outright, it tries once more in a new session, as people do."""
    time.sleep(PAUSE)
    rig.release(1)
    time.sleep(PAUSE)
    told = _outcome(lambda: client.ask(tool_call(tool, 1)))
    if told in ("an error", "no answer"):
        told = _outcome(lambda: Http(gateway, patience=ANSWER_TIMEOUT).ask(tool_call(tool, 1)))
    times = rig.effects().count(1)
    return f"Ran {'once' if times == 1 else f'**{times} times**'}; the retry got {told}"


def _outcome(ask):
    try:
        answer = ask()
    except TimeoutError:
        return "no answer"
    except (Failed, OSError):
        return "an error"
    if text_of(answer) == "done 1":
        return "the result"
    operation = answer.get("result", {}).get("_meta", {}).get("onceward/operation", {})
    return f"`{operation['code']}`" if "code" in operation else "an error"


def timeout(rig, name, gateway, client):
    """A timeout, then a retry"""
    request_id, connection = _in_mid_call(rig, client)
    with contextlib.closing(connection):
        reason = "Request timed out"
        client.tell(notification("notifications/cancelled", requestId=request_id, reason=reason))
        return _retry(rig, gateway, client, "hold")


def dropped(rig, name, gateway, client):
    """A dropped connection, then a retry"""
    _, connection = _in_mid_call(rig, client)
    connection.close()
    return _retry(rig, gateway, client, "hold")


def server_dies(rig, name, gateway, client):
    """The server dies after the effect, then a retry"""
    _outcome(lambda: client.ask(tool_call("die", 1)))
    rig.await_effect(1)
    return _retry(rig, gateway, client, "die")


def gateway_dies(rig, name, gateway, client):
    """The gateway is killed in mid-call, then a retry"""
    _, connection = _in_mid_call(rig, client)
    with contextlib.closing(connection):
        gateway.process.kill()
        gateway.process.wait()
    restarted = rig.http(name)
    return _retry(rig, restarted, Http(restarted, patience=ANSWER_TIMEOUT), "hold")


def edits(rig, name, gateway, client):
    """Parallel edits of one file, all reported as done"""
    file = rig.folder / "file"
    file.touch()
    sent = {ref: client.send(tool_call("edit", ref, path=str(file))) for ref in range(1, EDITS + 1)}
    for ref, connection in sent.items():
        check_done(client.answer(connection), ref)
    lost = set(map(str, sent)) - set(file.read_text().split())
    return f"**{len(lost)} of {EDITS} lost**" if lost else f"All {EDITS} kept"


def left_behind(rig, name, gateway, client):
    """A busy server, 5 s after `kill -9` of the gateway"""
    _, connection = _in_mid_call(rig, client)
    with contextlib.closing(connection):
        check(rig.servers(), "no server was running")
        gateway.process.kill()
        return "Gone" if eventually(lambda: not rig.servers(), 5) else "**Still running**"
