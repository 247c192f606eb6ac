"""Bounds on how many calls run, wait and arrive, shared fairly between callers."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

from msgspec import Struct

from onceward.core.callers import LOCAL_USER, Caller
from onceward.core.policy import CallerRate, Limits, Rate

RESERVATION = 1.0  # How long a turn is kept for a refused caller, past the time it was told.


class RateWindow:
    """At most `calls` in any span of `per` seconds. Refused callers go before heavy ones."""

    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._taken: deque[tuple[float, str]] = deque()
        self._held: dict[str, int] = {}
        self._owed: dict[str, float] = {}

    @property
    def spent(self) -> int:
        return len(self._taken)

    def at(self, rate: Rate) -> "RateWindow":
        """Goes on at another rate, against which the calls so far count."""
        self._rate = rate
        return self

    def wait_for(self, caller: str, now: float) -> float:
        """How long the caller must wait: 0 if it may go now."""
        while self._taken and self._taken[0][0] <= now - self._rate.per:
            self._forget(self._taken.popleft()[1])
        self._owed = {owed: until for owed, until in self._owed.items() if until > now}
        line = list(self._owed)
        ahead = line.index(caller) if caller in line else len(line)
        if len(self._taken) + ahead < self._rate.calls:
            return 0
        excess = max(len(self._taken) - self._rate.calls, 0)  # The rate may have been lowered.
        wait = self._taken[excess][0] + self._rate.per - now if self._taken else RESERVATION
        if caller not in self._held and (caller in line or len(line) < self._rate.calls):
            self._owed[caller] = now + wait + RESERVATION
        return wait

    def take(self, caller: str, now: float) -> None:
        self._taken.append((now, caller))
        self._held[caller] = self._held.get(caller, 0) + 1
        self._owed.pop(caller, None)

    def refund(self, caller: str, taken_at: float) -> None:
        if (taken_at, caller) in self._taken:
            self._taken.remove((taken_at, caller))
            self._forget(caller)

    def is_unused(self, now: float) -> bool:
        return not self._taken or self._taken[-1][0] <= now - self._rate.per

    def _forget(self, caller: str) -> None:
        self._held[caller] -= 1
        if not self._held[caller]:
            del self._held[caller]


class CallerRates:
    """A window for each principal, under the first rule that picks it out."""

    def __init__(self, rules: Sequence[CallerRate]) -> None:
        self._rules = rules
        self._windows: dict[tuple[CallerRate, str], RateWindow] = {}
        self._earlier: dict[str, RateWindow] = {}  # From before the rules changed, by principal.
        self._sweep_at = 64

    def under(self, rules: Sequence[CallerRate]) -> "CallerRates":
        """Goes on under other rules. A principal's calls count under whichever now applies."""
        if rules != self._rules:
            by_use = sorted(self._windows.items(), key=lambda item: item[1].spent)
            self._earlier |= {principal: window for (_, principal), window in by_use}
            self._rules, self._windows = rules, {}
        return self

    def window(self, caller: Caller, now: float) -> RateWindow | None:
        rule = next((r for r in self._rules if caller.matches(r.principal, r.scope)), None)
        if rule is None:
            return None
        if len(self._windows) >= self._sweep_at:
            self._windows = {k: w for k, w in self._windows.items() if not w.is_unused(now)}
            self._earlier = {p: w for p, w in self._earlier.items() if not w.is_unused(now)}
            self._sweep_at = 2 * len(self._windows) + 64
        if (key := (rule, caller.principal)) not in self._windows:
            earlier = self._earlier.pop(caller.principal, None)
            self._windows[key] = earlier.at(rule.rate) if earlier else RateWindow(rule.rate)
        return self._windows[key]


class _Lines:
    """One line for each caller."""

    def __init__(self) -> None:
        self.by_caller: OrderedDict[str, OrderedDict[Permit, None]] = OrderedDict()
        self.size = 0

    def add(self, permit: "Permit") -> None:
        line = self.by_caller.setdefault(permit.caller, OrderedDict())
        self.size += permit not in line
        line[permit] = None

    def discard(self, permit: "Permit") -> None:
        if (line := self.by_caller.get(permit.caller)) and permit in line:
            del line[permit]
            self.size -= 1
            if not line:
                del self.by_caller[permit.caller]

    def take_turn(self) -> "Permit":
        """The callers take turns, and each one's calls keep their order."""
        caller, line = next(iter(self.by_caller.items()))
        self.by_caller.move_to_end(caller)
        permit = next(iter(line))
        self.discard(permit)
        return permit


class Limiter:
    """The limits of one server, of one tool, or of the whole gateway."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name = name
        self.rate: RateWindow | None = None
        self.caller_rates: CallerRates | None = None
        self.running = 0
        self.queued = _Lines()  # All that were admitted and do not run, whatever they wait for.
        self.ready = _Lines()  # Those that wait only for a slot here.
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        """The calls that run, wait or were counted stay so, even beyond a lower limit."""
        self.limits, rate, rules = limits, limits.rate, limits.caller_rate
        self.slots = math.inf if limits.max_running is None else limits.max_running
        self.rate = (self.rate or RateWindow(rate)).at(rate) if rate else None
        self.caller_rates = (
            (self.caller_rates or CallerRates(rules)).under(rules) if rules else None
        )
        while self.ready.size and self.has_slot:
            self.ready.take_turn().ask_for_slots()

    @property
    def has_slot(self) -> bool:
        return self.running < self.slots

    @property
    def is_full(self) -> bool:
        return self.limits.max_queued is not None and self.queued.size >= self.limits.max_queued

    def one_to_evict(self, caller: str) -> "Permit | None":
        """In a full queue, a caller with fewer permits takes the newest of the one with most."""
        longest = max(self.queued.by_caller.values(), key=len, default=OrderedDict())
        is_fair = len(longest) > len(self.queued.by_caller.get(caller, ())) + 1
        return next(reversed(longest)) if is_fair else None


class Permit(Struct, eq=False):
    """One call's standing at its limiters."""

    limiters: Sequence[Limiter]
    caller: str
    on_running: Callable[[], None] | None = None
    on_evicted: Callable[[], None] | None = None
    refused_by: Limiter | None = None
    _paid: Sequence[RateWindow] = ()
    _paid_at: float = 0.0
    _slots: int = 0  # It holds one at each of this many limiters, counted from the first.

    @property
    def is_running(self) -> bool:
        return self._slots == len(self.limiters)

    def take_rate(self, now: float, who: Caller = LOCAL_USER) -> tuple[str, float] | None:
        """Whose rate is spent, with the time to wait, or None."""
        # The caller's own go first, or a turn at a shared one is kept for a call that cannot come.
        windows = [
            (f"{who.principal} on {limiter.name}", window)
            for limiter in self.limiters
            if limiter.caller_rates and (window := limiter.caller_rates.window(who, now))
        ]
        windows += [(limiter.name, limiter.rate) for limiter in self.limiters if limiter.rate]
        for name, window in windows:
            if wait := window.wait_for(self.caller, now):
                # Rounded up to what a message shows, or a punctual caller is refused again.
                return name, math.ceil(wait) if wait > 10 else math.ceil(10 * wait) / 10
        self._paid, self._paid_at = [window for _, window in windows], now
        for window in self._paid:
            window.take(self.caller, now)
        return None

    def refund_rate(self) -> None:
        for window in self._paid:
            window.refund(self.caller, self._paid_at)

    def start_now(self) -> bool:
        """Takes a slot at every limiter, or at none."""
        for limiter in self.limiters:
            if limiter.running >= limiter.slots:
                return False
        for limiter in self.limiters:
            limiter.running += 1
        self._slots = len(self.limiters)
        return True

    def reserve(self) -> bool:
        """Like `queue`, but evicts nobody: the call may yet turn out to be a repeat."""
        full = [limiter for limiter in self.limiters if limiter.is_full]
        self.refused_by = next(
            (limiter for limiter in full if not limiter.one_to_evict(self.caller)), None
        )
        return self.refused_by is None and (bool(full) or self.queue())

    def queue(self) -> bool:
        """Waits without a slot. False, with `refused_by` set, if a queue is full."""
        if self.refused_by or self in self.limiters[0].queued.by_caller.get(self.caller, ()):
            return self.refused_by is None
        self.leave()
        for limiter in (limiter for limiter in self.limiters if limiter.is_full):
            if (other := limiter.one_to_evict(self.caller)) is None:
                self.refused_by = limiter
                return False
            other.evict(limiter)
        for limiter in self.limiters:
            limiter.queued.add(self)
        return True

    def ask_for_slots(self) -> None:
        while not self.is_running:
            limiter = self.limiters[self._slots]
            if not limiter.has_slot:
                return limiter.ready.add(self)
            limiter.running += 1
            self._slots += 1
        for limiter in self.limiters:
            limiter.queued.discard(self)
        return self.on_running() if self.on_running else None

    def add_first(self, limiter: Limiter) -> None:
        """Counts at a tool's limiter that was set up after the call came."""
        if self.is_running:
            limiter.running += 1
            self.limiters, self._slots = (limiter, *self.limiters), self._slots + 1
            return
        first = self.limiters[0]
        was_ready = self in first.ready.by_caller.get(self.caller, ())
        if self in first.queued.by_caller.get(self.caller, ()):
            limiter.queued.add(self)
        first.ready.discard(self)
        self.limiters = limiter, *self.limiters
        if was_ready:
            self.ask_for_slots()

    def evict(self, limiter: Limiter) -> None:
        self.refused_by = limiter
        self.leave()
        if self.on_evicted:
            self.on_evicted()

    def leave(self) -> None:
        held, self._slots = self.limiters[: self._slots], 0
        for limiter in () if len(held) == len(self.limiters) else self.limiters:  # Unless it ran.
            limiter.queued.discard(self)
            limiter.ready.discard(self)
        for limiter in held:
            limiter.running -= 1
            if limiter.ready.size and limiter.has_slot:
                limiter.ready.take_turn().ask_for_slots()
