"""Takes one message from any transport, and answers it in the era that it came in."""

import json
import os
import threading

import catalog
import changes
import jobs
import tasks
import tools
from calls import META, Call, Interim, Refusal, encode
from journal import mark, record
from options import NEW, OLD_REVISIONS, OPTIONS

INFO = {"name": "witness", "version": "1"}
INSTRUCTIONS = f"Ask {OPTIONS.name} before paying."
CACHED = ["server/discover", "resources/read", "resources/templates/list"]
CACHED += ["tools/list", "prompts/list", "resources/list"]


def capabilities(modern):
    offer = {
        "tools": {"listChanged": True},
        "prompts": {"listChanged": True},
        "resources": {"listChanged": True, "subscribe": True},
        "logging": {},
        "completions": {},
        "experimental": {"vendor/abacus": {"beads": 7}},
    }
    if OPTIONS.tasks and modern:
        offer["extensions"] = {tasks.EXTENSION: {}}
    elif OPTIONS.tasks:
        offer["tasks"] = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
    return offer


def initialize(call):
    asked, session = call.params["protocolVersion"], call.session
    if not OLD_REVISIONS:
        raise Refusal(-32022, "Unsupported version", {"supported": [NEW], "requested": asked})
    session.revision = asked if asked in OLD_REVISIONS else OLD_REVISIONS[-1]
    session.capabilities = call.params["capabilities"]
    changes.SESSIONS.append(session)
    hello = {"capabilities": capabilities(False), "instructions": INSTRUCTIONS}
    return {"protocolVersion": session.revision, "serverInfo": INFO, **hello}


def discover(call):
    hello = {"capabilities": capabilities(True), "instructions": INSTRUCTIONS}
    return {"supportedVersions": OPTIONS.revisions, **hello}


def set_level(call):
    call.session.level = call.params["level"]
    return {}


def offered():
    return {**tools.offered(), **(jobs.OFFERED if OPTIONS.tasks else {})}


def list_tools(call):
    if OPTIONS.first_list == "fail":
        raise Refusal(-32603, f"bad token {os.environ['TOKEN']}")
    if OPTIONS.first_list == "hang" and mark("listed"):
        call.cancelled.wait()
    if OPTIONS.first_list == "change" and mark("listed"):
        changes.list_changed("tools")
    definitions = [definition for definition, _ in offered().values()]
    if call.revision == "2024-11-05":
        kept = ["name", "description", "inputSchema"]
        definitions = [{field: tool[field] for field in kept} for tool in definitions]
    return catalog.page(call, "tools", definitions)


def call_tool(call):
    name = call.params["name"]
    functions = {**tools.UNLISTED, **{key: tool for key, (_, tool) in offered().items()}}
    if name not in functions:
        raise Refusal(-32602, f"Unknown tool: {name}")
    return functions[name](call)


SHARED = {
    "tools/list": list_tools,
    "tools/call": call_tool,
    "resources/list": lambda call: catalog.page(call, "resources", catalog.RESOURCES),
    "resources/templates/list": lambda c: catalog.page(c, "resourceTemplates", catalog.TEMPLATES),
    "resources/read": catalog.read_resource,
    "prompts/list": lambda call: catalog.page(call, "prompts", catalog.PROMPTS),
    "prompts/get": catalog.get_prompt,
    "completion/complete": catalog.complete,
    "tasks/get": tasks.get,
    "tasks/cancel": tasks.cancel,
    "vendor/mirror": lambda call: {"mirrored": call.params.get("value")},
}
OLD_METHODS = {
    **SHARED,
    "initialize": initialize,
    "ping": lambda call: {},
    "logging/setLevel": set_level,
    "resources/subscribe": changes.subscribe,
    "resources/unsubscribe": changes.unsubscribe,
    "tasks/result": tasks.result,
    "tasks/list": tasks.listing,
}
NEW_METHODS = {
    **SHARED,
    "server/discover": discover,
    "subscriptions/listen": changes.listen,
    "tasks/update": tasks.update,
}


def handler(call):
    if call.modern and NEW not in OPTIONS.revisions:
        raise Refusal(-32601, "Method not found")
    if call.modern and (asked := call.meta[META + "protocolVersion"]) != NEW:
        raise Refusal(-32022, "Unsupported version", {"supported": [NEW], "requested": asked})
    if call.modern and META + "clientCapabilities" not in call.meta:
        raise Refusal(-32602, "The client's capabilities are missing")
    if not call.revision and call.method not in ["initialize", "ping"]:
        raise Refusal(-32600, "Not initialized")
    if function := (NEW_METHODS if call.modern else OLD_METHODS).get(call.method):
        return function
    raise Refusal(-32601, "Method not found")


def answer(call):
    try:
        result = handler(call)(call)
    except Refusal as refusal:
        return encode(id=call.id, error=refusal.error)
    except Interim as interim:
        return encode(id=call.id, result=interim.result)
    except (KeyError, TypeError) as error:
        return encode(id=call.id, error={"code": -32602, "message": f"Bad params: {error!r}"})
    if call.modern and isinstance(result, dict):
        cache = {"ttlMs": 0, "cacheScope": "private"} if call.method in CACHED else {}
        meta = {META + "serverInfo": INFO, **result.get("_meta", {})}
        result = {"resultType": "complete", **cache, **result, "_meta": meta}
    body = result if isinstance(result, bytes) else json.dumps(result).encode()
    # The id goes last, where a relay that stops reading a long answer cannot find it.
    return b'{"jsonrpc":"2.0","result":%b,"id":%b}' % (body, json.dumps(call.id).encode())


def run(call):
    data = answer(call)
    call.session.calls.pop(call.id, None)
    if not call.cancelled.is_set() or OPTIONS.on_cancel == "answer":
        call.end(data)


def cancel(call, reason=None):
    if call.method == "tools/call":
        record("cancel", reason=reason)
        if OPTIONS.on_cancel == "exit":
            os._exit(1)
        if OPTIONS.on_cancel == "error":
            call.end(encode(id=call.id, error={"code": 0, "message": "Request cancelled"}))
    call.cancelled.set()


def receive(session, message, send=None, end=None, headers=None):
    """Returns the call that the message starts, if it is a request."""
    method, params = message.get("method"), message.get("params") or {}
    if method is None:
        session.replies.pop(message["id"]).put(message)
    elif "id" in message:
        call = Call(session, message, send or session.send, end or session.send)
        start(call, headers)
        return call
    elif method != "notifications/cancelled":
        record("notification", method=method, params=params)
    elif call := session.calls.get(params["requestId"]):
        cancel(call, params.get("reason"))
    return None


def start(call, headers):
    seen = {"revision": call.revision, "capabilities": call.capabilities, "headers": headers}
    if call.method == "tools/call":
        params = call.params
        sent = {"args": params.get("arguments"), "meta": params.get("_meta")}
        record("call", tool=params["name"], **sent, **seen)
    else:
        record(call.method, params=call.params, **seen)
    call.session.calls[call.id] = call
    may_block = call.method in ["tools/call", "prompts/get", "subscriptions/listen", "tasks/result"]
    may_block |= call.method == "tools/list" and OPTIONS.first_list == "hang"
    if may_block and not OPTIONS.serial:
        threading.Thread(target=run, args=(call,), daemon=True).start()
    else:
        run(call)
