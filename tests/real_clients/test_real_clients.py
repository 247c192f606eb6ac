"""Claude Code, Codex, Gemini CLI and OpenCode, set up by `onceward install`, pay the rent once."""

import json
import signal

import pytest
from applications import ClaudeCode, Codex, Gemini, OpenCode
from desk import ASK, Desk
from payer import PAID, UNFINISHED, UNSURE, is_answer, is_receipt
from sandbox import LONG
from waiting import let_pass, until

from onceward.engine.execution import EXIT_FOLLOWS_WITHIN

# The sandbox cannot reach a database, so the ledger is where a user's would be.
pytestmark = [pytest.mark.sqlite, pytest.mark.timeout(4 * LONG)]

# In seconds. It leaves a receipt 2 s to arrive, and Gemini CLI gives a server no longer to start.
TIMEOUT = 12
LONGER_THAN_A_MINUTE = 62


@pytest.fixture(params=[ClaudeCode, Codex, Gemini, OpenCode], ids=lambda client: client.name)
def desk(request, rig):
    desk = Desk(rig, request.param)
    yield desk
    desk.close()


def only(*clients):
    return pytest.mark.parametrize("desk", clients, indirect=True, ids=lambda client: client.name)


def test_a_write_that_outlasts_the_clients_timeout_gives_the_model_its_answer(rig, desk):
    desk.client.set_timeout(TIMEOUT)
    desk.install()
    desk.start(gate="answer")
    desk.step()
    assert is_receipt(desk.listen())
    desk.step()
    rig.mark("answer")
    assert is_answer(desk.listen()) and PAID in desk.finish()
    assert rig.effects() == ["rent"] and desk.states() == ["succeeded"]


@only(ClaudeCode)
def test_a_client_that_would_keep_waiting_gets_no_receipt(rig, desk):
    desk.install()
    desk.start(hold=LONGER_THAN_A_MINUTE)
    desk.step()
    assert is_answer(desk.listen()) and PAID in desk.finish()
    assert rig.effects() == ["rent"]


def test_a_write_is_recorded_although_its_client_exits_at_the_receipt(rig, desk):
    desk.client.set_timeout(TIMEOUT)
    desk.install()
    desk.model.waits = False
    desk.start(gate="answer")
    desk.step()
    assert is_receipt(desk.listen())
    desk.step()
    let_pass(1)  # The client ends its servers, and may wait for them.
    rig.mark("answer")
    assert UNFINISHED in desk.finish()
    until(lambda: not desk.sandbox.processes(), LONG)
    assert rig.effects() == ["rent"] and desk.states() == ["succeeded"]


def test_a_write_is_recorded_although_ctrl_c_ends_its_client(rig, desk):
    desk.install()
    desk.start(gate="answer")
    desk.step()
    until(rig.effects, LONG)
    desk.sandbox.signal(signal.SIGINT)
    let_pass(
        EXIT_FOLLOWS_WITHIN + 1
    )  # The client cancels, closes its pipes or kills the gateway, as it likes.
    rig.mark("answer")
    desk.sandbox.wait()
    until(lambda: not desk.sandbox.processes(), LONG)
    assert rig.effects() == ["rent"] and desk.states() == ["succeeded"]


def time_out(rig, desk):
    """The bank pays at once, but answers only when the client has given up."""
    desk.start(gate="answer")
    desk.step()
    timeout = desk.listen()
    assert "timed out" in timeout and rig.effects() == ["rent"]
    let_pass(EXIT_FOLLOWS_WITHIN + 1)  # So that a cancel has had its effect.
    rig.mark("answer")
    until(lambda: rig.events("done"))


def test_without_onceward_a_timeout_and_a_reworded_retry_pay_twice(rig, desk):
    desk.client.set_timeout(TIMEOUT)
    time_out(rig, desk)
    assert PAID in desk.finish()
    assert rig.effects() == ["rent", "rent"]


def test_a_timeout_and_a_reworded_retry_pay_once(rig, desk):
    desk.install()
    desk.client.set_timeout(TIMEOUT)  # After the install, so that no receipt comes in time.
    time_out(rig, desk)
    # At a time when no timeout is due, Codex's cancel passes for a person's, and goes to the bank.
    assert (UNSURE if desk.client.name == "codex" else PAID) in desk.finish()
    assert "POSSIBLE_REPEAT" in desk.model.told[-1] and rig.effects() == ["rent"]


@only(Codex)
def test_a_cancel_at_the_entrys_timeout_lets_the_write_finish(rig, desk):
    desk.client.set_timeout(TIMEOUT)
    desk.install()
    desk.client.file.write_text(desk.client.file.read_text().replace('"auto"', '"off"'))
    time_out(rig, desk)
    assert PAID in desk.finish() and rig.effects() == ["rent"]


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


def test_a_kill_and_a_resume_pay_once(rig, desk):
    desk.install()
    kill_and_resume(rig, desk)
    assert "POSSIBLE_REPEAT" in desk.model.told[-1] and rig.effects() == ["rent"]


def test_uninstall_restores_the_file(desk):
    original = desk.client.file.read_bytes()
    desk.install()
    assert b"onceward" in desk.client.file.read_bytes()
    desk.onceward("uninstall", "--yes")
    assert desk.client.file.read_bytes() == original
