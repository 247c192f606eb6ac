"""Claude Code, Codex, Gemini CLI and OpenCode, set up by `onceward install`, pay the rent once."""

import json
import signal

import pytest
from applications import ClaudeCode, Codex, Gemini, OpenCode
from desk import ASK, Desk
from payer import PAID, is_answer
from sandbox import LONG
from waiting import until

# The sandbox cannot reach a database, so the ledger is where a user's would be.
pytestmark = [pytest.mark.sqlite, pytest.mark.timeout(4 * LONG)]

# In seconds. It leaves a receipt 2 s to arrive, and Gemini CLI gives a server no longer to start.
TIMEOUT = 12


@pytest.fixture(params=[ClaudeCode, Codex, Gemini, OpenCode], ids=lambda client: client.name)
def desk(request, rig):
    desk = Desk(rig, request.param)
    yield desk
    desk.close()


def only(*clients):
    return pytest.mark.parametrize("desk", clients, indirect=True, ids=lambda client: client.name)


def time_out_and_retry(rig, desk):
    """The bank pays at once, but answers only when the client has given up."""
    desk.client.set_timeout(TIMEOUT)
    desk.start(gate="answer")
    desk.step()
    timeout = desk.listen()
    assert "timed out" in timeout and rig.effects() == ["rent"]
    rig.mark("answer")


def test_without_onceward_a_timeout_and_a_reworded_retry_pay_twice(rig, desk):
    time_out_and_retry(rig, desk)
    assert PAID in desk.finish()
    assert rig.effects() == ["rent", "rent"]


def kill_and_resume(rig, desk):
    """The bank pays at once, but answers only when the client is dead."""
    desk.start(gate="answer")
    desk.step()
    until(lambda: rig.effects() and desk.can_resume(), LONG)
    desk.sandbox.signal(signal.SIGKILL)
    assert desk.sandbox.wait() == -signal.SIGKILL
    rig.mark("answer")
    until(lambda: not desk.sandbox.processes(), LONG)
    desk.start(resume=True, gate="answer")
    assert not is_answer(desk.listen()) and ASK in json.dumps(desk.request)
    assert PAID in desk.finish()


def test_without_onceward_a_kill_and_a_resume_pay_twice(rig, desk):
    kill_and_resume(rig, desk)
    assert rig.effects() == ["rent", "rent"]
