"""Whether a call is allowed, and whether it needs a person's approval."""

from fnmatch import fnmatchcase

from onceward.core.callers import Caller
from onceward.core.expressions import ExpressionError, Variables
from onceward.core.operation import Effect
from onceward.core.policy import Policy, Rule


def denial(
    policy: Policy, tool: str, effect: Effect, caller: Caller, variables: Variables
) -> str | None:
    """Why the call is refused, or None. A rule that cannot be evaluated refuses it."""

    def matches(rule: Rule) -> bool:
        is_covered = _covers(rule, tool, effect, caller)
        return is_covered and (rule.when is None or rule.when.holds(variables))

    try:
        if rule := next(filter(matches, policy.deny), None):
            return "A deny rule forbids it" + (f": {rule.when.source}" if rule.when else "")
        if not all(any(map(matches, rules)) for rules in policy.allow):
            return "No allow rule permits it"
    except ExpressionError as fault:
        return f"A permission rule could not be evaluated: {fault}"
    return None


def is_always_denied(policy: Policy, tool: str, effect: Effect, caller: Caller) -> bool:
    if any(rule.when is None and _covers(rule, tool, effect, caller) for rule in policy.deny):
        return True
    return not all(
        any(_covers(rule, tool, effect, caller) for rule in rules) for rules in policy.allow
    )


def needs_approval(policy: Policy, variables: Variables) -> bool:
    if isinstance(policy.approve, bool):
        return policy.approve
    try:
        return policy.approve.holds(variables)
    except ExpressionError:
        return True  # When in doubt, ask.


def _covers(rule: Rule, tool: str, effect: Effect, caller: Caller) -> bool:
    is_named = rule.tool == tool or fnmatchcase(tool, rule.tool)
    # A preset may call a write a session's, and that must not lift a rule about writes.
    is_alike = rule.effect in (None, effect, Effect.WRITE if effect is Effect.SESSION else None)
    return is_named and is_alike and caller.matches(rule.principal, rule.scope)
