"""`onceward ledger erase`."""

from msgspec import Raw

from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import actor, ledger_at
from onceward.cli.ui import output
from onceward.cli.ui.asking import agrees
from onceward.cli.ui.wording import counted
from onceward.core.matching import Phrase
from onceward.core.text import one_line, timestamp
from onceward.ledger.admin import erasing
from onceward.ledger.admin.erasing import Found, Order
from onceward.protocol.rawjson import plain

_KINDS = {
    "operations": "operation",
    "plan_runs": "plan run",
    "agent_runs": "agent run",
    "stream_events": "stream event",
    "notifications": "notification",
    "budgets": "budget's label",
}
_POSTGRES = (
    "PostgreSQL keeps the old rows until it vacuums them, and their bytes until `VACUUM FULL`. "
    "Its write-ahead log, replicas and backups keep them for as long as they are kept"
)


async def erase(
    location: str | None, phrase: Phrase, *, dry_run: bool, yes: bool, as_json: bool
) -> Exit:
    async with ledger_at(location) as ledger:
        if not (dry_run or yes):
            found = await erasing.erase(ledger, Order(phrase, actor(), True))
            if not agrees(f"Erase {_amount(found.counts)}, for good?"):
                raise Failure("Nothing was erased. To erase without being asked, give --yes")
        found = await erasing.erase(ledger, Order(phrase, actor(), dry_run))
        if not dry_run:
            is_scrubbed = await ledger.database.scrub()
            output.remark("Earlier backups and exports still have it" if is_scrubbed else _POSTGRES)
    _report(found, dry_run, as_json)
    return Exit.NEEDS_DECISION if found.left and not dry_run else Exit.OK


def _amount(counts: dict[str, int]) -> str:
    parts = [counted(counts[kind], noun) for kind, noun in _KINDS.items() if counts.get(kind)]
    return ", ".join(parts) or "nothing"


def _report(found: Found, dry_run: bool, as_json: bool) -> None:
    if as_json:
        counts = {kind: found.counts[kind] for kind in (*_KINDS, "keys")}
        left = [{"kind": kind, "id": subject} for kind, subject in found.left]
        return output.write_json({"dry_run": dry_run, **counts, "left": left})
    lines = [f"{'Would erase' if dry_run else 'Erased'} {_amount(found.counts)}"]
    if keys := found.counts["keys"]:
        lines.append(f"The text stays in {counted(keys, 'key')}, so that nothing runs again")
    if found.left:
        lines.append("These are not settled, and are left. Settle them, and run this again:")
    lines += [f"  {kind} {subject}" for kind, subject in found.left]
    return output.write("".join(f"{line}\n" for line in lines))


async def list_erasures(location: str | None, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        for at, person, counts in await ledger.read(erasing.erasures):
            if as_json:
                output.write_json({"at": timestamp(at), "actor": person, "counts": Raw(counts)})
            else:
                output.write(
                    f"{timestamp(at)}  {one_line(person)}: {_amount(plain(Raw(counts)))}\n"
                )
    return Exit.OK
