"""npm's reference server answers the same directly and through Onceward (P6)."""

import json
import subprocess

from clients import ASKABLE, Stdio
from installed import node_program
from rig import OLD, ONCEWARD, until

DOCUMENT = "demo://resource/static/document/architecture.md"
CALLS = {
    "echo": {"message": "你好 🙂"},
    "get-sum": {"a": 1.5, "b": 2},
    "get-tiny-image": {},
    "get-annotated-message": {"messageType": "error", "includeImage": True},
    "get-resource-links": {"count": 3},
    "get-structured-content": {"location": "Chicago"},
    "get-roots-list": {},
    "trigger-sampling-request": {"prompt": "Is it on?"},
    "trigger-elicitation-request": {},
    "trigger-long-running-operation": {"duration": 0.2, "steps": 3},
    "no-such-tool": {},
}
COMPLETE = {"type": "ref/prompt", "name": "completable-prompt"}
REQUESTS = [
    ("prompts/list", {}),
    ("prompts/get", {"name": "args-prompt", "arguments": {"city": "Oslo"}}),
    ("prompts/get", {"name": "no-such-prompt"}),
    ("resources/list", {}),
    ("resources/templates/list", {}),
    ("resources/read", {"uri": DOCUMENT}),
    ("completion/complete", {"ref": COMPLETE, "argument": {"name": "department", "value": "S"}}),
    ("logging/setLevel", {"level": "error"}),
    ("resources/subscribe", {"uri": DOCUMENT}),
    ("ping", {}),
    *(
        ("tools/call", {"name": name, "arguments": arguments, "_meta": {"progressToken": name}})
        for name, arguments in CALLS.items()
    ),
]


def without_our_key(answer):
    meta = answer.get("result", {}).get("_meta", {})
    if meta.pop("onceward/operation", None) and not meta:
        del answer["result"]["_meta"]
    return {**answer, "id": None}


def transcript(rig, command):
    process = rig.launch(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    client = Stdio(process, OLD, ASKABLE)
    until(lambda: "get-roots-list" in client.tools())  # It adds tools after the handshake.
    seen = {name: client.greeting[name] for name in ["serverInfo", "instructions"]}
    seen |= client.tools()
    for method, params in REQUESTS:
        answer = client.answer(client.send(client.message(method, params)))
        seen[method, json.dumps(params)] = without_our_key(answer)
    seen["progress"] = client.heard("notifications/progress")
    for method in ["sampling/createMessage", "elicitation/create"]:
        (seen[method],) = client.heard(method)
    return seen


def test_directly_two_runs_agree(rig):
    server = node_program("mcp-server-everything")
    first = transcript(rig, server)
    assert first == transcript(rig, server) and len(first["progress"]) == 3
    errors = [key for key, answer in first.items() if isinstance(key, tuple) and "error" in answer]
    assert [method for method, _ in errors] == ["prompts/get"]


def test_through_onceward_every_answer_is_the_same(rig):
    server = node_program("mcp-server-everything")
    through = transcript(rig, [*ONCEWARD, "wrap", "--", *server])
    assert through.pop("onceward_operation")
    assert through == transcript(rig, server)
