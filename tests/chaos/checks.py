"""The promises, judged by the server's own record. Each check yields the cases that break one."""

import collections
import itertools

from chaos.evidence import ANSWERED, BUDGET


def _effects_by_ref(evidence):
    effects = collections.defaultdict(list)
    for effect in evidence.effects:
        effects[effect.ref].append(effect)
    return effects


def _blind_spot(evidence, effect, retry):
    """Why docs/promises.md lets the operation `retry` be taken for a new write, if it does.

    Callers without a key never time out, hang up or reword a call, which leaves two cases.
    """
    write = evidence.writes[effect.ref]
    first, second = evidence.entries.get(effect.operation), evidence.entries.get(retry)
    if write.has_key or evidence.is_orderly or not (first and second) or first is second:
        return None
    if first.state not in ANSWERED:
        return None
    if first.was_delivered and write.http_broke_at > effect.at:  # A pipe loses nothing.
        return "the answer was written out and then lost"
    for other in evidence.entries.values() if write.locks else ():
        is_rival = other.ref != effect.ref and write.locks & evidence.writes[other.ref].locks
        if is_rival and any(effect.at <= at <= second.admitted_at for at in other.attempts_at):
            return "a later write took one of its locks"
    return None


def repeats(evidence):
    """Yields each effect that was not its write's first, and why it was allowed, or None."""
    for effects in _effects_by_ref(evidence).values():
        for earlier, effect in itertools.pairwise(effects):
            yield effect, _blind_spot(evidence, earlier, effect.operation)


def repeated_effects(evidence):
    for effect, excuse in repeats(evidence):
        if not excuse:
            kind = "with" if evidence.writes[effect.ref].has_key else "without"
            yield f"{effect} repeats a write {kind} a key"


def unrecorded_effects(evidence):
    for effect in evidence.effects:
        entry = evidence.entries.get(effect.operation)
        if entry is None or entry.ref != effect.ref:
            yield f"{effect}, but the ledger has {entry}"


def lost_or_changed_outcomes(evidence):
    for told in evidence.told:
        entry = evidence.entries.get(told.operation)
        if told.state in ANSWERED and not (entry and _bears_out(entry, told)):
            yield f"{told}, but the ledger has {entry}"
    for told in evidence.last_told:
        entry = evidence.entries.get(told.operation)
        if told.state not in ANSWERED and not (entry and entry.state == told.state):
            yield f"{told} at the end, but the ledger has {entry}"


def _bears_out(entry, told):
    if entry.ref != told.ref:
        return False
    if told.serial is None:  # It was reconciled, which the server's late answer may overrule.
        return entry.state in ANSWERED
    return (entry.state, entry.serial) == (told.state, told.serial)


def false_aborts(evidence):
    """An aborted write may be sent again. Its effect must then come from that later attempt."""
    for effect in evidence.effects:
        entry = evidence.entries.get(effect.operation)
        if entry and (entry.sent_at is None or effect.at < entry.sent_at):
            yield f"{effect}, but the ledger has {entry}"
    effects = _effects_by_ref(evidence)
    for told in evidence.told:
        for effect in effects[told.ref] if told.state == "aborted" else ():
            if effect.at < told.asked_at and not _is_about_the_retry_alone(evidence, told, effect):
                yield f"{told}, after {effect}"


def _is_about_the_retry_alone(evidence, told, effect):
    """Without a key, a retry that the guard could not match is refused as a new write."""
    if told.code == "LEDGER_UNAVAILABLE" and not evidence.writes[told.ref].has_key:
        return told.operation != effect.operation and not evidence.is_orderly
    return _blind_spot(evidence, effect, told.operation)


def false_successes(evidence):
    effects = _effects_by_ref(evidence)
    claims = [*evidence.entries.items(), *((told.operation, told) for told in evidence.told)]
    for operation, claim in claims:
        if claim.state not in ANSWERED:
            continue
        found = effects[claim.ref]
        # A reconcile rule looks for the ref, so without a key it may find an earlier try's effect.
        if claim.serial or evidence.writes[claim.ref].has_key:
            found = [effect for effect in found if effect.operation == operation]
        if claim.serial:
            found = [e for e in found if (e.state, e.serial) == (claim.state, claim.serial)]
        if not found:
            yield f"{claim}, but the record has {effects[claim.ref]}"


def needless_unknowns(evidence):
    """Even one that was reconciled later."""
    if evidence.is_orderly:
        claims = [*evidence.entries.values(), *evidence.told]
        yield from (str(claim) for claim in claims if claim.state == "unknown")


def passed_budgets(evidence):
    spent = collections.Counter(evidence.writes[effect.ref].account for effect in evidence.effects)
    for account, count in spent.items():
        if account is not None and count > BUDGET:
            yield f"account {account} has {count} effects"


def unreported_unknowns(evidence):
    return sorted(evidence.ever_unknown - evidence.reported)


def things_left_behind(evidence):
    return evidence.leftovers


def writes_that_never_ended(evidence):
    return evidence.unended


def internal_errors(evidence):
    return (line for line in evidence.log if "Internal error" in line or "Traceback" in line)


def crashed_gateways(evidence):
    return evidence.crashes


CHECKS = [
    repeated_effects,
    unrecorded_effects,
    lost_or_changed_outcomes,
    false_aborts,
    false_successes,
    needless_unknowns,
    passed_budgets,
    unreported_unknowns,
    things_left_behind,
    writes_that_never_ended,
    internal_errors,
    crashed_gateways,
]


def violations(evidence):
    """The cases that each check found, by its name. Empty if every promise held."""
    found = {check.__name__.replace("_", " "): list(check(evidence)) for check in CHECKS}
    return {name: cases for name, cases in found.items() if cases}
