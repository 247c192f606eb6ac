"""The same faults against every gateway, with its default settings."""

import time

from bench.agents import start_agent
from bench.checks import Failed, check, check_done, eventually, text_of
from bench.clients import notification, tool_call
from bench.report import attempt, table
from bench.rig import new_rig

PAUSE = 0.5  # Between the steps of a fault, so that the gateway has seen each.
EDITS = 20


def faults(options):
    """What each gateway lets happen, by the server's own record."""

    def run(fault, name):
        with new_rig() as rig:
            agent = start_agent(rig, name, _with_token("first"))
            check_done(agent.ask(tool_call("write", 0)), 0)
            return fault(rig, name, agent)

    names = options.gateways + options.stdio_peers
    rows = [[fault.__doc__, *(attempt(n, run, fault, n) for n in names)] for fault in FAULTS]
    table(["", *names], rows)


def _with_token(token, *options):
    return ["env", *options, f"BENCH_TOKEN={token}"]


def _in_mid_call(rig, agent, meta=None):
    """The write has happened, and its answer is held back."""
    message = tool_call("hold", 1, meta)
    agent.leave_open(message)
    rig.await_effect(1)
    return message["id"]


def _time_out(rig, agent, meta=None):
    cancel = {"requestId": _in_mid_call(rig, agent, meta), "reason": "Request timed out"}
    agent.tell(notification("notifications/cancelled", **cancel))


def _let_the_server_finish(rig):
    time.sleep(PAUSE)
    rig.release(1)
    time.sleep(PAUSE)


def _kill(agent):
    agent.gateway.process.kill()
    agent.gateway.process.wait()


def _retry(rig, agent, tool, meta=None, **arguments):
    """Calls again. If that fails outright, it tries once more in a new session, as people do."""
    _let_the_server_finish(rig)
    told = _outcome(lambda: agent.ask(tool_call(tool, 1, meta, **arguments)))
    if told in ("an error", "no answer"):
        told = _outcome(lambda: agent.reconnected().ask(tool_call(tool, 1, meta, **arguments)))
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


def _second_write(rig, agent, tool):
    """Makes a write that is meant to run. If it gets no result, it is sent once more."""
    remark = ""
    if (told := _outcome(lambda: agent.ask(tool_call(tool, 1)))) != "the result":
        remark, told = f", after {told}", _outcome(lambda: agent.ask(tool_call(tool, 1)))
    times = rig.effects().count(1)
    check(times in (1, 2), f"two writes had {times} effects")
    return f"Both ran{remark}" if times == 2 else f"**The second was lost**; it got {told}"


def timeout(rig, name, agent):
    """A timeout, then a retry"""
    _time_out(rig, agent)
    return _retry(rig, agent, "hold")


def dropped(rig, name, agent):
    """A dropped connection, then a retry"""
    _in_mid_call(rig, agent)
    agent.drop()
    return _retry(rig, agent, "hold")


def server_dies(rig, name, agent):
    """The server dies after the effect, then a retry"""
    _outcome(lambda: agent.ask(tool_call("die", 1)))
    rig.await_effect(1)
    return _retry(rig, agent, "die")


def gateway_dies(rig, name, agent):
    """The gateway is killed in mid-call, then a retry"""
    _in_mid_call(rig, agent)
    _kill(agent)
    return _retry(rig, start_agent(rig, name, _with_token("first")), "hold")


def backend_timeout(rig, name, agent):
    """The server answers that its backend timed out, then a retry"""
    check(_outcome(lambda: agent.ask(tool_call("give_up", 1))) != "the result", "it had no error")
    rig.await_effect(1)
    return _retry(rig, agent, "give_up")


def reworded(rig, name, agent):
    """A timeout, then a retry in other words"""
    _time_out(rig, agent)
    return _retry(rig, agent, "hold", text="The same, said differently")


def new_key(rig, name, agent):
    """A timeout, then a retry with its new tool-call id as the key"""
    _time_out(rig, agent, {"onceward/key": "call_1"})
    return _retry(rig, agent, "hold", {"onceward/key": "call_2"})


def other_folder(rig, name, agent):
    """A timeout, then a retry from another folder"""
    _time_out(rig, agent)
    _let_the_server_finish(rig)
    _kill(agent)
    (folder := rig.folder / "elsewhere").mkdir()
    return _retry(rig, start_agent(rig, name, _with_token("first", "-C", folder)), "hold")


def two_tokens(rig, name, agent):
    """A timeout, then an equal write for another account's token"""
    _time_out(rig, agent)
    _let_the_server_finish(rig)
    return _second_write(rig, start_agent(rig, name, _with_token("second")), "hold")


def on_purpose(rig, name, agent):
    """An answered write, then an equal one on purpose"""
    check_done(agent.ask(tool_call("write", 1)), 1)
    return _second_write(rig, agent, "write")


def edits(rig, name, agent):
    """Parallel edits of one file, all reported as done"""
    file = rig.folder / "file"
    file.touch()
    sent = {ref: agent.send(tool_call("edit", ref, path=str(file))) for ref in range(1, EDITS + 1)}
    for ref, pending in sent.items():
        check_done(agent.answer(pending), ref)
    lost = set(map(str, sent)) - set(file.read_text().split())
    return f"**{len(lost)} of {EDITS} lost**" if lost else f"All {EDITS} kept"


def left_behind(rig, name, agent):
    """A busy server, 5 s after `kill -9` of the gateway"""
    _in_mid_call(rig, agent)
    check(rig.servers(), "no server was running")
    _kill(agent)
    return "Gone" if eventually(lambda: not rig.servers(), 5) else "**Still running**"


FAULTS = (
    *(timeout, dropped, server_dies, gateway_dies),
    *(backend_timeout, reworded, new_key, other_folder, two_tokens, on_purpose),
    *(edits, left_behind),
)
