"""A bank that also answers writes with errors, some of which hide an effect."""

from simulation.server import SETTLE, Bank

# The words of each kind of error.
ERRORS = {
    # After these the write has landed, lands later, or never does.
    "timeout": "The request to the backend timed out",
    "forwarded": "Request timed out",  # A forwarding SDK's own, with the code -32001.
    "wrapped": "MCP error -32001: Request timed out",  # The same, as a tool's error.
    "pending": "E_PENDING",  # For `unknown_when`.
    # These attempts have no effect, although an earlier one may have.
    "busy": "E_BUSY",  # For `not_done_when`.
    "conflict": "HTTP 409 Conflict",
    "exists": "It is there already",
    "declined": "The account is empty",
    "quoted": "Declined, with the note: 3 tests timed out",
}
HIDE_AN_EFFECT = ("timeout", "forwarded", "wrapped", "pending")
REFUSALS = ("declined", "quoted")


class ErringBank(Bank):
    def __init__(self, loop, dice, disk, log, *, is_remote):
        super().__init__(loop, dice, disk, log, is_remote=is_remote)
        self.has_settle = is_remote or dice.random() < 0.4
        self.has_rules = dice.random() < 0.4  # Its tools have `not_done_when` and `unknown_when`.
        self.error_rate = dice.choice([0.2, 0.5, 0.8])

    def receipt(self, operation):
        """Only the bank can know it. None if the operation has had no effect."""
        for number, write in enumerate(self.writes):
            if write.operation == operation and write.landed_at is not None:
                return f"receipt-{number}"
        return None

    def _carry_out(self, job, name, arguments, write):
        if write and (kind := self._error_for(write)):
            return self._err(job, write, kind)
        body = super()._carry_out(job, name, arguments, write)
        if write or name == "receipt":
            receipt = self.receipt(write.operation if write else arguments["operation"])
            body["result"]["structuredContent"] = {"found": bool(receipt), "receipt": receipt}
        return body

    def _error_for(self, write):
        if not self.error_rate:  # The faults have stopped, and so has the cause of any refusal.
            return None
        dice, others = self.dice, self._taken_for(write)
        has_landed = any(other.landed_at is not None for other in others)
        is_at_work = any(other.is_pending and other.error for other in others)
        kinds = ["forwarded", "wrapped"]
        kinds += ["pending", "pending", "busy", "busy"] if self.has_rules else ["timeout"] * 4
        if write.tool == "pay_by_id":  # It gives one request id one outcome.
            if refusals := [other.error for other in others if other.error in REFUSALS]:
                return refusals[0]
            if (is_at_work or has_landed) and dice.random() < self.error_rate / 2:
                return "pending" if self.has_rules else "conflict"
            kinds += [] if is_at_work or has_landed else REFUSALS
        else:
            kinds += ["exists"] * 4 if has_landed else REFUSALS
        return dice.choice(kinds) if dice.random() < self.error_rate else None

    def _err(self, job, write, kind):
        dice, write.error = self.dice, kind
        when = (
            dice.choice(["now", "later", "later", "never"]) if kind in HIDE_AN_EFFECT else "never"
        )
        self.log(f"error {kind}", write.arguments["ref"], "effect:", when)
        if when == "now":
            self._land(write)
        elif when == "later":
            write.is_pending = True
            left = write.sent_at + SETTLE - 0.005 - self.loop.now if self.has_settle else 1.5
            self.loop.after(dice.uniform(0, left), self._land_late, job, write)
            if not self.is_remote and dice.random() < 0.3:
                self.loop.after(dice.uniform(0, 0.03), job.transport.break_down)
        if kind == "forwarded":
            return {"error": {"code": -32001, "message": ERRORS[kind]}}
        return {"result": {"content": [{"type": "text", "text": ERRORS[kind]}], "isError": True}}

    def _land_late(self, job, write):
        """The service behind the server goes on, even if the server's process has ended.

        A rule without `settle` says that this cannot happen. So under such a rule it happens only
        while a node lives that has heard the error, and must know better.
        """
        write.is_pending = False
        is_ruled_out = write.tool in ("pay_checked", "click") and not self.has_settle
        is_foreseen = write.heard_by is not None and not write.heard_by.is_dead
        if is_foreseen or not (is_ruled_out and job.transport.process.has_ended):
            self._land(write)
