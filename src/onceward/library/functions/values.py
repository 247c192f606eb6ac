"""A function's arguments and result as the JSON that the ledger stores, and back again.

Pydantic is slow to import, so it is loaded only for a value or a type that needs it.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any

from msgspec import Raw

from onceward.protocol import jsonrpc, mcp, rawjson
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, items, members, plain, string

CLASS = "onceward/class"  # In a result's `_meta`: its dataclass or model, by module and name.

# What frameworks pass to a tool beside the model's arguments.
_CONTEXTS = ("RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime", "RunnableConfig")
_SIMPLE = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
_NO_TYPE: tuple[Any, ...] = (Any, inspect.Parameter.empty)


class Unstorable(ValueError):
    """The text names a type, and never shows a value."""


def as_json(value: Any) -> bytes:
    """Equal values give equal JSON, in any process. Raises Unstorable."""
    try:
        # The standard encoder, since msgspec would quietly write NaN as null.
        data = json.dumps(value, allow_nan=False, ensure_ascii=False, default=_simpler).encode()
    except UnicodeError:
        raise Unstorable("it holds bytes or text that are not UTF-8") from None
    except (TypeError, ValueError, RecursionError) as fault:
        raise Unstorable(str(fault)) from None
    if rawjson.nests_deeper_than(data, jsonrpc.MAX_DEPTH - 3):
        raise Unstorable("it is nested too deeply")
    return data


def _simpler(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Set):  # Its own order differs between processes.
        return sorted(value, key=as_json)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.decode()
    import pydantic
    import pydantic_core

    if isinstance(value, pydantic.BaseModel):
        # An alias that is only for output could not be read back.
        fields = (field for _, field in _fields_in(value))
        by_alias = all(it.serialization_alias in (None, it.validation_alias) for it in fields)
        return value.model_dump(by_alias=by_alias, round_trip=True)
    # Storing would use an iterator up, and would make all secrets equal.
    if not (isinstance(value, Iterator) or hasattr(value, "get_secret_value")):
        with contextlib.suppress(pydantic_core.PydanticSerializationError):
            return pydantic_core.to_jsonable_python(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _fields_in(value: Any) -> Iterator[tuple[Any, Any]]:
    """The value and the definition of each field of each Pydantic model, however deep."""
    if "pydantic" not in sys.modules:
        return
    inner = value.values() if isinstance(value, Mapping) else ()
    for item in value if isinstance(value, list | tuple | Set) else inner:
        yield from _fields_in(item)
    for name, field in getattr(type(value), "__pydantic_fields__", {}).items():
        yield (item := getattr(value, name, None)), field
        yield from _fields_in(item)


def as_answer(value: Any) -> Answer:
    """An object is the structured content, and any other value is its member "result"."""
    data = as_json(value)
    structured = Raw(data) if data.startswith(b"{") else {"result": Raw(data)}
    text = mcp.text_block(_text_of(Raw(data)))
    body: Fields = {"content": [text], "structuredContent": structured}
    if _is_record(kind := type(value)):
        body["_meta"] = {CLASS: f"{kind.__module__}:{kind.__qualname__}"}
    return Answer(body)


def value_in(result: Any) -> Raw:
    """The JSON that `as_answer` was given. A person's `resolve --result` may be only text."""
    fields = members(result)
    text = "".join(string(members(it).get("text")) or "" for it in items(fields.get("content")))
    if (structured := fields.get("structuredContent")) is None:
        with contextlib.suppress(ValueError):
            return Raw(as_json(json.loads(text)))
        return Raw(rawjson.encode(text))
    inner = members(structured)
    is_wrapped = inner.keys() == {"result"} and _text_of(inner["result"]) == text
    return Raw(rawjson.encode(inner["result"] if is_wrapped else structured))


def _text_of(value: Any) -> str:
    text = string(value)
    return rawjson.encode(value).decode() if text is None else text


def _is_record(kind: object) -> bool:
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_validator__")
    )


def _loaded_class(name: str | None) -> Any:
    """Nothing is imported for it, so a ledger cannot make this process run other code."""
    module, _, path = (name or "").partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if _is_record(found) else None


class Signature:
    """What one function takes and gives. `unstored` are parameters that the ledger never sees."""

    def __init__(self, function: Callable[..., Any], unstored: Collection[str] = ()) -> None:
        self._function, self._signature = function, inspect.signature(function)
        self.names = tuple(self._signature.parameters)
        self.stored = {
            name: parameter
            for name, parameter in self._signature.parameters.items()
            if name not in unstored and not _is_context(parameter.annotation)
        }
        self.defaults: Fields = {}
        for name, parameter in self.stored.items():
            with contextlib.suppress(Unstorable):  # A sentinel, or a client.
                if parameter.default is not parameter.empty:
                    self.defaults[name] = Raw(as_json(parameter.default))
        self._adapter = functools.cache(self._make_adapter)

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], filled_in: str | None
    ) -> inspect.BoundArguments:
        """Raises TypeError as a call would. Onceward itself gives the parameter `filled_in`."""
        if filled_in and filled_in not in self._signature.bind_partial(*args, **kwargs).arguments:
            kwargs = {**kwargs, filled_in: None}
        return self._signature.bind(*args, **kwargs)

    def as_arguments(self, given: Mapping[str, Any]) -> Fields:
        """Raises Unstorable."""
        arguments = dict(self.defaults)
        for name, value in given.items():
            if (parameter := self.stored.get(name)) and value is not parameter.default:
                try:
                    arguments[name] = Raw(as_json(value))
                    if any(it.exclude and item != it.default for item, it in _fields_in(value)):
                        raise Unstorable("it has an excluded field, so other calls would equal it")
                except Unstorable as fault:
                    raise Unstorable(f"its argument `{name}` cannot be stored: {fault}") from None
        return arguments

    def are_the_same(self, given: Mapping[str, Any], arguments: Mapping[str, Any]) -> bool:
        """Whether these values are what a call's JSON comes to, once it has its types."""

        def is_same(name: str) -> bool:
            value, other = self.argument(name, arguments), given[name]
            return value is other or json.loads(as_json(value)) == json.loads(as_json(other))

        named = (name for name, each in self.stored.items() if each.kind not in _VARIADIC)
        try:
            return all(is_same(name) for name in named if name in given)
        except (KeyError, ValueError):
            return False

    def argument(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """A stored argument, with its own type again. Raises ValueError."""
        if name not in arguments and (default := self.stored[name].default) is not _NO_TYPE[1]:
            return default
        return self._typed(name, rawjson.encode(arguments[name]))

    def bind_stored(self, arguments: Mapping[str, Any]) -> inspect.BoundArguments:
        """For a call that came as JSON. Raises ValueError."""
        if extra := sorted(arguments.keys() - self.stored.keys()):
            raise ValueError(f"it has no argument `{extra[0]}`")
        bound = self._signature.bind_partial()
        bound.arguments.update({name: self.argument(name, arguments) for name in arguments})
        bound.apply_defaults()
        if missing := [name for name in self.names if name not in bound.arguments]:
            raise ValueError(f"its argument `{missing[0]}` is missing")
        return bound

    def result(self, stored: Any) -> Any:
        """A stored result, as the type that the function gave. Raises ValueError."""
        kind = _loaded_class(string(members(members(stored).get("_meta")).get(CLASS)))
        return self._typed("return", bytes(value_in(stored)), kind)

    @property
    def gives_nothing(self) -> bool:
        return self._hints.get("return") is type(None)

    def input_schema(self) -> Fields:
        properties, definitions = {}, dict[str, Any]()
        for name in self.stored:
            schema = self._schema_of(name)
            definitions |= schema.pop("$defs", {})
            properties[name] = schema
        required = [
            name
            for name, each in self.stored.items()
            if each.default is each.empty
            and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ]
        schema = {"type": "object", "properties": properties, "required": required}
        return schema | ({"$defs": definitions} if definitions else {})

    def _schema_of(self, name: str) -> Fields:
        if (kind := self._hints.get(name, Any)) in tuple(_SIMPLE):
            return {"type": _SIMPLE[kind]}
        adapter = self._adapter(name, None)
        return dict(adapter.json_schema()) if adapter else {}

    def _typed(self, name: str, data: bytes, kind: Any = None) -> Any:
        value = plain(Raw(data))
        is_plain = kind is None and type(value) is self._hints.get(name)
        if is_plain or (adapter := self._adapter(name, kind)) is None:
            return value
        try:
            return adapter.validate_json(data, by_name=True)
        except ValueError as fault:
            first = fault.errors()[0]  # type: ignore[attr-defined]
            place = ".".join(map(str, ["result" if name == "return" else name, *first["loc"]]))
            raise ValueError(f"`{place}` does not fit its type: {first['msg']}") from None

    def _make_adapter(self, name: str, kind: Any) -> Any:
        if (kind := kind or self._hints.get(name, Any)) in _NO_TYPE:
            return None
        import pydantic

        try:
            adapter = pydantic.TypeAdapter(kind)
            adapter.json_schema()
        except pydantic.PydanticUserError:  # Its values may be plain JSON all the same.
            return None
        return adapter

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        """Read late, since a type may be defined after the function. Each is read by itself,
        since one that exists only for type checkers must not cost the others."""
        hints, function = dict[str, Any](), inspect.unwrap(self._function)
        written = {name: each.annotation for name, each in self.stored.items()}
        for name, annotation in {**written, "return": self._signature.return_annotation}.items():
            if name in self.stored and self.stored[name].kind in _VARIADIC:
                continue
            holder = type("Holder", (), {"__annotations__": {name: annotation}})
            with contextlib.suppress(NameError):
                scope = getattr(function, "__globals__", {})
                hints |= typing.get_type_hints(holder, scope, {}, include_extras=True)
        return hints


_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def _is_context(annotation: Any) -> bool:
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return name.partition("[")[0].rpartition(".")[2] in _CONTEXTS
