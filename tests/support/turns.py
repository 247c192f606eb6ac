"""For tests of calls that wait. A call shows that it waits by saying why, as progress."""

from waiting import until


def timeline(rig):
    """When each payment or peek took effect, and when it ended."""
    names = {"effect": "start", "done": "end"}
    return [f"{names[event['kind']]} {event['ref']}" for event in rig.events(*names)]


def one_by_one(*refs):
    return [f"{edge} {ref}" for ref in refs for edge in ["start", "end"]]


def reasons(client, ref):
    """What Onceward has said about the call with this ref. The witness's progress has no words."""
    heard = client.heard("notifications/progress")
    return [step["message"] for step in heard if step["progressToken"] == ref and "message" in step]


def start_running(rig, client, tool, arguments, key=None, meta=None):
    """Starts a call, and returns once it has taken effect."""
    pending = client.watch(client.start(tool, arguments, key, meta))
    until(lambda: rig.effects(arguments["ref"]))
    return pending


def start_waiting(client, tool, arguments, key=None, meta=None):
    """Starts a call, and returns once it says that it waits."""
    meta = {**(meta or {}), "progressToken": arguments["ref"]}
    pending = client.watch(client.start(tool, arguments, key, meta))
    until(lambda: reasons(client, arguments["ref"]))
    return pending


def id_of(rig, ref):
    """The operation of a call that has reached the server."""
    calls = (call for call in rig.events("call") if call["args"].get("ref") == ref)
    return next(calls)["meta"]["onceward/operationId"]
