"""A request that is JSON-RPC but odd in any other way gets an answer, and breaks nothing."""

import contextlib
import json
import random
import sys
from pathlib import Path

import pytest
from clients import ASKABLE, NEW, TAKES_TASKS, Http
from fuzzing import SCALE, requests
from rig import operation, until

from onceward.protocol import headers

ROUNDS = 10 * SCALE
AGREEABLE = Path(requests.__file__).with_name("server.py")


def odd_messages(client, chance):
    for number in range(ROUNDS):
        # A task in the old era, and in either an operation that the requests can name.
        params = {"name": "pay", "arguments": {"round": number}, "task": {}}
        result = client.request("tools/call", params)
        known = result["task"]["taskId"] if "task" in result else operation(result)["id"]
        for method, params in requests.valid(known, f"key-{number}"):
            message = client.message(method, params)
            if method.startswith("notifications/"):
                del message["id"]
            elif chance.random() < 0.1:
                message["id"] = chance.choice(requests.odd_ids(message["id"]))
            yield {**message, "params": requests.mutate(message["params"], chance)}


def opens_subscription(message):
    return message.get("method") == "notifications/subscriptions/acknowledged"


def over_stdio(client, message):
    seen = len(client.received)
    client.write(requests.spell(message))
    if "id" not in message:
        return None
    if message["method"] == "subscriptions/listen":
        box = client.box(message["id"])
        until(lambda: not box.empty() or any(map(opens_subscription, client.received[seen:])))
        if box.empty():
            return client.cancel(message["id"])
    return client.answer(message["id"])


def over_http(client, message):
    params = message["params"] if isinstance(message["params"], dict) else {}
    mirrored = headers.build(message["method"], params, {}) if client.era == NEW else {}
    exchange = client.open("POST", client.path, requests.spell(message), mirrored)
    with contextlib.closing(exchange):
        assert exchange.response().status < 500
        for _, answer in client.events(exchange):
            if opens_subscription(answer):
                return None
            if "method" not in answer:
                assert answer["id"] == message.get("id")
                return answer
    assert "id" not in message, "no answer"
    return None


@pytest.mark.parametrize("command", ["serve", "wrap"])
def test_every_odd_request_is_answered(rig, connect, command):
    server = [sys.executable, "-S", str(AGREEABLE)]
    rig.config.write_text(
        f"[servers.bank]\ncommand = {json.dumps(server[0])}\nargs = {json.dumps(server[1:])}\n"
        'prefix = ""\ndeadline = "300ms"\n'
    )
    wrap = ("wrap", "--deadline", "300ms", "--", *server)
    chance = random.Random(f"{connect.args} {command}" if SCALE == 1 else None)
    abilities = {**ASKABLE, **TAKES_TASKS, "tasks": {}}
    client = connect(args=wrap if command == "wrap" else ("serve",), capabilities=abilities)
    exchange = over_http if isinstance(client, Http) else over_stdio
    assert "pay" in client.tools()
    faults = []
    for message in odd_messages(client, chance):
        try:
            assert "Internal error" not in json.dumps(exchange(client, message)), "internal error"
        except (AssertionError, TimeoutError) as fault:
            faults.append(f"{requests.spell(message)[:600]}: {str(fault)[:100]}")
    assert not faults, "\n".join(faults)
    assert operation(client.call("echo"))["state"] == "succeeded"
    assert "Traceback" not in rig.stderr() and "Internal error" not in rig.stderr()
