"""Ways to break the gateway: a file, its right text, the wrong text, and the promise that falls."""

MUTATIONS = {
    "send before the sync": (
        "engine/admission.py",
        "(ledger.sync if needs_disk else ledger.write)",
        "ledger.write",
        "P2",
    ),
    "answer before the sync": (
        "engine/endings.py",
        "ledger.sync if stint.operation.is_write else ledger.write",
        "ledger.write",
        "P2",
    ),
    "resend after a crash": (
        "engine/recovery.py",
        "rules.is_safe_to_repeat(call, operation) and ",
        "",
        "P1",
    ),
    "resend after a lost answer": (
        "core/recovery.py",
        " and is_safe_to_repeat",
        "",
        "P1",
    ),
    "skip the ownership check": (
        "engine/stint.py",
        "raise Disowned",
        "return",
        "P2",
    ),
    'believe an early "not found"': (
        "core/recovery.py",
        "(can_still_land and not found)",
        "False",
        "P1",
    ),
    "call a dead node's write aborted": (
        "ledger/transitions.py",
        "give_up(operation.may_have_landed,",
        "give_up(False,",
        "P3",
    ),
    "take the error after a cancel for the outcome": (
        "upstream/attempt.py",
        "isinstance(outcome, Answer) and not outcome.is_error",
        "isinstance(outcome, Answer)",
        "P3",
    ),
    "take a dead node's caller for present": (
        "ledger/admission.py",
        "not tx.is_present(node)",
        "False",
        "P1",
    ),
    "drop the answer that follows progress": (
        "engine/watch.py",
        "        self._latest = value\n",
        "        self._latest, self.has_left = value, True\n",
        "P4",
    ),
    "ignore the queue of a lock": (
        "ledger/locks.py",
        "        if first:\n",
        "        if False:\n",
        "P5",
    ),
    "raise no fence": ("ledger/transitions.py", "locks.fence(tx, after)", "pass", "P5"),
    "free a dead node's run of its locks": (
        "ledger/nodes.py",
        "if not has_locks:",
        "if True:",
        "Plans",
    ),
    "undo in the order of doing": (
        "plans/schedule.py",
        "reversed(list(self._traces.items()))",
        "self._traces.items()",
        "Plans",
    ),
    "undo past an unknown step": (
        "plans/passes.py",
        "if trace.call.operation.state in (*ACTIVE, State.UNKNOWN)",
        "if trace.call.operation.state in ACTIVE",
        "Plans",
    ),
}
