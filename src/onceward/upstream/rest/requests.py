"""Makes an operation's request from a tool's arguments. No argument can leave its place."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from onceward.config.errors import nearest
from onceward.core.envelope import is_given
from onceward.core.text import one_line
from onceward.protocol.rawjson import Fields, as_object, encode, items, string
from onceward.upstream.rest.document import BODY, FORM, Endpoint, Parameter

_SEPARATORS = {"spaceDelimited": "%20", "pipeDelimited": "%7C", "tabDelimited": "%09"}


class BadArguments(ValueError):
    """The text is for a model to act on."""


class Request(Struct, frozen=True):
    path: str  # This and the query are encoded.
    query: str
    headers: dict[str, str]
    body: bytes | None


def build(endpoint: Endpoint, given: Fields) -> Request:
    """A null stands for an argument that is left out. Raises BadArguments."""
    arguments = {name: value for name, value in given.items() if is_given(value)}
    known = [*endpoint.parameters, *([BODY] if endpoint.media_type else [])]
    for name in arguments.keys() - known:
        hint = f"The nearest is `{nearest(name, known)}`" if known else "It takes none"
        raise BadArguments(f"There is no argument `{one_line(name, 100)}`. {hint}")
    if missing := [name for name in endpoint.required if name not in arguments]:
        raise BadArguments(f"The argument `{missing[0]}` is missing")
    placed: dict[str, list[tuple[Parameter, Any]]] = {}
    for name, parameter in endpoint.parameters.items():
        if name in arguments:
            value = arguments[name]
            value = encode(value).decode() if parameter.style == "json" else value
            placed.setdefault(parameter.place, []).append((parameter, value))
    try:
        headers = {each.name: _header(each, value) for each, value in placed.get("header", ())}
        if cookies := [pair for each in placed.get("cookie", ()) for pair in _pairs(*each)]:
            headers["Cookie"] = "; ".join(cookies)
        body = (
            _body(endpoint.media_type, arguments[BODY]) if _has_body(endpoint, arguments) else None
        )
        if body is not None and endpoint.media_type:
            headers["Content-Type"] = endpoint.media_type
        query = "&".join(pair for each in placed.get("query", ()) for pair in _pairs(*each))
        return Request(_path(endpoint.path, placed.get("path", [])), query, headers, body)
    except UnicodeEncodeError:
        raise BadArguments("An argument holds half of a surrogate pair") from None


def _has_body(endpoint: Endpoint, arguments: Fields) -> bool:
    return endpoint.media_type is not None and BODY in arguments


def _text(value: Any) -> str:
    """A number keeps the digits that it was written with."""
    text = string(value)
    return encode(value).decode() if text is None else text


def _escaped(value: Any) -> str:
    return quote(_text(value), safe="")


def _is_list(value: Any) -> bool:
    return encode(value).startswith(b"[")


def _parts(parameter: Parameter, value: Any, escape: Any = _escaped) -> list[str]:
    """A list's items, or an object's members: each as name=value if it explodes."""
    if (fields := as_object(value)) is None:
        return [escape(item) for item in (items(value) if _is_list(value) else [value])]
    between = "=" if parameter.explodes else ","
    return [f"{escape(name)}{between}{escape(item)}" for name, item in fields.items()]


def _path(template: str, values: list[tuple[Parameter, Any]]) -> str:
    filled = {}
    for parameter, value in values:
        parts, name = _parts(parameter, value), _escaped(parameter.name)
        if parameter.style == "label":
            text = "." + ("." if parameter.explodes else ",").join(parts)
        elif parameter.style == "matrix" and parameter.explodes:
            prefix = ";" if as_object(value) is not None else f";{name}="
            text = "".join(prefix + part for part in parts)
        else:
            text = (f";{name}=" if parameter.style == "matrix" else "") + ",".join(parts)
        filled[parameter.name] = text
    segments = []
    for segment in template.split("/"):
        pieces = re.split(r"\{([^}]*)\}", segment)
        text = "".join(
            filled[piece] if number % 2 else quote(piece, safe="%:@!$&'()*+,;=")
            for number, piece in enumerate(pieces)
        )
        # Servers and proxies take each of these for a step in the path, however it is encoded.
        if len(pieces) > 1 and text in ("", ".", ".."):
            raise BadArguments(f'The argument `{pieces[1]}` cannot be empty, "." or ".."')
        segments.append(text)
    return "/".join(segments)


def _pairs(parameter: Parameter, value: Any) -> Iterator[str]:
    name, fields = _escaped(parameter.name), as_object(value)
    if fields is not None and (parameter.explodes or parameter.style == "deepObject"):
        # Spread over the query, its members could pass for any other parameter.
        if parameter.style != "deepObject" and not fields.keys() <= parameter.members:
            odd = one_line(min(fields.keys() - parameter.members), 100)
            raise BadArguments(f"The argument `{parameter.name}` has no member `{odd}`")
        for member, item in fields.items():
            inner = f"{name}%5B{_escaped(member)}%5D" if parameter.style == "deepObject" else ""
            yield from _nested(inner or _escaped(member), item)
    elif parameter.explodes:
        yield from (f"{name}={part}" for part in _parts(parameter, value))
    else:
        yield f"{name}={_SEPARATORS.get(parameter.style, ',').join(_parts(parameter, value))}"


def _nested(name: str, value: Any) -> Iterator[str]:
    """As forms are commonly read: a[b]=1 for an object, and a=1&a=2 for a list of plain values."""
    if (fields := as_object(value)) is not None:
        for member, item in fields.items():
            yield from _nested(f"{name}%5B{_escaped(member)}%5D", item)
    elif _is_list(value):
        for number, item in enumerate(items(value)):
            is_plain = as_object(item) is None and not _is_list(item)
            yield from _nested(name if is_plain else f"{name}%5B{number}%5D", item)
    elif is_given(value):
        yield f"{name}={_escaped(value)}"


def _header(parameter: Parameter, value: Any) -> str:
    text = ",".join(_parts(parameter, value, _text))
    if not text.isprintable():
        cause = "cannot hold a line break or a control character"
        raise BadArguments(f"The argument `{parameter.name}` is a header, so it {cause}")
    return text


def _body(media_type: str | None, value: Any) -> bytes:
    if not (media_type or "").lower().startswith(FORM):
        return encode(value)
    if (fields := as_object(value)) is None:
        raise BadArguments("The argument `body` is a form, so it must be an object")
    pairs = (pair for name, item in fields.items() for pair in _nested(_escaped(name), item))
    return "&".join(pairs).encode()
