"""Spends budgets in the admitting transaction, so that they hold across nodes and restarts.

A commit reads an account once and writes it once, however many of its calls spend from it.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import partial

import msgspec
from msgspec import Raw, structs

from onceward.core.budgets import Account, Claim, plain
from onceward.core.needs import Need
from onceward.core.operation import Code, Operation, State, Transition
from onceward.core.text import timestamp
from onceward.ledger import alerts
from onceward.ledger.database import Tx
from onceward.protocol.rawjson import Fields, encode

KEEP_EMPTY_FOR = 30 * alerts.DAY  # A budget without `by` is still shown while nothing is spent.

Spending = list[tuple[str, float, Decimal]]  # The account, the time and the amount.

_ACCOUNT, _SPENDING = msgspec.json.Decoder(Account), msgspec.json.Decoder(Spending)


def spend(tx: Tx, call: Operation, claims: Sequence[Claim]) -> Operation | Transition:
    """Gives the call with what it has spent, or its refusal. It spends of all or of none."""
    accounts = [_open(tx, call.server, claim) for claim in claims]
    for account, claim in zip(accounts, claims, strict=True):
        if claim.amount > account.left:
            if claim.amount <= account.limit:  # A larger one says nothing of what is left.
                account.wanted = claim.amount
                _report(tx, account)
            reason = account.refusal(claim.amount, _now(tx, account))
            return Transition(State.ABORTED, reason, Code.BUDGET_EXCEEDED)
    return _take(tx, call, zip(accounts, [claim.amount for claim in claims], strict=True))


def give_back(tx: Tx, operation: Operation) -> None:
    for account_id, spent_at, amount in _SPENDING.decode(operation.spent or "[]"):
        if account := _load(tx, account_id):
            account.give_back(amount, spent_at)


def spend_anew(tx: Tx, operation: Operation) -> tuple[Operation, str | None]:
    """Moves what a call has spent to now, as it is approved. Also gives why it no longer fits.

    Its amount would otherwise be freed a span after it was admitted, however late it was paid.
    """
    if not operation.spent:
        return operation, None
    give_back(tx, operation)
    spent = ((_load(tx, name), amount) for name, _, amount in _SPENDING.decode(operation.spent))
    shares = [(account, amount) for account, amount in spent if account]
    for account, amount in shares:
        if amount > account.left:
            return structs.replace(operation, spent=None), account.refusal(
                amount, _now(tx, account)
            )
    return _take(tx, operation, shares), None


def _take(tx: Tx, call: Operation, shares: Iterable[tuple[Account, Decimal]]) -> Operation:
    spending: Spending = []
    for account, amount in shares:
        account.add(amount, now := _now(tx, account))
        spending.append((account.id, now, amount))
        if account.spent >= account.limit:
            _report(tx, account)
    return structs.replace(call, spent=encode(spending).decode())


def spend_again(tx: Tx, operation: Operation) -> None:
    """For a write that happened after all, although its share was given back or lost."""
    for account_id, _, amount in _SPENDING.decode(operation.spent or "[]"):
        if account := _load(tx, account_id):
            account.add(amount, _now(tx, account))


def _open(tx: Tx, server: str, claim: Claim) -> Account:
    budget = claim.budget
    account = _load(tx, claim.account) or _keep(
        tx, Account(claim.account, server, budget.tools, claim.by, budget.limit, budget.per, [])
    )
    account.limit = budget.limit
    return account


def _load(tx: Tx, account_id: str) -> Account | None:
    if kept := tx.unwritten.get(account_id):
        account: Account = kept.args[1]
        return account
    row = tx.row("SELECT account FROM budgets WHERE id = ?1", account_id)
    return _keep(tx, _ACCOUNT.decode(row[0])) if row else None


def _keep(tx: Tx, account: Account) -> Account:
    tx.unwritten[account.id] = partial(_write, tx, _as_of_now(tx, account))
    return account


def _as_of_now(tx: Tx, account: Account) -> Account:
    if account.clock != tx.moment.clock:  # After a reboot, only the wall clock can tell.
        account.clock, account.clock_offset = tx.moment.clock, tx.now - tx.moment.uptime
    account.expire(_now(tx, account))
    return account


def _now(tx: Tx, account: Account) -> float:
    return tx.moment.uptime + account.clock_offset


def _write(tx: Tx, account: Account) -> None:
    tx.run(
        """INSERT INTO budgets VALUES (?1, ?2, ?3, ?4)
           ON CONFLICT (id) DO UPDATE SET account = ?2, used_at = ?3, is_short = ?4""",
        *(account.id, encode(account).decode(), tx.now, account.is_spent),
    )


def _report(tx: Tx, account: Account) -> None:
    """Once in a span, or once a day if that is longer, however many calls it refuses."""
    now, reported_at = _now(tx, account), account.reported_at
    if reported_at is None or now - reported_at >= min(account.per, alerts.DAY):
        account.reported_at = now
        alerts.add(tx, Need.BUDGET_SPENT, account.id, as_fields(tx, account))


def accounts(tx: Tx, limit: int) -> list[Account]:
    """Those that were spent when they were last used come first, and then the latest."""
    sql = "SELECT account FROM budgets ORDER BY is_short DESC, used_at DESC LIMIT ?1"
    return [_as_of_now(tx, _ACCOUNT.decode(stored)) for stored in tx.column(sql, limit)]


def as_fields(tx: Tx, account: Account) -> Fields:
    oldest = next((each for each in account.slices if each.amount), None)
    more_in = oldest and oldest.last + account.per - _now(tx, account)
    amounts = {"limit": account.limit, "spent": account.spent, "left": account.left}
    return {
        "id": account.id,
        "server": account.server,
        "tools": account.tools,
        "by": account.by,
        **{name: Raw(plain(amount)) for name, amount in amounts.items()},
        "per": account.per,
        "is_spent": account.is_spent,
        "more_at": timestamp(tx.now + more_in) if more_in else None,
    }


def expire(tx: Tx, before: float, position: int) -> int | None:
    """A retention step: forgets accounts of which nothing is spent. `position` is an offset."""
    sql = "SELECT account, used_at FROM budgets ORDER BY id LIMIT 200 OFFSET ?1"
    rows = tx.rows(sql, position)
    for stored, used_at in rows:
        account = _as_of_now(tx, _ACCOUNT.decode(stored))
        is_shown = account.by is None and used_at > tx.now - KEEP_EMPTY_FOR
        if account.slices or is_shown or account.id in tx.unwritten:
            position += 1
        else:
            tx.run("DELETE FROM budgets WHERE id = ?1", account.id)
    return position if len(rows) == 200 else None
