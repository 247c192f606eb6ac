"""The part of admission that holds a new write once. core/holds.py has the rules."""

from typing import Protocol

from msgspec import Raw, structs

from onceward.core import hold_wording, holds, repeats
from onceward.core.hold_wording import Unheard
from onceward.core.holds import History, Notice, Standing
from onceward.core.operation import Code, Delivery, Operation, State, Transition
from onceward.ledger.database import Tx
from onceward.ledger.operations import delivery, notices, records, unheard
from onceward.protocol.rawjson import Fields, members


class Care(Protocol):
    """For a write under the careful guard or `repeats = "confirm"`. It knows the call's whole
    arguments, which the ledger may not hold."""

    confirms_repeats: bool
    history: History | None

    def is_like(self, earlier: Operation) -> bool:
        """Whether it differs at most in request ids, and in how its server is started."""

    def mask_arguments(self, arguments: Raw) -> Fields: ...

    def mask_answer(self, text: str, earlier: Operation, arguments: Raw | None) -> str | None:
        """None if the earlier call's answer may hold a redacted value that cannot be found."""


class Hearing:
    """What one new write's caller has yet to hear of. Nothing is stored before `store`."""

    def __init__(
        self, tx: Tx, call: Operation, care: Care | None, repeat_window: float, waited: float
    ) -> None:
        self._tx, self._call, self._care = tx, call, care
        self._window, self._waited = repeat_window, waited
        self._listener = call.listener or holds.listener_of(call.conversation, None)
        self._unheard: dict[str, Operation] = {}
        self._passes: list[Notice] = []
        self.like_unknown: Operation | None = None  # An unknown write that this one may repeat.
        self.must_wait = False  # For the ledger to learn whether this call's hold was delivered.

    def consider_identical(self, earlier: Operation) -> None:
        """For a write that this one may repeat, but must not be joined to or answered by."""
        earlier = self._as_it_will_be(earlier)
        if earlier.state is State.UNKNOWN and not holds.are_apart(self._call, earlier):
            self.like_unknown = earlier
        else:
            self._consider(earlier)

    def look_further(self) -> None:
        """At the writes that are not identical, or whose answer was delivered."""
        if (care := self._care) is None:
            return
        if care.confirms_repeats and (answered := self._latest_answered()):
            self._consider(answered, even_if_read=True)
        if self._call.listener is not None:
            self._consider_lost(care)
        for operation_id in care.history.lacks if care.history else ():
            if earlier := records.get(self._tx, operation_id):
                self._consider(earlier)

    def _latest_answered(self) -> Operation | None:
        condition = """likeness = ?1 AND confirms_repeats AND state IN ('succeeded', 'failed')
                       ORDER BY position DESC LIMIT 1"""
        for earlier in records.select(self._tx, condition, self._call.dedup_key):
            if earlier.time_at(self._tx.moment) - earlier.updated_at <= self._window:
                return earlier
        return None

    def _consider_lost(self, care: Care) -> None:
        tx, call = self._tx, self._call
        asked = unheard.asked(call, self._window, self._waited)
        for found in delivery.as_it_is(tx, unheard.candidates(tx, asked)):
            earlier = self._as_it_will_be(found)
            if not holds.is_lost(earlier, call, tx.moment, self._window):
                continue
            if holds.are_apart(call, earlier):
                has_own_key = call.key is not None and not repeats.has_counted_key(call)
                if earlier.dedup_key == call.dedup_key and not has_own_key:
                    self._consider(earlier)
            elif holds.bare_key(earlier) == holds.bare_key(call):
                self.consider_identical(earlier)
            elif earlier.server_fingerprint == call.server_fingerprint or care.is_like(earlier):
                self._consider(earlier)

    def _consider(self, earlier: Operation, *, even_if_read: bool = False) -> None:
        tx, call = self._tx, self._call
        if self._care and (history := self._care.history):
            history = structs.replace(history, results=frozenset()) if even_if_read else history
            if not history.tells_of(earlier, notices.about(tx, earlier.id)):
                self._unheard[earlier.id] = earlier
            return
        told = [each for each in notices.about(tx, earlier.id) if self._is_possible(each)]
        self._passes += [each for each in told if holds.is_pass(each, call, self._listener)]
        standing = holds.standing(earlier, told, call, self._listener, tx.moment, self._waited)
        self.must_wait = self.must_wait or standing is Standing.BEING_TOLD
        if standing is not Standing.HEARD:
            self._unheard[earlier.id] = earlier

    def _as_it_will_be(self, earlier: Operation) -> Operation:
        """A dead node's write shows as running until it is taken over, which can take a lease."""
        owner = earlier.owner if earlier.is_in_flight and earlier.resume is None else None
        if owner and owner != self._tx.node and not self._tx.is_present(owner):
            state = State.FAILED if earlier.fails_if_lost else State.UNKNOWN
            return structs.replace(earlier, state=state, lost_at=earlier.updated_at)
        return earlier

    def _is_possible(self, notice: Notice) -> bool:
        """A dead node delivers nothing."""
        is_elsewhere = notice.delivery is Delivery.AWAITED and notice.node != self._tx.node
        return not is_elsewhere or self._tx.is_present(notice.node)

    def hold(self, arguments: bytes, first: Transition | None) -> Transition | None:
        """The call's first step: its hold if there is one, or else `first`."""
        if not self._unheard:
            return first
        latest = sorted(self._unheard.values(), key=lambda each: -each.created_at)
        shown = [self._shown(each) for each in latest[: hold_wording.MOST_WRITES]]
        reason = hold_wording.hold(self._call, members(Raw(arguments)), shown, len(latest))
        if first and first.code is Code.SERVER_RESTARTED:  # One hold tells both.
            reason += f". {first.reason}"
        return Transition(State.ABORTED, reason, Code.POSSIBLE_REPEAT)

    def _shown(self, earlier: Operation) -> Unheard:
        call, care = self._call, self._care
        age = earlier.time_at(self._tx.moment) - earlier.created_at
        shown = Unheard(earlier, age, None, None)
        if care is None:
            return shown
        if (arguments := records.payload(self._tx, earlier.id, "arguments")) is not None:
            shown = structs.replace(shown, arguments=care.mask_arguments(arguments))
        # Another account's result is not for this caller.
        if earlier.fits(call.credentials):
            answer = records.with_answer(self._tx, earlier).answer
            words = hold_wording.words_of(answer) if answer else ""
            shown = structs.replace(shown, answer=care.mask_answer(words, earlier, arguments))
        return shown

    def store(self, operation: Operation) -> None:
        """Once the call is on record, whether it was held or not."""
        tx = self._tx
        for earlier in self._unheard.values():
            notices.add(tx, earlier, self._listener, hold=operation)
        if operation.state is State.ABORTED:
            return
        for carrier in dict.fromkeys(notice.carrier for notice in self._passes):
            notices.use(tx, carrier)
        if self._care and self._care.confirms_repeats:
            tx.run("UPDATE operations SET confirms_repeats = TRUE WHERE id = ?1", operation.id)


def by_tool_use(tx: Tx, call: Operation) -> list[Operation]:
    return records.select(tx, "tool_use = ?1", call.tool_use) if call.tool_use else []


def share_tool_use(tx: Tx, call: Operation, earlier: Operation) -> None:
    """A retry has no row of its own, so its second dispatch finds the write that it repeated."""
    tx.run("UPDATE operations SET tool_use = ?2 WHERE id = ?1", earlier.id, call.tool_use)
