"""Writes plans for the witness, and reads their runs."""

import json

from rig import until


def write(rig, *steps, file="plan.json", **more):
    (rig.home / file).write_text(json.dumps({"name": "check", **more, "steps": steps}))
    return file


def plan(rig, *steps, key="run-1", **more):
    """The arguments that run it."""
    return ("plan", "run", write(rig, *steps, file=f"{key}.json", **more), "--key", key)


def call(ref, tool="pay", **arguments):
    return {"tool": tool, "arguments": {"ref": ref, **arguments}}


def step(ref, tool="pay", **arguments):
    return {"id": ref, **call(ref, tool, **arguments)}


def undoable(ref, **arguments):
    return {**step(ref, **arguments), "undo": call(f"undo-{ref}")}


def report(rig, name="run-1"):
    return json.loads(rig.cli("plan", "show", name, "--json").stdout)


def states(run):
    return {entry["id"]: entry["state"] for entry in run["steps"]}


def says(rig, text):
    """Waits for a spawned command to say this."""
    until(lambda: text in rig.stderr())


def kill_at_effect(rig, run, ref):
    process = rig.spawn(*run)
    until(lambda: rig.effects(ref))
    process.kill()
    process.wait()
    rig.await_leases()
