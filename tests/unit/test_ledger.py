"""The ledger's own machinery, on both databases: grouped commits, migrations and payloads."""

import asyncio
import contextlib
import random
import shutil
import stat

import apsw
import pytest

from onceward.ledger import LedgerError, open_ledger, schema
from onceward.ledger.operations import records
from onceward.ledger.streams import streams
from onceward.protocol.rawjson import encode


def with_ledger(path, use):
    async def main():
        async with contextlib.aclosing(await open_ledger(str(path))) as ledger:
            return await use(ledger)

    return asyncio.run(main())


def add(tx, name):
    tx.run("INSERT INTO secrets VALUES (?1, '')", name)
    return tx


def names(tx):
    return tx.column("SELECT name FROM secrets WHERE name != 'digest' ORDER BY name")


def test_changes_that_arrive_together_share_one_transaction(location):
    async def use(ledger):
        return await asyncio.gather(*(ledger.commit(add, str(n), durable=True) for n in range(50)))

    assert len(set(with_ledger(location, use))) == 1


def test_one_bad_change_does_not_fail_its_batch(location):
    def half_done(tx):
        add(tx, "x")
        add(tx, "a")

    async def use(ledger):
        batch = [
            ledger.commit(add, "a", durable=True),
            ledger.commit(half_done, durable=True),
            ledger.commit(add, "b", durable=True),
        ]
        results = await asyncio.gather(*batch, return_exceptions=True)
        return [isinstance(result, Exception) for result in results], await ledger.read(names)

    assert with_ledger(location, use) == ([False, True, False], ["a", "b"])


def test_a_change_that_nobody_awaits_is_stored_before_the_ledger_closes(location):
    async def use(ledger):
        ledger.defer(add, "a")

    with_ledger(location, use)
    assert with_ledger(location, lambda ledger: ledger.read(names)) == ["a"]


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """Adds a migration, as a later release would."""

    def migrate_with(sql):
        folder = shutil.copytree(schema.MIGRATIONS, tmp_path / "migrations")
        (folder / "999.sql").write_text(sql)
        monkeypatch.setattr(schema, "MIGRATIONS", folder)

    return migrate_with


def test_an_older_ledger_is_migrated_and_keeps_its_secret(location, next_release, monkeypatch):
    async def use(ledger):
        return ledger.database.secret, await ledger.read(names)

    secret, _ = with_ledger(location, use)
    next_release("INSERT INTO secrets VALUES ('migrated', '');")
    assert with_ledger(location, use) == with_ledger(location, use) == (secret, ["migrated"])
    monkeypatch.undo()
    with pytest.raises(LedgerError, match="newer"):
        with_ledger(location, use)


def test_a_migration_that_fails_leaves_the_ledger_as_it_was(location, next_release, monkeypatch):
    with_ledger(location, lambda ledger: ledger.commit(add, "a", durable=True))
    next_release("DELETE FROM secrets WHERE name = 'a'; SELECT no_such_column;")
    with pytest.raises(LedgerError, match="no_such_column"):
        with_ledger(location, None)
    monkeypatch.undo()
    assert with_ledger(location, lambda ledger: ledger.read(names)) == ["a"]


def test_another_programs_database_is_refused_untouched(tmp_path):
    path = tmp_path / "theirs.db"
    with contextlib.closing(apsw.Connection(str(path))) as theirs:
        theirs.execute("CREATE TABLE photos (name)")
    before = path.read_bytes()
    with pytest.raises(LedgerError, match="other program"):
        with_ledger(path, None)
    assert path.read_bytes() == before


def test_every_file_is_for_its_owner_alone(tmp_path):
    async def use(ledger):
        ledger.database.hold(ledger.node)
        await ledger.commit(add, "a", durable=True)
        return [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")]

    modes = with_ledger(tmp_path / "state" / "ledger.db", use)
    assert len(modes) == 6 and not any(mode & 0o077 for mode in modes)


@pytest.mark.parametrize("size", [1, records.PART - 2, records.PART - 1, 3 * records.PART])
def test_a_payload_comes_back_whole_and_is_never_mixed_with_a_later_one(location, size):
    first = encode("é" * (size // 2) + "x" * (size % 2))

    async def use(ledger):
        for body in (first, encode("y" * 4 * records.PART)):
            await ledger.commit(records.add_payload, "id", "result", body)
        return bytes(await ledger.read(records.payload, "id", "result"))

    assert with_ledger(location, use) == first


def test_closing_waits_for_a_change_that_came_during_a_commit(location):
    async def use(ledger):
        ledger.commit(lambda _: ledger.defer(add, "a"), durable=True)

    with_ledger(location, use)
    assert with_ledger(location, lambda ledger: ledger.read(names)) == ["a"]


def test_text_comes_back_as_it_was_and_in_the_order_of_its_bytes(location):
    texts = sorted(["", "\0", "a\0b", "a\1", "a\1\2", "B", "a", "?1 $1 %s '\\", "é", "🙂"])

    async def use(ledger):
        await asyncio.gather(*(ledger.commit(add, text) for text in texts))
        return await ledger.read(names)

    assert with_ledger(location, use) == texts


def test_events_are_added_once_although_their_commit_reported_an_error(location, monkeypatch):
    async def use(ledger):
        write, lies = ledger.database.write, [False, True, False, True]

        async def lying(*arguments, **options):
            result = await write(*arguments, **options)
            if lies and lies.pop():
                raise LedgerError("The connection ended")
            return result

        def append(kind):
            return ledger.commit_with_retry(
                streams.append, "s", [(kind, b"x")], streams.Bounds(10, 10)
            )

        await ledger.commit(streams.create, "s", "session", None, None)
        monkeypatch.setattr(ledger.database, "write", lying)
        kinds = [streams.Kind.MESSAGE, streams.Kind.ANSWER]
        numbers = [await append(kind) for kind in kinds]
        lies.append(True)
        ledger.defer_once(streams.note, "t", None, b"y", streams.Bounds(10, 10))
        await ledger.commit_with_retry(lambda _: None)
        return numbers, [(await ledger.read(streams.read, name, 0))[1] for name in "st"]

    assert with_ledger(location, use) == ([1, 2], [[(1, b"x"), (2, b"x")], [(1, b"y")]])


def test_the_size_falls_as_payloads_go(location):
    async def use(ledger):
        body = random.Random(1).randbytes(3 * 2**20)
        await ledger.commit(records.add_payload, "id", "result", body)
        full = await ledger.database.size()
        await ledger.commit(lambda tx: tx.run("DELETE FROM payloads"))
        return full, await ledger.database.size()

    full, empty = with_ledger(location, use)
    assert empty < 2**20 < 3 * 2**20 <= full < 4 * 2**20
