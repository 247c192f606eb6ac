"""A valid request of every method, and ways to make it odd while it stays JSON-RPC."""

import copy
import json

from clients import HELLO, META

ID, KEY = "<operation>", "<key>"
PAY = {"name": "pay", "arguments": {"ref": "a", "path": "notes/a.txt"}}
OURS = {"onceward/key": KEY, "onceward/locks": ["l"], "onceward/deadlineMs": 2000}
MANAGE = {"operation": ID, "outcome": "done", "note": "seen"}
ROUND = {"requestState": "{}", "inputResponses": {"q0": {"action": "accept", "content": {}}}}
LISTS = ["tools", "prompts", "resources", "resources/templates", "tasks"]
WANTED = {"toolsListChanged": True, "resourceSubscriptions": ["bank://rates"], "taskIds": [ID]}
VALID = [
    ("initialize", HELLO),
    ("server/discover", {}),
    ("ping", {}),
    ("logging/setLevel", {"level": "info"}),
    *((f"{kind}/list", {"cursor": "1"}) for kind in LISTS),
    ("tools/call", {"name": "echo", "arguments": {"text": "a"}}),
    ("tools/call", {"name": "route", "arguments": {"region": None}}),
    ("tools/call", {**PAY, "_meta": {"progressToken": 1, META + "logLevel": "info"}}),
    ("tools/call", {**PAY, "_meta": OURS}),
    ("tools/call", {**PAY, "_meta": {"onceward/after": [KEY]}}),
    ("tools/call", {**PAY, "task": {"ttl": 1000}}),
    ("tools/call", {**PAY, **ROUND}),
    *(
        ("tools/call", {"name": "onceward_operation", "arguments": {"action": action, **MANAGE}})
        for action in ["list", "wait", "cancel", "resolve"]
    ),
    ("prompts/get", {"name": "greet", "arguments": {"who": "Ada"}}),
    ("prompts/get", {"name": "greet", **ROUND}),
    *(
        (f"resources/{verb}", {"uri": "bank://rates"})
        for verb in ["read", "subscribe", "unsubscribe"]
    ),
    *(
        ("completion/complete", {"ref": ref, "argument": {"name": "who", "value": "A"}})
        for ref in [
            {"type": "ref/prompt", "name": "greet"},
            {"type": "ref/resource", "uri": "bank://account/{id}"},
        ]
    ),
    *((f"tasks/{verb}", {"taskId": ID}) for verb in ["get", "result", "cancel"]),
    ("tasks/update", {"taskId": ID, **ROUND}),
    ("subscriptions/listen", {"notifications": WANTED}),
    ("vendor/mirror", {"value": 1}),
    ("notifications/cancelled", {"requestId": "nobody's", "reason": "timed out"}),
    ("notifications/progress", {"progressToken": 1, "progress": 1}),
    ("notifications/initialized", {}),
    ("notifications/roots/list_changed", {}),
]

# Numbers that Python's encoder cannot write, and what stands in for each until it has run.
LITERALS = {"<huge>": "1e999", "<tiny>": "1e-999", "<long>": "9" * 5000}
ODD = [None, True, False, 0, -1, 1.5, 2**64, 10**400, *LITERALS]
ODD += ["", " ", "\0", "\ud800", "é😀", "a\r\nb", "%", "../..", "~x", "{{ 1 }}", "x" * 5000]
ODD += [[], [None], [[]], [{}], ["\ud800"], {}, {"": None}, {"\ud800": 1}, {"a": {"b": []}}]
ODD += [json.loads("[" * 190 + "]" * 190)]


def valid(operation, key):
    return json.loads(json.dumps(VALID).replace(ID, operation).replace(KEY, key))


def odd_ids(number):
    return [-number, number * 10**30, f"\ud800{number}", f"\0\r\n{number}", f"{number:5000}"]


def places(value):
    """Each member and item within a value, as its container and its key."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(params, chance):
    """A copy in which one or two places are dropped, made odd, or given an odd neighbour."""
    holder = {"params": copy.deepcopy(params)}
    everywhere = list(places(holder))
    for container, key in chance.sample(everywhere, min(len(everywhere), chance.choice([1, 1, 2]))):
        odd, roll = copy.deepcopy(chance.choice(ODD)), chance.random()
        if roll < 0.1 and isinstance(container, dict):
            del container[key]
        elif roll < 0.2 and isinstance(container, dict):
            container[chance.choice(["_meta", "task", "cursor", "requestState", "\ud800"])] = odd
        else:
            container[key] = odd
    return holder.get("params", {})


def spell(message):
    text = json.dumps(message)
    for stand_in, literal in LITERALS.items():
        text = text.replace(f'"{stand_in}"', literal)
    return text.encode()
