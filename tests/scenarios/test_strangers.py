"""Every route and method, as nobody and as the wrong principal.

The routes are read from the running gateway's own table, so a new one is tried without being named
here. One that is public must be added to PUBLIC.
"""

import contextlib
import itertools
import json
import re
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from callers import STATIC, Bearer, grant
from clients import ASKABLE, TAKES_TASKS, Exchange
from packeting import packet, post
from planning import step
from rig import NEW, OLD, free_port, operation, until, words

PUBLIC = {"/healthz", "/readyz", "/.well-known/", "/console/", "/api/v1/"}
# What follows each prefix, with the names of ann's things in braces. A new prefix must be added.
TAILS = {
    "/": ["{done}"],
    "/.well-known/": ["{done}"],
    "/schemas/": ["bank_pay_input.json"],
    "/v1/": ["bank/pay", "bank/pay/bulk", "bank/pay/{packet}"],
    "/api/v1/": ["operations", "operations/{done}", "operations/{lost}/resolve"],
    "/console/": [
        *(f"api/calls/{{{name}}}" for name in ("done", "lost", "task", "asking")),
        *("api/plans/{run}", "api/calls?q={lost}", "api/calls?q=own-words"),
        *("api/plans/{run}/resume", "api/plans/{run}/cancel", "api/undo?id={done}"),
        *("api/undo?id={run}", "api/approvals", "api/budgets", "api/conversations"),
        *(f"api/{name}" for name in ("attention", "calls", "plans", "agents", "servers")),
    ],
}
VERBS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "SOCKET"]
HANDSHAKE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
SECRET = "anns-own-words"
CAPABILITIES = ASKABLE | TAKES_TASKS


@pytest.fixture(scope="module")
def scene(shared_rig):
    """A gateway at which ann has one of everything."""
    rig = shared_rig
    rig.configure("[servers.bank.tools.put]\napprove = true", top=f"plan_tool = true\n{STATIC}")
    tokens, port = {name: grant(rig, name) for name in ("ann", "bob")}, free_port()
    script = Path(__file__).parents[1] / "support" / "telling_routes.py"
    process = rig.launch([sys.executable, str(script), "serve", "--http", str(port)])
    rig.await_port(process, port)
    gateway = process, port
    ann = Bearer(gateway, tokens["ann"], OLD)
    stream = ann.open("GET", "/sse")
    anns = anns_things(rig, ann, Bearer(gateway, tokens["ann"], capabilities=ASKABLE), stream)
    routes = json.loads((rig.home / "routes.json").read_text())
    yield SimpleNamespace(
        rig=rig, gateway=gateway, ann=ann, bob=tokens["bob"], anns=anns, routes=routes
    )
    stream.close()


def anns_things(rig, ann, modern_ann, stream):
    lost = ann.call("pay", {"ref": f"{SECRET}-lost", "fault": "die_after"})
    events = list(ann.events(ann.start("pay", {"ref": SECRET}, "key", {"progressToken": "p"})))
    held = {"name": "pay", "arguments": {"ref": f"{SECRET}-task", "gate": "go"}, "task": {}}
    task = ann.request("tools/call", held)["task"]["taskId"]
    until(lambda: len(rig.effects()) == 3)
    stored = ann.call("onceward_plan", {"action": "store", "name": SECRET, "steps": [step("s")]})
    address = next(frame["data"] for frame in stream.frames() if "data" in frame)
    sent = packet({"ref": f"{SECRET}-packet"})
    post(ann.port, sent, headers={"Authorization": f"Bearer {ann.token}"})
    asking = modern_ann.call("put", {"ref": "asked"})
    return {
        "packet": sent["context_id"],
        "asking": operation(asking)["id"],
        "session": ann.session,
        "duplex": address.partition("=")[2],
        "cursor": events[0][0],
        "done": operation(events[-1][1]["result"])["id"],
        "lost": operation(lost)["id"],
        "task": task,
        "run": stored["structuredContent"]["run"],
        "question": asking["requestState"],
    }


def made_up(ids):
    """Ids of the same forms, which nobody has."""
    fresh = {name: str(uuid.uuid4()) for name in ids}
    return fresh | {"cursor": f"{uuid.uuid4().hex}-0", "question": f"onceward:{uuid.uuid4().hex}"}


def masked(text, ids):
    """Without what differs between any two answers: the ids that were asked for, and new ones."""
    for name, value in ids.items():
        text = text.replace(value, name)
    return re.sub(r'"(timestamp|context_id|now)":[^,}]*', "", text)


def places(scene):
    for route in scene.routes:
        yield from (route + tail for tail in (TAILS[route] if route.endswith("/") else [""]))


def visit(scene, token, verb, place, ids, message=PING):
    headers = {
        "Authorization": token and f"Bearer {token}",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "Mcp-Session-Id": ids["session"],
        "Last-Event-ID": ids["cursor"],
    }
    if verb == "SOCKET":
        verb, headers = "GET", headers | HANDSHAKE
    sent = json.dumps(message) if verb[0] == "P" else None
    address = (f"{place}?session={{duplex}}" if "messages" in place else place).format_map(ids)
    with contextlib.closing(Exchange(scene.gateway[1], verb, address, sent, headers)) as exchange:
        response = exchange.response()
        is_stream = "event-stream" in response.getheader("Content-Type", "")
        body = "a stream" if is_stream else masked(response.read().decode(), ids)
        return response.status, body, response.getheader("WWW-Authenticate", "")


def assert_untouched(scene):
    ann, anns = scene.ann, scene.anns
    listed = {e["id"]: e["state"] for e in map(json.loads, words(ann.manage("list")).splitlines())}
    states = [listed[anns[name]] for name in ("done", "lost", "task", "asking")]
    assert states == ["succeeded", "unknown", "running", "waiting"]
    run = ann.call("onceward_plan", {"action": "show", "run": anns["run"]})["structuredContent"]
    assert run["state"] == "stored" and not {"s", "asked"} & set(scene.rig.effects())


def test_only_the_listed_routes_are_public(scene):
    assert {route for route, is_public in scene.routes.items() if is_public} == PUBLIC
    assert {"/mcp", "/sse", "/messages", "/servers/bank/mcp", "/"} <= scene.routes.keys()


@pytest.mark.parametrize("token", [None, "onceward_made-up"])
def test_every_route_with_data_refuses_nobody(scene, token):
    for place, verb in itertools.product(places(scene), VERBS):
        if place.startswith(("/console/api/", "/api/v1/")):  # These check the token themselves.
            status = visit(scene, token, verb, place, scene.anns)[0]
            its_verb = "POST" if place.endswith(("resolve", "resume", "cancel")) else "GET"
            assert status == 401 or (status == 404 and verb != its_verb), (verb, place)
        elif not place.startswith(tuple(PUBLIC)):
            status, _, challenge = visit(scene, token, verb, place, scene.anns)
            assert (status, challenge[:7]) == (401, "Bearer "), (verb, place)
    assert_untouched(scene)


def test_on_every_route_anothers_ids_look_like_none(scene):
    ghosts = made_up(scene.anns)
    for place, verb in itertools.product(places(scene), VERBS):
        seen = visit(scene, scene.bob, verb, place, scene.anns)
        assert seen == visit(scene, scene.bob, verb, place, ghosts), (verb, place)
        assert SECRET not in seen[1], (verb, place)
    for name, action in [("lost", "resolve"), ("asking", "approve"), ("task", "cancel")]:
        place, decision = f"/api/v1/operations/{{{name}}}/{action}", {"outcome": "done"}
        assert visit(scene, scene.bob, "POST", place, scene.anns, decision)[0] == 404
    assert_untouched(scene)


def test_those_ids_are_good_in_their_owners_hands(scene):
    named = [place for place in places(scene) if "{" in place and place.startswith(("/v1", "/con"))]
    named = [place for place in named if not place.endswith(("resume", "cancel"))]
    for verb, place in [("POST", "/mcp"), ("POST", "/messages"), *(("GET", p) for p in named)]:
        assert visit(scene, scene.ann.token, verb, place, scene.anns)[0] in (200, 202), place


def test_anothers_cursor_is_no_good_in_ones_own_session(scene):
    bob = Bearer(scene.gateway, scene.bob, OLD)
    hers, nobodys = (bob.resume(ids["cursor"]).response() for ids in (scene.anns, made_up({})))
    assert (hers.status, hers.read()) == (400, nobodys.read())
    assert SECRET in scene.ann.resume(scene.anns["cursor"]).response().read().decode()


def requests_naming(ids):
    def tool(name, **arguments):
        return "tools/call", {"name": name, "arguments": arguments}

    for verb in ("get", "result", "cancel", "update"):
        yield f"tasks/{verb}", {"taskId": ids["task"], "inputResponses": {}}
    yield "tasks/list", {"cursor": ids["task"]}
    yield "tasks/list", {}
    for name in ("done", "lost", "task", "asking"):
        for action in ("wait", "cancel", "resolve"):
            verdict = {"outcome": "done", "note": "seen"}
            yield tool("onceward_operation", action=action, operation=ids[name], **verdict)
    for action in ("show", "run", "amend", "cancel", "list"):
        yield tool("onceward_plan", action=action, run=ids["run"], revision=1, steps=[])
    approval = {"inputResponses": {"approval": {"action": "accept"}}}
    yield "tools/call", tool("put", ref="asked")[1] | approval | {"requestState": ids["question"]}


@pytest.mark.parametrize("era", [OLD, NEW])
def test_in_every_method_anothers_ids_look_like_none(scene, era):
    bob = Bearer(scene.gateway, scene.bob, era, capabilities=CAPABILITIES)

    def answers(ids):
        for method, params in requests_naming(ids):
            answer = bob.answer(bob.send(bob.message(method, params)))
            answer.get("result", {}).pop("_meta", None)  # The id of his own call.
            yield method, masked(json.dumps(answer.get("result") or answer["error"]), ids)

    seen = list(answers(scene.anns))
    assert seen == list(answers(made_up(scene.anns))) and SECRET not in str(seen)
    assert not any(each in words(bob.manage("list")) for each in scene.anns.values())
    assert_untouched(scene)


def test_anothers_task_cannot_be_listened_to(scene):
    for token, granted in [(scene.bob, None), (scene.ann.token, [scene.anns["task"]])]:
        client = Bearer(scene.gateway, token, capabilities=CAPABILITIES)
        wanted = {"notifications": {"taskIds": [scene.anns["task"]]}}
        stream = client.events(client.send(client.message("subscriptions/listen", wanted)))
        assert next(stream)[1]["params"]["notifications"].get("taskIds") == granted


@pytest.mark.parametrize("era", [OLD, NEW])
def test_what_a_server_says_unprompted_reaches_only_its_principal(scene, era):
    ann, bob = (Bearer(scene.gateway, token, era) for token in (scene.ann.token, scene.bob))
    for client in (ann, bob):
        client.listen("notes://ann", "notes://bob")
    for client, uri in [(ann, "notes://ann"), (bob, "notes://bob")]:  # His would come after hers.
        client.call("announce", {"uris": [uri]})
        heard = until(lambda client=client: client.heard("notifications/resources/updated"))
        assert [update["uri"] for update in heard] == [uri]


def test_anothers_key_and_anothers_doubt_mean_nothing(scene):
    bob, before = Bearer(scene.gateway, scene.bob), scene.rig.effects(f"{SECRET}-lost")
    assert words(bob.call("pay", {"ref": "bobs"}, "key")) == "paid bobs"
    assert not bob.call("pay", {"ref": f"{SECRET}-lost", "fault": "die_after"})["isError"]
    assert scene.rig.effects(f"{SECRET}-lost") == before + 1
