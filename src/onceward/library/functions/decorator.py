"""`@gateway.tool`: a function that looks as it did, and is called through the engine."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

from onceward.config import values as setting_values
from onceward.core.operation import State
from onceward.engine import Outcome
from onceward.engine.results import summary
from onceward.library.client import LocalClient, error_kind
from onceward.library.errors import NotDone, OncewardError, ResultLost, ToolError, UsageError
from onceward.library.functions import calling, running, settings
from onceward.library.functions.running import CallersThread, Ending, Run, Scope
from onceward.library.functions.server import Function, Functions
from onceward.library.functions.values import Signature, Unstorable
from onceward.library.results import Result
from onceward.protocol.rawjson import Fields, encode

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class OwnTools:
    """The part of both gateways that takes a program's own functions."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions

    @property
    def _opened(self) -> LocalClient | None:
        raise NotImplementedError

    @property
    def _client(self) -> LocalClient:
        if (client := self._opened) is None:
            raise UsageError("The gateway is not open: use it in a `with` block")
        return client

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self, /, *, name: str | None = None, unstored: Sequence[str] = (), **settings: Any
    ) -> Callable[[F], F]: ...

    def tool(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        unstored: Sequence[str] = (),
        **settings: Any,
    ) -> Any:
        """Puts a function behind the ledger. It takes any setting of a tool.

        `unstored` names parameters that are passed on as they are, such as a client or `self`.
        """
        decorate = functools.partial(self._decorate, name=name, unstored=unstored, given=settings)
        return decorate if function is None else decorate(function)

    @contextlib.contextmanager
    def conversation(self, name: str) -> Iterator[None]:
        """Gives each write in the block a key, so that running the block again repeats none."""
        if not (isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()):
            raise UsageError("A conversation's name must be 1 to 255 printable characters")
        outer = running.scope.get() or Scope()
        token = running.scope.set(Scope(name, name, set(), outer.operation, outer.enclosing))
        try:
            yield
        finally:
            running.scope.reset(token)

    def _decorate(
        self, original: Any, name: str | None, unstored: Sequence[str], given: Mapping[str, Any]
    ) -> Any:
        function = _vetted(original, name, [unstored] if isinstance(unstored, str) else unstored)
        read = settings.read(function.name, given, function.signature)
        for setting in ("identity", "key_argument"):
            named = read.table.get(setting) or ()
            for each in {named} if isinstance(named, str) else set(named):
                if each not in function.signature.stored:
                    raise UsageError(f"{function.name}: `{setting}` names `{each}`, which it lacks")
        self._functions.add(function, read)
        if client := self._opened:
            client.engine.loop.call_soon_threadsafe(client.take_functions)
        decorated = _Decorated(self, function, read.table)
        if function.is_async:

            @functools.wraps(original)
            async def awaitable(*args: Any, **kwargs: Any) -> Any:
                return await decorated.call_async(args, kwargs)

            return awaitable

        @functools.wraps(original)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            return decorated.call(args, kwargs)

        return blocking


def _vetted(function: Any, name: str | None, unstored: Sequence[str]) -> Function:
    if not callable(function) or isinstance(function, type):
        kind = type(function).__name__
        raise UsageError(f"@tool takes a function, not a {kind}. Put it below other decorators")
    name = name or getattr(function, "__name__", "")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"{name} is a generator, so its work would go on after it has returned")
    try:
        setting_values.TOOL_NAME.parse(name)
    except ValueError:
        expected = setting_values.TOOL_NAME.expected
        raise UsageError(f"{name!r} cannot name a tool. Give name= with {expected}") from None
    signature = Signature(function, unstored)
    for each in set(unstored).difference(signature.names):
        raise UsageError(f"{name}: `unstored` names `{each}`, which it lacks")
    return Function(name or "", function, signature)


class _Decorated:
    def __init__(self, gateway: OwnTools, function: Function, table: Mapping[str, Any]) -> None:
        self._gateway, self._function = gateway, function
        self._key_argument = table.get("key_argument")
        self._has_deadline = "deadline" in table

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        function, scope = self._function, running.scope.get()
        bound = function.signature.bind(args, kwargs, self._key_argument)
        if self._is_admitted(scope, bound):
            with _as_inner(scope) as note:
                return note(function.call(bound, self._filled_in(scope)))
        client, arguments = self._gateway._client, self._arguments(bound)
        if is_on_loop_of(client):
            cure = f"Make it async, or use `await asyncio.to_thread({function.name}, …)`"
            raise UsageError(f"{function.name} would block the gateway's event loop. {cure}")
        # A caller that must be back at a deadline cannot lend its own thread.
        thread = CallersThread()
        lent = None if self._has_deadline else thread
        run = Run(functools.partial(function.call, bound), is_async=False, thread=lent)
        outcome = thread.wait(self._make(client, arguments, run, scope), client.engine.loop)
        return self._result(outcome, run.ending)

    async def call_async(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        function, scope = self._function, running.scope.get()
        bound = function.signature.bind(args, kwargs, self._key_argument)
        if self._is_admitted(scope, bound):
            with _as_inner(scope) as note:
                return note(await function.call(bound, self._filled_in(scope)))
        client, arguments = self._gateway._client, self._arguments(bound)
        run = Run(functools.partial(function.call, bound), is_async=True)
        outcome = await on_loop_of(client, self._make(client, arguments, run, scope))
        return self._result(outcome, run.ending)

    def _is_admitted(self, scope: Scope | None, bound: inspect.BoundArguments) -> bool:
        """Whether an adapter has already made an operation of this very call.

        A framework's tool of the same name may pass on other arguments, which no rule has seen.
        """
        run, function = scope.run if scope else None, self._function
        if run is None or run.stands_for != function.name or run.inner is not None:
            return False
        given = {name: it for name, it in bound.arguments.items() if name != self._key_argument}
        return function.signature.are_the_same(given, run.arguments)

    def _filled_in(self, scope: Scope | None) -> dict[str, str]:
        assert scope and scope.operation
        return {self._key_argument: scope.operation.id} if self._key_argument else {}

    def _arguments(self, bound: inspect.BoundArguments) -> Fields:
        try:
            return self._function.signature.as_arguments(bound.arguments)
        except Unstorable as fault:
            cause = f"{self._function.name} was not run: {fault}"
            raise UsageError(
                f"{cause}. If the ledger need not have it, name it in unstored="
            ) from None

    async def _make(
        self, client: LocalClient, arguments: Fields, run: Run, scope: Scope | None
    ) -> Outcome:
        client.take_functions()
        function, engine = self._function, client.engine
        call = calling.new_call(engine, client.session.origin, function.name, arguments, run, scope)
        return await calling.make_counted(
            engine, call, arguments, function.signature.defaults, scope
        )

    def _result(self, outcome: Outcome, ending: Ending | None) -> Any:
        """`ending` is None unless the function ran for this caller."""
        operation, answer, signature = outcome.operation, outcome.answer, self._function.signature
        error = ending.error if ending else None
        is_stored = not (operation.is_write and outcome.code)  # A read's result need not be.
        if ending and not error and operation.state is State.SUCCEEDED and is_stored:
            return ending.value
        if code := outcome.code:
            kind = error_kind(code, operation.state)
            raise kind(summary(outcome), code=code.value, operation=operation.id) from error
        if operation.state is not State.SUCCEEDED:
            raise _failure(outcome, error)
        if answer is None and signature.gives_nothing:
            return None
        try:
            if answer is None:
                raise ValueError(operation.detail)
            return signature.result(answer.body)
        except ValueError as fault:
            said = (
                f"{operation.tool} ran, but its result is lost: {fault}. Operation {operation.id}."
            )
            raise ResultLost(said, operation=operation.id) from None


def _failure(outcome: Outcome, error: BaseException | None) -> BaseException:
    """The function's own exception, which only the call that ran it can have."""
    operation = outcome.operation
    if isinstance(error, OncewardError):
        error.operation = error.operation or operation.id
    if error is not None:
        return error
    body = encode(outcome.answer.body) if outcome.answer else b"{}"
    result = Result(json=body, operation=operation.id, replayed=outcome.replayed)
    if operation.state is State.ABORTED:
        return NotDone(result.text, operation=operation.id)
    failure = ToolError(result.text or operation.detail, operation=operation.id)
    failure.result = result
    return failure


@contextlib.contextmanager
def _as_inner(scope: Scope | None) -> Iterator[Callable[[T], T]]:
    """Tells the adapter's operation how the function ended, since its framework may not."""
    assert scope and scope.run
    ended = scope.run.inner = concurrent.futures.Future()
    ended.set_running_or_notify_cancel()

    def note(value: T) -> T:
        ended.set_result(Ending(value))
        return value

    try:
        yield note
    except BaseException as error:
        ended.set_result(Ending(error=error))
        raise


def is_on_loop_of(client: LocalClient) -> bool:
    try:
        return asyncio.get_running_loop() is client.engine.loop
    except RuntimeError:
        return False


async def on_loop_of(client: LocalClient, work: Coroutine[Any, Any, T]) -> T:
    if is_on_loop_of(client):
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, client.engine.loop))
