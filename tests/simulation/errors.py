"""Histories of programs, models and plans in which the bank answers writes with errors."""

import json
import math
from dataclasses import dataclass

from onceward.core import recovered
from onceward.core.expressions import Condition, Expression, Template
from onceward.core.operation import Effect
from onceward.core.policy import Check
from onceward.engine import decisions
from simulation import checks
from simulation.erring_bank import ERRORS, REFUSALS, ErringBank
from simulation.history import FOUND, History
from simulation.models import ANSWERED, MAY_HAVE_HAPPENED, ModelHistory
from simulation.plans import PlanHistory
from simulation.server import SETTLE, WRITES

OWN_RECEIPT = Template({"ref": "{{ args.ref }}", "operation": "{{ operation.id }}"})
RESULT = Expression("result.structuredContent")
RULES = {
    "not_done_when": Condition("text == 'E_BUSY'"),
    "unknown_when": Condition("text in ['E_PENDING', 'MCP error -32001: Request timed out']"),
}


class Erring:
    kind_of_bank, write_tools = ErringBank, WRITES

    def _tool_settings(self):
        settle = SETTLE if self.bank.has_settle else None
        checked = {"reconcile": Check("receipt", OWN_RECEIPT, FOUND, settle, RESULT)}
        by_id = {"key_argument": "request_id"}
        # Either of those would have a lost write sent again, if it were not a session's.
        session = {"effect": Effect.SESSION, **self.dice.choice([{}, checked, by_id])}
        own = {"pay_checked": checked, "pay_by_id": by_id, "click": session}
        rules = RULES if self.bank.has_rules else {}
        return tuple((tool, {**rules, **own.get(tool, {})}) for tool in WRITES)

    async def _resolve(self, ledger, operation):
        receipt = self.bank.receipt(operation.id)
        result = recovered.as_answer({"receipt": receipt}) if receipt else None
        await decisions.resolve(ledger, operation, bool(receipt), "a person", "", result)

    async def _judge(self):
        self.bank.error_rate = 0
        await super()._judge()
        checks.at_most_once(self)
        for operation in _operations(self):
            no_effect_is_denied(self, operation)
            doubt_is_not_dropped(self, operation)
            no_doubt_is_made_up(self, operation)
            a_session_is_left_alone(self, operation)
        results_are_true(self)


class ErringPrograms(Erring, History):
    pass


class ErringModels(Erring, ModelHistory):
    async def _judge(self):
        await super()._judge()
        models_are_warned(self)


class ErringPlans(Erring, PlanHistory):
    def _invent_plan(self, name):
        """Each undo needs its step's result, which a rule or a person may have to recover."""
        plan = super()._invent_plan(name)
        for step in plan["steps"]:
            if "undo" in step:
                step["undo"]["arguments"]["receipt"] = "{{ result.structuredContent.receipt }}"
        return plan

    async def _judge(self):
        await super()._judge()
        undos_have_their_receipts(self)


@dataclass
class Record:
    """An operation that reached the bank, as the ledger has it."""

    id: str
    tool: str
    is_step: bool
    is_doubtful: bool
    states: list  # All that it has been in.
    error: str | None  # The kind that is stored as its outcome.
    writes: list


def _operations(history):
    rows, doubtful = history.disk.rows, checks.failed_in_doubt(history)
    for operation, tool, parent in rows("SELECT id, tool, parent FROM operations"):
        if not (writes := [w for w in history.bank.writes if w.operation == operation]):
            continue
        sql = "SELECT state FROM all_history WHERE operation = ?1 ORDER BY version"
        states = [state for (state,) in rows(sql, operation)]
        sql = "SELECT body FROM all_payloads WHERE operation = ?1 AND kind IN ('result', 'error')"
        answers = b"".join(body for (body,) in rows(sql, operation)).decode()
        error = next((kind for kind, text in ERRORS.items() if json.dumps(text) in answers), None)
        yield Record(operation, tool, bool(parent), operation in doubtful, states, error, writes)


def no_effect_is_denied(history, operation):
    if history.bank.receipt(operation.id):
        state = operation.states[-1]
        is_denied = state == "aborted" or (state == "failed" and not operation.is_doubtful)
        assert not is_denied, f"P3: it landed, but is {state} without a doubt: {operation}"


def doubt_is_not_dropped(history, operation):
    """An error that leaves the outcome open is the outcome only where nothing can clear it up."""
    if operation.states[-1] != "failed":
        return
    assert not (operation.is_step and operation.is_doubtful), f"Doubt: a plan went on: {operation}"
    if operation.tool != "click":
        is_open = operation.error in ("forwarded", "wrapped", "pending", "busy")
        can_be_read = operation.tool == "pay_checked" and history.bank.has_settle
        assert not (is_open or (can_be_read and operation.is_doubtful)), f"Doubt: {operation}"


def no_doubt_is_made_up(history, operation):
    """For a write whose every answer came in time, to a node that lived to store it."""
    writes, states, has_rules = operation.writes, operation.states, history.bank.has_rules
    if not all(write.heard_by and not write.heard_by.is_dead for write in writes):
        return
    if states.count("running") > len(writes):  # A node died with an attempt on record, but unsent.
        return
    errors = [write.error for write in writes]
    if errors[0] == "busy":
        assert "aborted" in states, f"Errors: its rule says that it was not done: {operation}"
    elif errors[0] == "declined" or (errors[0] in REFUSALS and has_rules):
        is_plain = states[-1] == "failed" and not operation.is_doubtful
        assert is_plain and len(writes) == 1, f"Errors: a plain failure: {operation}"
    elif errors[0] in ("timeout", "quoted") and not operation.is_step:
        if operation.tool == "pay_by_id":
            # If its resend could not be made it became unknown, and a retry counts anew.
            erred_twice = errors[:2] == errors[:1] * 2 and "unknown" not in states
            assert not erred_twice or len(writes) == 2, f"Errors: resent: {operation}"
        elif not (operation.tool == "pay_checked" and history.bank.has_settle):
            assert "unknown" not in states, f"Errors: words alone left an unknown: {operation}"


def a_session_is_left_alone(history, operation):
    """Its write is never resent or replayed, and leaves nothing to settle unless it is a step."""
    if operation.tool != "click" or operation.is_step:
        return
    assert "unknown" not in operation.states, f"Session: unknown: {operation}"
    resends = len(operation.writes) - 1
    assert resends <= operation.states.count("aborted"), f"Session: resent: {operation}"
    answered = [r for r in history.requests if r.tag.get("id") == operation.id]
    told_at = min((r.answered_at for r in answered if r.tag["state"] in ANSWERED), default=math.inf)
    for request in answered:
        has_key = "onceward/key" in request.params.get("_meta", {})
        assert has_key or request.sent_at <= told_at, f"Session: replayed: {operation}"


def results_are_true(history):
    """A success has the bank's receipt, even if its own answer was lost."""
    for request in history.requests:
        if request.params["name"] in WRITES and request.tag.get("state") == "succeeded":
            told = request.result.get("structuredContent", {}).get("receipt")
            assert told and told == history.bank.receipt(request.tag["id"]), (
                f"Result: {request.text}"
            )


def models_are_warned(history):
    for request in history.requests:
        has_landed = request.tag.get("state") == "failed" and history.bank.receipt(
            request.tag["id"]
        )
        if has_landed or request.error.get("code") == -32001:
            assert MAY_HAVE_HAPPENED in request.text, f"Doubt: a model read only {request.text}"


def undos_have_their_receipts(history):
    parents = dict(history.disk.rows("SELECT id, parent FROM operations"))
    landed = {
        (parents[write.operation], write.arguments["ref"]): write
        for write in history.bank.writes
        if write.landed_at is not None
    }
    for (run, ref), undo in landed.items():
        if ref.endswith("/undo"):
            receipt = history.bank.receipt(landed[run, ref.removesuffix("/undo")].operation)
            assert undo.arguments["receipt"] == receipt, f"Result: {undo} is not for {receipt}"
