"""The server whose tools are a program's functions. It says what each one's ending proves."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

from msgspec import Raw, structs

from onceward.config.loading import tool_rules
from onceward.core.operation import Operation
from onceward.core.text import one_line, timestamp
from onceward.engine import Engine
from onceward.engine.call import Parent
from onceward.library.errors import NotDone, UsageError
from onceward.library.functions import faults, values
from onceward.library.functions.running import CurrentOperation, Ending, Run, Scope
from onceward.library.functions.settings import UNDO, Rule, ToolSettings, for_undo, operation_in
from onceward.library.functions.values import Signature, Unstorable
from onceward.node import Node
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, encode, members
from onceward.upstream.catalog import read_tool
from onceward.upstream.exchange import Insight, MaybeSent, NotSent, Outcome
from onceward.upstream.in_process import InProcessDialer, InProcessTool, Invocation

log = logging.getLogger(__name__)

RUN = "onceward/run"  # In a call's params, which never leave this process: its caller's `Run`.


@dataclass(frozen=True)
class Function:
    """A decorated function."""

    name: str
    function: Callable[..., Any]
    signature: Signature

    @cached_property
    def definition(self) -> Fields:
        about = inspect.getdoc(self.function) or ""
        return {
            "name": self.name,
            "description": about,
            "inputSchema": self.signature.input_schema(),
        }

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    def call(self, bound: inspect.BoundArguments, filled_in: Mapping[str, Any]) -> Any:
        bound.arguments.update(filled_in)
        return self.function(*bound.args, **bound.kwargs)


class Reported(Exception):
    """A framework has already made a result of its tool's error."""

    def __init__(self, output: Any, text: str) -> None:
        super().__init__(text)
        self.output = output


class Functions:
    """Any thread may add a tool, even before the gateway is open. A node gets it with `install`."""

    def __init__(self) -> None:
        self.decorated: dict[str, Function] = {}
        self._settings: dict[str, ToolSettings] = {}  # By name or glob.
        self._adapted: dict[str, Mapping[str, Any]] = {}  # The effect that each one's hints give.
        self._lock = threading.Lock()
        self._installed_on: Node | None = None
        self._tools: dict[str, InProcessTool] = {}
        self._threads: set[asyncio.Future[Ending]] = set()

    def add(self, function: Function, settings: ToolSettings) -> None:
        """A function replaces its own earlier self, as when a cell or a factory runs again."""
        earlier = self.decorated.get(function.name)
        if earlier and _origin(earlier.function) != _origin(function.function):
            cause = (
                f"There is already a tool `{function.name}`, which is {_origin(earlier.function)}"
            )
            raise UsageError(f"{cause}. Give this one another with name=")
        with self._lock:
            self.decorated[function.name] = function
        self.configure(function.name, settings)

    def configure(self, glob: str, settings: ToolSettings) -> None:
        with self._lock:
            self._settings[glob], self._installed_on = settings, None

    def adapt(self, name: str, hints: Mapping[str, Any]) -> None:
        """Adds a framework's tool. Only that framework can run it, so it is not listed."""
        if self._adapted.get(name) != hints:
            with self._lock:
                self._adapted[name], self._installed_on = hints, None

    def install(self, node: Node) -> None:
        if self._installed_on is node or not (self.decorated or self._adapted):
            return
        engine, base = node.engine, node.engine.settings.functions
        assert base is not None
        with self._lock:
            self._installed_on = node
            tables = {glob: each.table for glob, each in self._settings.items()}
            for name in (name for name, each in self._settings.items() if each.undo):
                tables[own := name + UNDO] = for_undo(tables[name])
                self._tools[own] = InProcessTool(None, partial(self._call, engine, own))
            rules = (*self._adapted.items(), *tool_rules(tables))
            for name in {**self._adapted, **self.decorated}:
                definition = it.definition if (it := self.decorated.get(name)) else None
                self._tools[name] = InProcessTool(definition, partial(self._call, engine, name))
            for name, rule in (it for each in self._settings.values() for it in each.reads.items()):
                self._tools[name] = InProcessTool(None, partial(_read, rule))
        settings = structs.replace(base, tools=rules)
        node.put_functions(settings, _Dialer(settings, self._tools))

    async def finish(self) -> None:
        """A thread cannot be stopped, so the gateway stays open until each has ended."""
        while self._threads:
            await asyncio.wait(self._threads)

    async def _call(self, engine: Engine, name: str, invocation: Invocation) -> Outcome:
        if (execution := engine.by_id.get(invocation.operation)) is None:
            return await self._read_for_rule(name, invocation)
        operation, exchange = execution.operation, invocation.exchange
        arguments, key = invocation.arguments, operation.key_argument
        try:
            run = invocation.params.get(RUN) or self._run_from_json(name, arguments)
            run.inner = None
            ended, stop = run.start(_scope_of(operation, run), {key: arguments[key]} if key else {})
        except ValueError as fault:
            exchange.insight = Insight(had_no_effect=True)
            return _error(f"{name} was not run: {fault}")
        except RuntimeError:
            return NotSent("the event loop of its caller has closed")
        if operation.is_write:
            exchange.stop = stop if run.may_cancel else lambda: None
        else:
            invocation.cancelled.add_done_callback(lambda _: stop())
        if not run.is_async:
            self._threads.add(ended)
            ended.add_done_callback(self._threads.discard)
        try:
            ending = await asyncio.shield(ended)
            if run.inner:  # A framework's timeout leaves a thread running.
                ending = _with_inner(ending, await asyncio.wrap_future(run.inner))
        except asyncio.CancelledError:  # The gateway is closing.
            stop()
            raise
        run.ending = ending
        outcome, exchange.insight = self._judge(engine, name, arguments, ending)
        return outcome

    async def _read_for_rule(self, name: str, invocation: Invocation) -> Outcome:
        """A `reconcile` or `require` table reads with it, which is no operation."""
        try:
            ending = await self._run_from_json(name, invocation.arguments).start(Scope(), {})[0]
            return _error(_words(ending.error)) if ending.error else values.as_answer(ending.value)
        except ValueError as fault:
            return _error(f"{name} gave no result: {fault}")

    def _run_from_json(self, name: str, arguments: Fields) -> Run:
        if name.endswith(UNDO):
            return self._undo_run(name.removesuffix(UNDO), arguments)
        if (function := self.decorated.get(name)) is None:
            raise ValueError("only its own agent can call it")
        bound = function.signature.bind_stored(arguments)
        return Run(partial(function.call, bound), is_async=function.is_async)

    def _undo_run(self, name: str, seen: Fields) -> Run:
        if (rule := self._settings[name].undo) is None:
            raise ValueError("it no longer has an undo")
        offered: dict[str, Any] = {"operation": operation_in(seen)}
        if "result" in seen:
            offered["result"] = self.decorated[name].signature.result(
                members(Raw(encode(seen["result"])))
            )
        return Run(lambda _: rule(seen["args"], **offered), is_async=rule.is_async)

    def _judge(
        self, engine: Engine, name: str, arguments: Fields, ending: Ending
    ) -> tuple[Outcome, Insight | None]:
        error, limit = ending.error, engine.settings.max_message
        if error is None:
            try:
                value = ending.value
                answer = value.answer() if isinstance(value, Output) else values.as_answer(value)
                if len(encode(answer.body)) <= limit:
                    return answer, None
                cause = f"it is larger than {limit} bytes (max_message)"
            except Unstorable as fault:
                cause = str(fault)
            lost = f"It ran, but its result cannot be stored: {cause}"
            return Answer({"content": [mcp.text_block(lost)]}), Insight(lost_result=lost)
        if not isinstance(error, Exception):
            return MaybeSent(f"it was ended by {type(error).__name__}", unreadable=True), None
        cause_or_error = (error.__cause__ if isinstance(error, Reported) else None) or error
        holds = partial(self._holds, name, arguments, cause_or_error)
        is_not_done = isinstance(cause_or_error, NotDone) or holds("not_done_when")
        is_open = faults.leaves_doubt(error) or holds("unknown_when")
        return _error(_words(error)), Insight(is_not_done, is_open and not is_not_done)

    def _holds(self, name: str, arguments: Fields, error: BaseException, setting: str) -> bool:
        """The tool's own rule comes before a glob's. One that fails has said nothing."""
        globs = [name, *(glob for glob in reversed(self._settings) if fnmatchcase(name, glob))]
        rules = (self._settings[glob].on_errors for glob in globs if glob in self._settings)
        try:
            return (
                next((it[setting](arguments, error=error) for it in rules if setting in it), 0)
                is True
            )
        except Exception:
            log.exception("The function for `%s` of %s failed", setting, name)
            return False


@dataclass(frozen=True)
class Output:
    """A framework's own form of a result, and what makes the ledger's form of it."""

    value: Any
    answer: Callable[[], Answer]


class _Dialer(InProcessDialer):
    def has_tool(self, name: str, definition: str | None) -> bool:
        """Another program on the same ledger may have another function of this name."""
        listed = tool.definition if (tool := self._tools.get(name)) else None
        return listed is not None and read_tool(listed).definition == definition


async def _read(rule: Rule, invocation: Invocation) -> Outcome:
    seen = invocation.arguments
    operation = operation_in(seen)
    run = Run(lambda _: rule(seen["args"], operation=operation), is_async=rule.is_async)
    ended, stop = run.start(Scope(operation=operation), {})
    invocation.cancelled.add_done_callback(lambda _: stop())
    found = await ended
    if found.error:
        log.warning("`%s` failed", rule.name, exc_info=found.error)
        return _error(_words(found.error))
    if isinstance(found.value, Sized) and not len(found.value):  # A search that found nothing?
        cause = f"`{rule.name}` gave an empty {type(found.value).__name__}, which is not yes or no"
        log.warning("%s. For no, give None or False", cause)
        return _error(cause)
    result: Fields = {"holds": found.value is not None and found.value is not False}
    if result["holds"] and found.value is not True:
        try:
            result["answer"] = values.as_answer(found.value).body
        except Unstorable as fault:
            log.warning("What `%s` gave cannot be stored: %s", rule.name, fault)
    return Answer({"content": [], "structuredContent": result})


def _scope_of(operation: Operation, run: Run) -> Scope:
    """The calls that a function makes are counted apart, so that its resend replays them."""
    created_at, locks = timestamp(operation.created_at), {lock.name for lock in operation.locks}
    return Scope(
        operation.conversation,
        operation.id if operation.is_write else None,
        operation=CurrentOperation(id=operation.id, key=operation.key, created_at=created_at),
        enclosing=Parent(operation.id, frozenset(name.partition("/")[0] for name in locks)),
        run=run,
    )


def _with_inner(outer: Ending, inner: Ending) -> Ending:
    """A decorated function's own ending says more than what its framework made of it."""
    if inner.error is None:
        if outer.error:
            return inner
        assert isinstance(outer.value, Output)
        return Ending(Output(outer.value.value, partial(_both, outer.value, inner.value)))
    if isinstance(outer.error, Reported):
        outer.error.__cause__ = inner.error
    return outer if outer.error else inner


def _both(output: Output, value: Any) -> Answer:
    meta = output.answer().body.get("_meta", {})
    return Answer(mcp.with_meta(values.as_answer(value).body, meta))


def _words(error: BaseException) -> str:
    if isinstance(error, Reported | NotDone):
        return str(error)
    return one_line(f"{type(error).__name__}: {error}".removesuffix(": "), 2000)


def _error(text: str) -> Answer:
    text = text.encode(errors="backslashreplace").decode()
    return Answer({"content": [mcp.text_block(text)], "isError": True})


def _origin(function: Callable[..., Any]) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', function)}"
