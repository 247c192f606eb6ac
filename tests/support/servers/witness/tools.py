"""The tools. Their arguments script how each call behaves."""

import itertools
import json
import os
import threading
import time

import changes
from calls import LEVELS, Refusal, question, text
from journal import happened, mark, marked, record, wait_for
from options import OPTIONS

READ, IDEMPOTENT, WRITE = {"readOnlyHint": True}, {"idempotentHint": True}, {}


def strikes(args, fault):
    """A fault strikes once for each ref, so that a second attempt would succeed."""
    return args.get("fault") == fault and mark(f"struck-{args['ref']}")


def trouble(args):
    """An error that `says` what the test wants. With a `code` it is one of JSON-RPC."""
    says = args.get("says", "HTTPSConnectionPool(host='bank', port=443): Read timed out.")
    if "code" in args:
        raise Refusal(args["code"], says)
    return text(says, isError=True)


def pay(call):
    """Waits for `before` and `before_gate`, takes effect, waits for `hold` and `gate`, answers."""
    args = call.args
    ref, fault = args["ref"], args.get("fault")
    if fault == "die_always" or strikes(args, "die_before"):
        os._exit(9)
    if fault == "refuse_always" or strikes(args, "refuse"):
        return trouble(args)
    if strikes(args, "err_early"):
        threading.Timer(args["lands_in"], record, ["effect"], {"ref": ref}).start()
        return trouble(args)
    time.sleep(args.get("before", 0))
    wait_for(args.get("before_gate"))
    if "token" not in args or not args.get("deduplicates") or mark(f"seen-{args['token']}"):
        record("effect", ref=ref, **({"token": args["token"]} if "token" in args else {}))
    if strikes(args, "die_after") or strikes(args, "die_then_err"):
        os._exit(9)
    if fault in ("err_always", "die_then_err") or strikes(args, "err_after"):
        return trouble(args)
    for step in range(1, args.get("steps", 4) + 1):
        call.progress(step, **({"message": "." * args["pad"]} if "pad" in args else {}))
        time.sleep(args.get("hold", 0) / 4)
        wait_for(args.get("gate"))
    record("done", ref=ref)
    if fault == "err_late":
        return trouble(args)
    if fault == "rpc_error":
        raise Refusal(-32050, f"no funds for {ref}", {"short": 5})
    if strikes(args, "wrong_id"):
        call.id = "not-the-id-you-sent"
    if "result" in args:
        return literal(call)
    verb = "declined" if fault == "error" else "paid"
    return text(f"{verb} {ref}" + "x" * args.get("size", 0), isError=fault == "error")


def edit(call):
    record("start", ref=call.args["ref"])
    time.sleep(call.args.get("hold", 0))
    wait_for(call.args.get("gate"))
    record("end", ref=call.args["ref"])
    return text(f"edited {call.args['ref']}")


def stuck(call):
    for step in itertools.count(1):
        call.progress(step)
        time.sleep(0.1)


def echo(call):
    return text(call.args.get("text", ""))


def receipt(call):
    if marked("receipts-down"):
        return text("receipts are down", isError=True)
    if "token" in call.args:
        found = marked(f"seen-{call.args['token']}")
        return text(str(found), structuredContent={"found": found, "total": 7})
    found = happened(call.args["ref"])
    record("receipt", found=found)
    return text(str(found), structuredContent={"found": found})


def flaky_read(call):
    if mark("flaky_read"):
        os._exit(9)
    return text("read")


def blob(call):
    return text("x" * call.args["size"])


def literal(call):
    """Answers with these very bytes. Latin-1 lets a test ask for bytes that are not UTF-8."""
    return call.args["result"].encode("latin-1")


def ask(call):
    """Asks one question of each of `kinds` in turn, then takes effect."""
    ref, answers = call.args["ref"], []
    wait_for(call.args.get("before_gate"))
    for number, kind in enumerate(call.args.get("kinds", ["elicitation"])):
        answers += call.ask(**{f"q{number}": question(kind, ref)}).values()
    record("effect", ref=ref)
    return text(json.dumps(answers))


def sign_in(call):
    """Wants the user to visit a page first, and says so in its era's way."""
    visit = {"mode": "url", "message": "Sign in", "url": "https://bank.example/sign-in"}
    if call.modern:
        call.ask(visit={"method": "elicitation/create", "params": visit})
    elif mark("signed-in"):
        raise Refusal(-32042, "Sign in first", {"elicitations": [{**visit, "elicitationId": "e"}]})
    return pay(call)


def chatter(call):
    for level in LEVELS:
        call.log(level, level)
    return text("logged")


def announce(call):
    """Revises the tool list, and reports every kind of change."""
    mark("revised")
    for kind in ["tools", "prompts", "resources"]:
        changes.list_changed(kind)
    for uri in call.args.get("uris", []):
        changes.updated(uri)
    return text("announced")


def ping_back(call):
    return text(json.dumps(call.request("ping", {})))


def describe(name, hints, **more):
    schema = {"type": "object", "properties": {"ref": {"type": "string"}}}
    if name == "pay":
        schema["required"] = ["ref"]
    annotations = {"annotations": hints} if hints else {}
    return {"name": name, "description": name, "inputSchema": schema, **annotations, **more}


def offered():
    """Each tool's definition and function, by name."""
    region = {"region": {"type": "string", "x-mcp-header": "Region"}}
    total = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}
    with_id = {"properties": {"ref": {}, "request_id": {}}, "required": ["ref", "request_id"]}
    revised = marked("revised")
    tools = [
        *((describe(f.__name__, READ), f) for f in [echo, receipt, flaky_read, blob, literal]),
        *((describe(f.__name__, READ), f) for f in [chatter, announce, ping_back]),
        *((describe(f.__name__, WRITE), f) for f in [edit, stuck, ask, sign_in]),
        (describe("pay", WRITE, **({"description": "pays double"} if revised else {})), pay),
        (describe("put", IDEMPOTENT), pay),
        (describe("peek", WRITE if revised else READ), pay),
        (describe("bill", WRITE, outputSchema=total), pay),
        (
            describe("strict_bill", WRITE, outputSchema={**total, "additionalProperties": False}),
            pay,
        ),
        (describe("route", WRITE, inputSchema={"type": "object", "properties": region}), pay),
        *[(describe("order", WRITE, inputSchema=with_id), pay)] * marked("takes-orders"),
        *((describe(name, READ), echo) for name in OPTIONS.extra_tool + ["added"] * revised),
    ]
    return {definition["name"]: (definition, function) for definition, function in tools}


UNLISTED = {"hidden": pay}
