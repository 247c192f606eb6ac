"""A decorated function has the promises of any tool. Effects are counted by the function itself."""

import asyncio
import contextvars
import dataclasses
import datetime
import decimal
import inspect
import sqlite3
import subprocess
import sys
import textwrap
import threading
import urllib.error

import httpx2
import pydantic
import pytest
from waiting import until

import onceward
from onceward import NotDone, NotRun, OutcomeUnknown, ResultLost, ToolError, UsageError

PROGRAM = """
import os, sys, onceward

with onceward.BlockingGateway() as gateway:

    @gateway.tool
    def refund(charge: str, fault: str = "") -> dict:
        with open("books", "a") as books:
            print(charge, onceward.current_operation().id, file=books)
        if fault == "crash":
            os._exit(9)
        if fault == "timeout":
            raise TimeoutError
        return {"refunded": charge}

    try:
        with gateway.conversation("ticket-7"):
            print([refund("ch_1", sys.argv[1]) for _ in range(2)])
    except onceward.OncewardError as error:
        print(type(error).__name__)
"""


@dataclasses.dataclass
class Charge:
    id: str
    amount: decimal.Decimal


class Receipt(pydantic.BaseModel):
    charge: Charge
    at: datetime.date


@pytest.fixture
def gateway(home):
    with onceward.BlockingGateway() as gateway:
        yield gateway


def run_program(rig, fault):
    said = rig.run([sys.executable, "-c", PROGRAM, fault]).stdout.strip()
    return said, (rig.home / "books").read_text().split()[1::2]


def states(rig):
    return [operation["state"] for operation in rig.operations()]


def twice(gateway, call):
    """Runs a conversation, and then runs it again."""
    outcomes = []
    for _ in range(2):
        with gateway.conversation("ticket-7"):
            try:
                outcomes.append(call())
            except Exception as error:
                outcomes.append(error)
    return outcomes


# Conversations


@pytest.mark.parametrize(
    "database", [pytest.param("sqlite"), pytest.param("postgres", marks=pytest.mark.postgres)]
)
def test_a_program_that_is_run_again_repeats_no_function(home, database):
    first = run_program(home, "")
    ids = [operation["id"] for operation in home.operations()]
    assert first == run_program(home, "") == (str([{"refunded": "ch_1"}] * 2), ids)
    assert len(ids) == 2


@pytest.mark.parametrize("fault", ["crash", "timeout"])
def test_a_function_that_may_have_worked_is_not_run_again(rig, fault):
    rig.config.unlink()
    run_program(rig, fault)
    said, effects = run_program(rig, fault)
    assert (said, len(effects)) == ("OutcomeUnknown", 1)


def test_a_function_that_did_nothing_runs_again_under_its_key(home, gateway):
    runs = []

    @gateway.tool
    def refund(charge: str):
        runs.append(onceward.current_operation())
        if len(runs) == 1:
            raise NotDone("The card was declined")

    with gateway.conversation("ticket-7"):
        with pytest.raises(NotDone, match="declined") as raised:
            refund("ch_1")
        assert states(home) == ["aborted"]
        refund("ch_1")
    assert runs[0] == runs[1] and raised.value.operation == runs[0].id


def test_an_exception_is_the_callers_own_and_its_replay_is_a_tool_error(home, gateway):
    runs = []

    @gateway.tool
    def refund(charge: str):
        runs.append(charge)
        raise KeyError(charge)

    first, replay = twice(gateway, lambda: refund("ch_1"))
    assert (type(first), type(replay), str(replay)) == (KeyError, ToolError, "KeyError: 'ch_1'")
    assert (runs, states(home)) == (["ch_1"], ["failed"])


def wrapped(error):
    try:
        raise error
    except Exception:
        try:
            raise RuntimeError("The refund failed") from None
        except RuntimeError as outer:
            return outer


def status_error(status):
    response = httpx2.Response(status, request=httpx2.Request("POST", "http://127.0.0.1/"))
    return httpx2.HTTPStatusError("", request=response.request, response=response)


def test_only_a_timeout_or_a_lost_connection_leaves_the_outcome_open(home, gateway):
    errors = [
        (ConnectionResetError(), "unknown"),
        (httpx2.ReadTimeout(""), "unknown"),
        (httpx2.RemoteProtocolError(""), "unknown"),
        (subprocess.TimeoutExpired("pay", 1), "unknown"),
        (wrapped(TimeoutError()), "unknown"),
        (ExceptionGroup("", [ValueError(), TimeoutError()]), "unknown"),
        (status_error(504), "unknown"),
        (status_error(402), "failed"),
        (urllib.error.HTTPError("", 404, "", {}, None), "failed"),
        (ValueError("timeout must be positive"), "failed"),
        (sqlite3.OperationalError("server closed the connection unexpectedly"), "unknown"),
        (sqlite3.OperationalError("no such table: refunds"), "failed"),
    ]

    @gateway.tool
    def refund(number: int):
        raise errors[number][0]

    for number, (error, state) in enumerate(errors):
        with pytest.raises(OutcomeUnknown if state == "unknown" else type(error)):
            refund(number)
    assert states(home) == [state for _, state in errors]


def test_a_caller_that_timed_out_finds_its_write_and_equal_parallel_calls_are_two(home):
    async def main():
        async with onceward.Gateway() as gateway:
            runs, release = [], asyncio.Event()

            @gateway.tool
            async def refund(charge: str) -> int:
                runs.append(number := len(runs))
                await release.wait()
                return number

            with gateway.conversation("ticket-7"):
                first = asyncio.create_task(refund("ch_1"))
                while not runs:
                    await asyncio.sleep(0.01)
                first.cancel()
                await asyncio.wait([first])
                both = asyncio.gather(refund("ch_1"), refund("ch_1"))
                release.set()
                return await both, runs

    assert asyncio.run(main()) == ([0, 1], [0, 1])


def test_of_two_parallel_calls_the_lost_one_is_what_a_retry_finds(home):
    async def main():
        async with onceward.Gateway() as gateway:
            runs = []

            @gateway.tool
            async def refund(charge: str):
                runs.append(charge)
                if len(runs) == 1:
                    raise TimeoutError

            with gateway.conversation("ticket-7"):
                await asyncio.gather(refund("ch_1"), refund("ch_1"), return_exceptions=True)
                with pytest.raises(OutcomeUnknown):
                    await refund("ch_1")
            return runs

    assert len(asyncio.run(main())) == 2


def test_a_conversation_also_gives_keys_to_a_servers_writes_but_not_to_reads(rig, monkeypatch):
    monkeypatch.chdir(rig.home)
    with onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway:
        for _ in range(2):
            with gateway.conversation("ticket-7"):
                for tool in ("receipt", "pay", "pay"):
                    gateway.call(tool, {"ref": "a"})
    assert (rig.effects(), len(rig.calls("receipt"))) == (["a", "a"], 2)


def test_a_key_is_the_same_however_the_call_is_written(gateway):
    runs = []

    def define(with_note):
        def refund(charge: str, tags: set[str]):
            runs.append(charge)

        def newer(charge: str, tags: set[str], note: str = ""):
            runs.append(charge)

        newer.__qualname__ = refund.__qualname__
        return gateway.tool(name="refund")(newer if with_note else refund)

    with gateway.conversation("ticket-7"):
        define(False)("ch_1", {"a", "b", "c"})
    with gateway.conversation("ticket-7"):
        define(True)(tags={"c", "b", "a"}, charge="ch_1", note="")
    assert runs == ["ch_1"]


def test_identity_makes_calls_the_same_and_the_ledger_shows_the_one_that_ran(home, gateway):
    runs = []

    @gateway.tool(identity="charge")
    def refund(charge: str, reason: str) -> str:
        if reason == "none":
            raise NotDone("Give a reason")
        runs.append(reason)
        return reason

    with gateway.conversation("ticket-7"), pytest.raises(NotDone):
        refund("ch_1", "none")
    reasons = iter(["late", "broken"])
    assert twice(gateway, lambda: refund("ch_1", next(reasons))) == ["late", "late"]
    assert [it["arguments"]["reason"] for it in home.operations()] == runs == ["late"]


def test_a_function_may_call_another_under_the_same_lock_and_its_resend_replays_that(gateway):
    notes, tries = [], []

    @gateway.tool(locks="charge:{{ args.charge }}")
    def note(charge: str):
        notes.append(charge)

    @gateway.tool(locks="charge:{{ args.charge }}", effect="idempotent")
    def close(charge: str):
        note(charge)
        tries.append(charge)
        if len(tries) == 1:
            raise TimeoutError

    close("ch_1")
    assert (len(tries), len(notes)) == (2, 1)


# Values


def test_it_looks_like_the_function_that_it_was(gateway):
    async def refund(charge: Charge, *, note: str = "") -> Receipt:
        """Pays a charge back."""

    tool = gateway.tool(refund)
    assert inspect.iscoroutinefunction(tool) and inspect.signature(tool) == inspect.signature(
        refund
    )
    (listed,) = gateway.tools()
    assert (tool.__doc__, listed.description) == ("Pays a charge back.",) * 2
    assert (listed.name, listed.input_schema["required"]) == ("refund", ["charge"])


def test_a_type_checker_sees_through_it(tmp_path):
    program = """
        import onceward
        gateway = onceward.Gateway()
        @gateway.tool
        def bare(amount: int) -> str: return ""
        @gateway.tool(approve=True)
        async def with_settings(amount: int) -> str: return ""
        bare("1")
        _ = with_settings("1")
    """
    (file := tmp_path / "program.py").write_text(textwrap.dedent(program))
    command = [sys.executable, "-m", "ty", "check", "--python", sys.prefix, str(file)]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert said.count("error[invalid-argument-type]") == said.count("error[") == 2


CHARGE = Charge("ch_1", decimal.Decimal("0.10"))
RECEIPT = Receipt(charge=CHARGE, at=datetime.date(2026, 1, 2))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Receipt, RECEIPT),
        (list[Charge], [CHARGE]),
        (tuple[int, str], (1, "a")),
        (inspect.Parameter.empty, CHARGE),
        (inspect.Parameter.empty, "5"),
        (inspect.Parameter.empty, {"result": 5}),
        (inspect.Parameter.empty, [2**80, None]),
        (None, None),
    ],
)
def test_a_replay_gives_the_same_value_of_the_same_type(gateway, kind, value):
    runs = []

    def refund(charge: Charge):
        runs.append(charge)
        return value

    if kind is not inspect.Parameter.empty:
        refund.__annotations__["return"] = kind
    refund = gateway.tool(refund)
    first, replay = twice(gateway, lambda: refund(CHARGE))
    assert first is value and replay == value and type(replay) is type(value)
    assert len(runs) == 1 and runs[0] is CHARGE


@pytest.mark.parametrize(
    "value",
    [object(), float("nan"), iter([1]), b"\xff", "\ud800", pydantic.SecretStr("s"), {(1, 2): 3}],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_cannot_be_stored_is_refused_or_lost_but_never_run_twice(gateway, value):
    runs = []

    @gateway.tool
    def refund(charge):
        runs.append(charge)
        return value

    with pytest.raises(UsageError, match="its argument `charge` cannot be stored"):
        refund(value)
    assert runs == []
    with gateway.conversation("ticket-7"):
        for _ in range(2):
            with pytest.raises(ResultLost, match="cannot be stored"):
                refund("in a conversation")
    for _ in range(2):
        with pytest.raises(ResultLost):
            refund("outside one")
    assert runs == ["in a conversation", "outside one"]


def test_an_unstored_parameter_is_passed_on_and_a_redacted_one_is_masked(home, gateway):
    @gateway.tool(unstored=["client"], redact=["card"])
    def refund(client, card: str):
        client.append(card)

    refund(client := [], "4242")
    assert (client, home.operations()[0]["arguments"]) == (["4242"], {"card": "[redacted]"})


# Where it runs


def test_a_blocking_function_has_its_callers_thread_and_context(gateway):
    user, books = contextvars.ContextVar("user"), sqlite3.connect(":memory:")

    @gateway.tool
    def refund():
        return [user.get(), books.execute("SELECT 1").fetchone()[0]]

    user.set("ada")
    assert refund() == ["ada", 1]


def test_an_async_function_runs_on_its_callers_loop_under_a_blocking_gateway(gateway):
    @gateway.tool
    async def refund():
        return id(asyncio.get_running_loop())

    async def main():
        return await refund() == id(asyncio.get_running_loop())

    assert asyncio.run(main())


def test_a_function_may_be_decorated_first_and_must_not_block_the_loop(home):
    gateway = onceward.Gateway()

    @gateway.tool
    def refund():
        return "done"

    async def main():
        async with gateway:
            with pytest.raises(UsageError, match="to_thread"):
                refund()
            return await asyncio.to_thread(refund)

    with pytest.raises(UsageError, match="not open"):
        refund()
    assert asyncio.run(main()) == "done"


def test_a_thread_past_its_deadline_is_not_taken_to_have_ended(home, gateway):
    release, runs = threading.Event(), []

    # The rule would say "not done" at once, and the retry would then run it again.
    @gateway.tool(deadline=0.2, locks="books", reconcile=lambda: False, settle=0.01)
    def refund(charge: str) -> str:
        release.wait()
        runs.append(charge)
        return "late"

    @gateway.tool(deadline=0.2, locks="books")
    def other():
        runs.append("other")

    try:
        assert [type(it) for it in twice(gateway, lambda: refund("ch_1"))] == [OutcomeUnknown] * 2
        with pytest.raises(NotRun, match="DEADLINE_EXCEEDED"):
            other()
        assert states(home) == ["running", "aborted"]
    finally:
        release.set()
    home.reaches("succeeded", "refund")
    assert twice(gateway, lambda: refund("ch_1")) == ["late", "late"] and runs == ["ch_1"]


def test_closing_waits_for_a_thread_and_stores_its_result(home):
    release = threading.Event()
    with onceward.BlockingGateway() as gateway:

        @gateway.tool(deadline=0.1)
        def refund():
            release.wait()

        with pytest.raises(OutcomeUnknown):
            refund()
        threading.Timer(0.3, release.set).start()
    assert states(home) == ["succeeded"]


def test_an_async_function_is_cancelled_at_its_deadline_and_is_unknown(home):
    async def main():
        async with onceward.Gateway() as gateway:

            @gateway.tool(deadline=0.1)
            async def refund():
                await asyncio.Event().wait()

            with pytest.raises(OutcomeUnknown, match="deadline"):
                await refund()

    asyncio.run(main())
    assert states(home) == ["unknown"]


def test_ctrl_c_in_a_function_reaches_the_program_and_leaves_it_unknown(home, gateway):
    runs = []

    @gateway.tool(effect="idempotent")
    def refund():
        runs.append(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        refund()
    home.reaches("unknown", "refund")
    assert runs == [1]


# Settings


def test_a_reconcile_function_recovers_the_result(home, gateway):
    books = {}

    async def find(charge: Charge, operation):
        assert charge == CHARGE and operation == onceward.current_operation()
        return books.get(operation.id)

    @gateway.tool(reconcile=find)
    def refund(charge: Charge) -> Receipt:
        books[onceward.current_operation().id] = RECEIPT
        raise TimeoutError

    assert twice(gateway, lambda: refund(CHARGE)) == [RECEIPT, RECEIPT]
    assert len(books) == 1


def test_a_write_that_a_rule_disproves_is_run_again_only_after_settle(gateway):
    runs = []

    def lossy(charge: str) -> int:
        runs.append(charge)
        if runs.count(charge) == 1:
            raise ConnectionResetError
        return 2

    settled = gateway.tool(name="a", reconcile=lambda: None, settle=datetime.timedelta(0, 0.05))
    assert settled(lossy)("a") == 2
    with pytest.raises(OutcomeUnknown):
        gateway.tool(name="b", reconcile=lambda: None)(lossy)("b")
    assert runs == ["a", "a", "b"]


def test_a_rule_may_read_with_another_function_as_in_the_file(gateway):
    books = []

    @gateway.tool(effect="read")
    def find(charge: str) -> dict:
        return {"found": charge in books}

    rule = {"tool": "find", "arguments": "{{ args }}", "done": "result.structuredContent.found"}

    @gateway.tool(reconcile=rule)
    def refund(charge: str) -> None:
        books.append(charge)
        raise TimeoutError

    assert refund("ch_1") is None and books == ["ch_1"]


def test_a_key_argument_is_filled_in_and_makes_a_resend_safe(home, gateway):
    keys = []

    @gateway.tool(key_argument="key")
    def refund(charge: str, key: str):
        keys.append(key)
        if len(keys) == 1:
            raise TimeoutError

    refund("ch_1")
    assert keys == [home.operations()[0]["id"]] * 2


def test_a_function_decides_what_needs_approval(home, gateway, caplog):
    runs = []

    @gateway.tool(approve=lambda charge: charge.amount > 100)
    def refund(charge: Charge):
        runs.append(charge.id)

    refund(CHARGE)
    caller = threading.Thread(target=refund, args=[Charge("large", decimal.Decimal(101))])
    caller.start()
    waiting = home.reaches("waiting", "refund")["id"]
    until(lambda: f"onceward approve {waiting}" in caplog.text)
    assert runs == ["ch_1"]
    home.cli("approve", waiting)
    caller.join()
    assert runs == ["ch_1", "large"]


def test_functions_stand_for_the_other_expressions_too(home, gateway):
    @gateway.tool(
        deny=lambda amount: amount < 0,
        require=lambda charge: charge != "closed",
        locks=lambda charge: [f"charge:{charge}"],
        not_done_when=lambda error: isinstance(error, ConnectionRefusedError),
        unknown_when=lambda error: isinstance(error, KeyError),
    )
    def refund(charge: str, amount: int = 1):
        raise {"refused": ConnectionRefusedError(), "odd": KeyError()}[charge]

    for arguments, error in [
        (("a", -1), "DENIED"),
        (("closed",), "PRECONDITION_FAILED"),
        (("odd",), "OUTCOME_UNKNOWN"),
        (("odd", 2), "RESOURCE_IN_DOUBT"),
    ]:
        with pytest.raises(onceward.OncewardError, match=error):
            refund(*arguments)
    with pytest.raises(ConnectionRefusedError):
        refund("refused")
    assert states(home) == ["aborted", "aborted", "unknown", "aborted", "aborted"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"aprove": True}, "the nearest valid name here is `approve`"),
        ({"approve": lambda amuont: True}, "takes `amuont`, but can be given only `amount`"),
        ({"approve": asyncio.sleep}, "takes `delay`"),
        ({"deadline": "soon"}, "deadline: expected a duration"),
        ({"settle": 1}, "`settle` goes with `reconcile`"),
        ({"identity": ["amuont"]}, "`identity` names `amuont`"),
        ({"unstored": ["client"]}, "`unstored` names `client`"),
        ({"name": "pay back"}, "cannot name a tool"),
    ],
)
def test_a_wrong_setting_is_named_at_once(settings, cause):
    def refund(amount: int): ...

    with pytest.raises(UsageError, match=cause):
        onceward.Gateway().tool(**settings)(refund)


def test_the_files_own_rules_apply_to_functions(home):
    home.config.write_text('deny = ["drop_*"]')
    with onceward.BlockingGateway() as gateway:

        @gateway.tool
        def drop_table():
            raise AssertionError

        with pytest.raises(NotRun, match="DENIED"):
            drop_table()


def test_a_plan_calls_functions_with_typed_arguments(gateway):
    seen = []

    @gateway.tool
    def refund(charge: Charge) -> Receipt:
        seen.append(charge)
        return RECEIPT

    step = {"id": "a", "tool": "refund", "arguments": {"charge": {"id": "ch_1", "amount": "0.10"}}}
    run = gateway.run_plan({"name": "refunds", "steps": [step]})
    assert seen == [CHARGE] and run.results["a"]["structuredContent"]["at"] == "2026-01-02"


def test_another_programs_function_of_that_name_does_not_run_an_approved_call(home):
    program = """
        import onceward
        with onceward.BlockingGateway() as gateway:
            @gateway.tool(approve=True)
            def refund(charge: str):
                "Pays a charge back."
            refund("ch_1")
    """
    process = home.launch([sys.executable, "-c", textwrap.dedent(program)])
    waiting = home.reaches("waiting", "refund")["id"]
    process.kill()
    process.wait()
    home.await_leases()
    home.cli("approve", waiting)
    runs = []

    def refund(charge: str):
        runs.append(refund.__doc__)

    with onceward.BlockingGateway() as gateway:
        refund.__doc__ = "Something else."
        gateway.tool(refund)
        threading.Event().wait(2.5)  # Orphans are looked at each second.
        assert states(home) == ["queued"]
        refund.__doc__ = "Pays a charge back."
        gateway.tool(refund)
        home.reaches("succeeded", "refund")
    assert runs == ["Pays a charge back."]


def test_opening_a_gateway_loads_no_framework_and_no_sdk(rig):
    program = """
        import sys, onceward
        with onceward.BlockingGateway() as gateway:
            gateway.tool(name="f")(lambda: None)()
        print(*sorted({"mcp", "pydantic", "aiohttp", "agents", "langchain"} & sys.modules.keys()))
    """
    rig.config.unlink()
    done = rig.run([sys.executable, "-c", textwrap.dedent(program)])
    assert (done.returncode, done.stdout.strip()) == (0, "")


def test_a_rule_is_believed_only_once_it_has_run_and_said_yes(home, gateway):
    async def find(charge):
        return {"none": None, "empty": [], "found": True}[charge]

    @gateway.tool(reconcile=lambda charge: find(charge))
    def refund(charge: str) -> None:
        raise TimeoutError

    for charge in ("none", "empty"):
        with pytest.raises(OutcomeUnknown):
            refund(charge)
    refund("found")
    assert states(home) == ["unknown", "unknown", "succeeded"]


class Aliased(pydantic.BaseModel):
    refund_id: str | None = pydantic.Field(None, validation_alias="id")
    amount: int = pydantic.Field(0, serialization_alias="amountInCents")
    card: str = pydantic.Field("", exclude=True)


def test_a_replay_keeps_aliased_fields_and_an_excluded_argument_is_refused(gateway):
    @gateway.tool
    def refund(order: Aliased | None = None) -> list[Aliased]:
        return [Aliased(id="r", amount=20)]

    for _ in range(2):
        with gateway.conversation("ticket-7"):
            assert refund(Aliased()) == [Aliased(id="r", amount=20)]
    with pytest.raises(UsageError, match="excluded field"):
        refund(Aliased(card="4111"))
