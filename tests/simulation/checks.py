"""The promises, judged by the bank's own record and by what the callers were told."""

import itertools
import math

from simulation.server import WRITES

LATENESS = 0.6  # Past a deadline: the engine's grace for a slow ledger, and the wire.


def unfinished(history):
    open_operations = history.disk.rows(
        """SELECT id, state FROM operations WHERE state IN ('queued', 'waiting', 'running')
           OR state = 'unknown' AND tool = 'pay_checked'"""
    )
    # A write that was cancelled inside a living process may land at any time, for all we know.
    stuck = {
        operation
        for operation, marks in history.disk.rows("SELECT id, processes FROM operations")
        if not history.bank.has_settle and not all(map(history.world.has_ended, marks.split()))
    }
    # No node asks another account's server what became of a write.
    engines = [node.gateway.engine for node in history.nodes if node.is_serving]
    accounts = {each.credentials for engine in engines for each in engine.backends.values()}
    if history.has_reloads and accounts:
        rows = history.disk.rows("SELECT id, credentials FROM operations")
        stuck |= {operation for operation, account in rows if account not in accounts}
    return [
        *(row for row in open_operations if row[1] != "unknown" or row[0] not in stuck),
        *(write for write in history.bank.writes if write.is_pending),
        *history.disk.rows("SELECT * FROM locks"),
    ]


def promises_of_each_operation(history):
    assert not history.internal_errors, history.internal_errors[0]
    assert not history.loop.errors, history.loop.errors[0]
    at_most_once(history)
    written_first(history)
    honest(history)
    every_call_ends(history)


def promises(history):
    """For callers that repeat a call just as it was."""
    promises_of_each_operation(history)
    each_intent_at_most_once(history)
    in_order(history)
    no_stale_answer(history)
    only_what_is_allowed(history)


def _effects(history, operation):
    return [w for w in history.bank.writes if w.operation == operation and w.landed_at is not None]


def _locks(history, write):
    intent = next(i for i in history.intents if i["arguments"]["ref"] == write.arguments["ref"])
    return set(intent["_meta"].get("onceward/locks", ()))


def _writes_asked(history):
    return [request for request in history.requests if request.params["name"] in WRITES]


def failed_in_doubt(history):
    sql = "SELECT id FROM operations WHERE state = 'failed' AND lost_at IS NOT NULL"
    return {operation for (operation,) in history.disk.rows(sql)}


def at_most_once(history):
    for write in history.bank.writes:
        assert len(_effects(history, write.operation)) <= 1, f"P1: {write.operation} landed twice"


def each_intent_at_most_once(history):
    for intent in history.intents:
        if "onceward/key" in intent["_meta"] or guard_can_see(history, intent):
            effects = history.bank.effects(intent["arguments"]["ref"])
            assert len(effects) <= 1, f"P1: {intent} landed twice"


def guard_can_see(history, intent):
    """Without a key, a retry is known only if the ledger could learn that its caller gave up."""
    requests = [request for request in history.requests if request.params is intent]
    crossed_a_death = any(r.is_cancelled and r.connection.node.is_dead for r in requests)
    may_be_stale = "onceward/locks" in intent["_meta"]
    was_silent = any(r.was_stalled or (r.timed_out_in_silence and r.answers) for r in requests)
    if intent["name"] == "click":  # An answer of a session is never replayed.
        return False
    return not (crossed_a_death or was_silent or may_be_stale or history.disk_was_faulty)


def written_first(history):
    assert not history.bank.unsynced_sends, f"P2: sent unsynced: {history.bank.unsynced_sends}"
    for request in _writes_asked(history):
        if request.tag.get("state") == "succeeded":
            assert request.synced_state == "succeeded", f"P2: told before the sync: {request.tag}"


def honest(history):
    states = dict(history.disk.rows("SELECT id, state FROM operations"))
    for write in history.bank.writes:
        state, landed = states.get(write.operation), _effects(history, write.operation)
        assert state is not None, f"P3: {write.operation} was sent, and is not in the ledger"
        assert not (state == "aborted" and landed), f"P3: {write.operation} is falsely aborted"
        if state == "succeeded":
            assert history.bank.effects(write.arguments["ref"]), f"P3: {write} never landed"
        has_erred = any(w.error for w in history.bank.writes if w.operation == write.operation)
        may_fail = has_erred or write.tool == "click"
        assert state != "failed" or may_fail, f"P3: {write.operation} failed without an error"
    for request in _writes_asked(history):
        tag = request.tag
        if tag.get("state") == "succeeded":
            assert states[tag["id"]] == "succeeded", f"P2: the outcome of {tag} was lost"
            assert history.bank.effects(request.params["arguments"]["ref"]), f"P3: {tag} is false"
        if tag.get("state") == "aborted":  # The same key may have run it since.
            earlier = [w for w in _effects(history, tag["id"]) if w.sent_at < request.sent_at]
            assert not earlier, f"P3: {tag} was told, but it landed"


def every_call_ends(history):
    for request in history.requests:
        assert len(request.answers) <= 1, f"P4: answered twice: {request.params}"
        assert request.progress == sorted(request.progress), f"progress fell: {request.progress}"
        if not (request.is_cancelled or request.connection.is_closed):
            assert request.answers, f"P4: never answered: {request.params}"
        if request.answers and not any(node.was_frozen for node in history.nodes):
            took = request.answered_at - request.sent_at
            assert took <= history.deadline + LATENESS, f"P4: {request.params} took {took}"
            blames_ledger = request.tag.get("code") == "LEDGER_UNAVAILABLE"
            assert history.disk_was_faulty or not blames_ledger, f"P4: overdue: {request.tag}"


def in_order(history):
    # One that failed in doubt has given up its locks, although it may land and be answered later.
    answered_late = """SELECT id FROM operations WHERE state = 'succeeded' AND EXISTS (
                           SELECT 1 FROM all_history WHERE operation = id AND state = 'failed')"""
    doubtful = failed_in_doubt(history) | {late for (late,) in history.disk.rows(answered_late)}
    landed = [w for w in history.bank.writes if w.landed_at and w.operation not in doubtful]
    # One that waited for a key or a person, or was opened again, went to the back of its queues.
    positions = dict(
        history.disk.rows(
            """SELECT id, position FROM operations
               WHERE after = '[]' AND NOT approved AND NOT EXISTS (
                   SELECT 1 FROM all_history
                   WHERE operation = id AND state IN ('aborted', 'unknown')
               )"""
        )
    )
    for one, other in itertools.permutations(landed, 2):
        if _locks(history, one) & _locks(history, other):
            assert not one.sent_at < other.sent_at < one.landed_at, f"P5: overlap: {one} {other}"
            if {one.operation, other.operation} <= positions.keys():
                is_first = positions[one.operation] < positions[other.operation]
                assert is_first == (one.landed_at < other.landed_at), f"P5: order: {one} {other}"
    by_key = {intent["_meta"].get("onceward/key"): intent for intent in history.intents}
    for intent in history.intents:
        for key in intent["_meta"].get("onceward/after", ()):
            before = history.bank.effects(by_key[key]["arguments"]["ref"])
            for write in history.bank.effects(intent["arguments"]["ref"]):
                is_met = by_key[key]["name"] not in WRITES or any(
                    earlier.landed_at <= write.sent_at for earlier in before
                )
                assert is_met, f"P5: {write} did not wait for {key}"


def no_stale_answer(history):
    """Without a key, a write that another has overwritten since is a new write, not a retry."""
    for request in _writes_asked(history):
        is_keyless = "onceward/key" not in request.params["_meta"]
        if is_keyless and request.tag.get("replayed") and request.tag["state"] == "succeeded":
            for own, other in itertools.product(
                _effects(history, request.tag["id"]), history.bank.writes
            ):
                is_between = other.landed_at and own.landed_at < other.landed_at < request.sent_at
                is_stale = is_between and _locks(history, own) & _locks(history, other)
                assert not is_stale, f"Stale: {request.tag} was replayed after {other}"


def only_what_is_allowed(history):
    removed = history.bank.sends_after_removal
    assert not removed, f"Rules: sent to a server that was removed: {removed}"
    for write in history.bank.writes:
        if "risky" in write.arguments:
            approved_at = history.approved_at.get(write.operation, math.inf)
            assert approved_at < write.sent_at, f"Rules: {write} was sent without approval"


def nothing_is_left(history):
    assert not history.disk.rows("SELECT * FROM fences"), "a fence outlived its doubt"
    assert not history.disk.rows("SELECT id FROM operations WHERE state = 'unknown'")
