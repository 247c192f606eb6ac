"""The promises, judged by the server's own record. Each check yields the cases that break one."""

import collections

ANSWERED = ("succeeded", "failed")


def repeated_effects(evidence):
    counts = collections.Counter(effect.ref for effect in evidence.effects)
    return (f"{ref} took effect {count} times" for ref, count in counts.items() if count > 1)


def unrecorded_effects(evidence):
    for effect in evidence.effects:
        entry = evidence.entries.get(effect.ref)
        if entry is None or entry.operation != effect.operation:
            yield f"{effect}, but the ledger has {entry}"


def lost_or_changed_outcomes(evidence):
    for told in evidence.told:
        entry = evidence.entries.get(told.ref)
        if told.state in ANSWERED and not (entry and _bears_out(entry, told)):
            yield f"{told}, but the ledger has {entry}"


def _bears_out(entry, told):
    if entry.operation != told.operation:
        return False
    if told.serial is None:  # It was reconciled, which the server's late answer may overrule.
        return entry.state in ANSWERED
    return (entry.state, entry.serial) == (told.state, told.serial)


def false_aborts(evidence):
    """An aborted write may be sent again. Its effect must then come from that later attempt."""
    effects = {effect.ref: effect for effect in evidence.effects}
    for ref, effect in effects.items():
        entry = evidence.entries.get(ref)
        if entry and (entry.sent_at is None or effect.at < entry.sent_at):
            yield f"{effect}, but the ledger has {entry}"
    for told in evidence.told:
        effect = effects.get(told.ref)
        if told.state == "aborted" and effect and effect.at < told.asked_at:
            yield f"{told}, after {effect}"


def false_successes(evidence):
    effects = {effect.ref: effect for effect in evidence.effects}
    for ref, claim in [*evidence.entries.items(), *((told.ref, told) for told in evidence.told)]:
        effect = effects.get(ref)
        if claim.state not in ANSWERED:
            continue
        if not effect or (
            claim.serial and (claim.state, claim.serial) != (effect.state, effect.serial)
        ):
            yield f"{ref} is {claim}, but the record has {effect}"


def needless_unknowns(evidence):
    """Even one that was reconciled later."""
    if not evidence.may_be_unknown:
        claims = [*evidence.entries.values(), *evidence.told]
        yield from (str(claim) for claim in claims if claim.state == "unknown")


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
    things_left_behind,
    writes_that_never_ended,
    internal_errors,
    crashed_gateways,
]


def violations(evidence):
    """The cases that each check found, by its name. Empty if every promise held."""
    found = {check.__name__.replace("_", " "): list(check(evidence)) for check in CHECKS}
    return {name: cases for name, cases in found.items() if cases}
