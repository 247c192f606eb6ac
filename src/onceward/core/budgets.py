"""Budgets over a sliding span, with exact sums. Times are in seconds.

What was spent is kept in a bounded number of slices, so a call's cost does not grow with the calls
before it. A slice is freed a whole span after its last call: a little late, and never early.
"""

import decimal
import math
from decimal import Decimal
from typing import Any

from msgspec import Struct

from onceward.core.expressions import Computed, Expression, ExpressionError, Variables
from onceward.core.text import span

SLICES = 200  # To a span.

_EXACT = decimal.Context(prec=10_000)  # Enough for any sum of the numbers that JSON gives us.


class Budget(Struct, frozen=True):
    """As it is configured."""

    limit: Decimal
    per: float
    amount: Expression | Decimal = Decimal(1)
    by: Expression | None = None
    tools: str = "*"  # The name or glob of the table that has it. All its tools share it.


class Claim(Struct, frozen=True):
    """What one call would spend of one budget."""

    account: str  # A digest of the budget, and of the value of its `by`.
    budget: Budget
    by: str | None
    amount: Decimal


class Slice(Struct, array_like=True):
    first: float
    last: float
    amount: Decimal


class Account(Struct):
    """What has been spent of one budget, for one value of its `by`."""

    id: str
    server: str
    tools: str
    by: str | None
    limit: Decimal
    per: float
    slices: list[Slice] = []
    spent: Decimal = Decimal(0)
    wanted: Decimal | None = None  # By the latest call that did not fit.
    reported_at: float | None = None  # When it was last reported as spent.
    clock: str = ""  # Its times go by this steady clock, so a step of the wall clock frees nothing.
    clock_offset: float = 0.0

    @property
    def left(self) -> Decimal:
        return max(_EXACT.subtract(self.limit, self.spent), Decimal(0))

    @property
    def is_spent(self) -> bool:
        """Nothing is left, or too little for a call that it has refused."""
        is_short = self.wanted is not None and self.left < self.wanted <= self.limit
        return is_short or (self.left == 0 and bool(self.slices))

    def expire(self, now: float) -> None:
        while self.slices and self.slices[0].last + self.per <= now:
            self.spent = _EXACT.subtract(self.spent, self.slices.pop(0).amount)

    def add(self, amount: Decimal, now: float) -> None:
        self.spent, latest = _EXACT.add(self.spent, amount), self.slices and self.slices[-1]
        if latest and now - latest.first < self.per / SLICES:
            latest.last, latest.amount = max(latest.last, now), _EXACT.add(latest.amount, amount)
        else:
            self.slices.append(Slice(now, now, amount))

    def give_back(self, amount: Decimal, spent_at: float) -> None:
        """Nothing is given back twice: its slice may have expired."""
        for each in reversed(self.slices):
            if each.first <= spent_at <= each.last and each.amount >= amount:
                each.amount = _EXACT.subtract(each.amount, amount)
                self.spent = _EXACT.subtract(self.spent, amount)
                return

    def fits_in(self, amount: Decimal, now: float) -> float | None:
        """How long until this much is left. None if that is more than the limit."""
        spent = self.spent
        for each in self.slices:
            spent = _EXACT.subtract(spent, each.amount)
            if each.amount and _EXACT.add(spent, amount) <= self.limit:
                return each.last + self.per - now
        return None

    def refusal(self, amount: Decimal, now: float) -> str:
        said = (
            f"It would spend {plain(amount)} of a budget of {plain(self.limit)} in "
            f"{span(self.per)}, of which {plain(self.left)} is left"
        )
        wait = self.fits_in(amount, now)
        return f"{said}. " + ("It can never fit" if wait is None else f"It fits in {span(wait)}")


def plain(number: Decimal) -> str:
    return f"{number.normalize(_EXACT):f}"


def as_amount(value: Any) -> Decimal:
    """A fraction counts as it is written, so ten times 0.1 is 1. Raises ValueError."""
    if type(value) is float and math.isfinite(value):
        value = Decimal(repr(value))
    if type(value) not in (int, Decimal) or not Decimal(value).is_finite():
        raise ValueError("it is no number")
    if value < 0:
        raise ValueError("it is negative")
    return Decimal(value)


def amount_of(budget: Budget, variables: Variables) -> Decimal:
    """Raises ValueError."""
    if isinstance(expression := budget.amount, Decimal):
        return expression
    try:
        value = expression.evaluate(variables)
        # A function's Decimal has come through JSON, as text.
        is_decimal = isinstance(expression, Computed) and isinstance(value, str)
        return as_amount(_EXACT.create_decimal(value) if is_decimal else value)
    except ExpressionError as fault:
        raise ValueError(str(fault)) from None
    except (ValueError, decimal.InvalidOperation) as fault:
        cause = fault if isinstance(fault, ValueError) else "it is no number"
        raise ValueError(f"`{expression.source}`: {cause}") from None
