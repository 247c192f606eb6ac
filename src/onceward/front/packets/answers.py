"""Writes an outcome, or a refusal, as a packet."""

import time
import uuid
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.operation import Code, Operation, Pause
from onceward.core.text import timestamp
from onceward.engine import Waiter
from onceward.engine.call import Outcome, is_failure
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, items, members, string


class Reply(Struct):
    asked: Envelope
    result: Any  # A payload, or a Refusal.
    metadata: Fields = {}
    waiter: Waiter | None = None

    @property
    def refusal(self) -> Refusal | None:
        return self.result if isinstance(self.result, Refusal) else None

    @property
    def body(self) -> bytes:
        refusal = self.refusal
        packet = Envelope(
            context_id=self.asked.context_id or str(uuid.uuid4()),
            timestamp=timestamp(time.time()),
            source=envelope.OWN_SOURCE,
            payload=None if refusal else self.result,
            metadata=self.metadata,
            trace_context=self.asked.trace_context,
            error=refusal.error if refusal else None,
        )
        return envelope.write(packet)

    def report(self, *, written: bool) -> None:
        """The ledger waits to learn whether the answer reached its caller."""
        if self.waiter:
            (self.waiter.delivered if written else self.waiter.missed)()


def reply_to(asked: Envelope, outcome: Outcome, schema: Any, waiter: Waiter) -> Reply:
    operation = outcome.operation
    tag = {"id": operation.id, "state": operation.state, "replayed": outcome.replayed}
    if outcome.question:
        result = Refusal("INPUT_REQUIRED", "The tool asks for input, which a packet cannot give")
    elif outcome.code:
        result = _own_refusal(outcome.code, outcome, asked.context_id)
    elif outcome.answer is None and operation.failed_in_doubt:
        result = Refusal("TOOL_ERROR", f"It failed, but may have taken effect. {outcome.detail}")
    elif outcome.answer is None:
        result = Refusal("RESULT_LOST", f"It succeeded: do not repeat it. {outcome.detail}")
    elif is_failure(outcome.answer):
        result = _tool_error(outcome.answer)
    else:
        result = _payload(outcome.answer.body, schema)
    return Reply(asked, result, {"operation": tag}, waiter)


def poll_path(operation: Operation, context_id: str) -> str:
    return quote(f"/v1/{operation.server}/{operation.tool}/{context_id}")


def _payload(result: Fields, schema: Any) -> Any:
    choices = result.get("structuredContent"), result.get("content")
    payload: Any = next(filter(envelope.is_given, choices), [])
    faults = contract.payload_faults(schema, payload)
    return contract.invalid_result(faults) if faults else payload


def _tool_error(answer: Answer) -> Refusal:
    if answer.is_error:
        return Refusal("TOOL_ERROR", answer.error_message, {"jsonrpc": answer.body})
    texts = (string(members(block).get("text")) for block in items(answer.body.get("content")))
    details = {n: value for n, value in answer.body.items() if n not in ("isError", "_meta")}
    return Refusal("TOOL_ERROR", next(filter(None, texts), "The tool reported an error"), details)


def _own_refusal(code: Code, outcome: Outcome, context_id: str) -> Refusal:
    operation, detail = outcome.operation, outcome.detail.removesuffix(".")
    if code is Code.STILL_RUNNING:
        is_parked = operation.pause is Pause.APPROVAL
        message = "It waits for a person's approval" if is_parked else "It has not finished"
        details = {"poll": poll_path(operation, context_id), "progress": detail}
        return Refusal(code, message, details)
    if code is Code.OUTCOME_UNKNOWN:
        return Refusal(code, f"It may or may not have happened. {detail}")
    if code is Code.KEY_REUSED:
        return Refusal(code, "This context_id came to this tool before, with another payload")
    return Refusal(code, detail)
