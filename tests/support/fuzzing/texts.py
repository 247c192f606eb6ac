"""JSON as text, in spellings that an encoder would never choose, and the oracle that reads it."""

import json
from decimal import Decimal

from hypothesis import strategies as st

spaces = st.sampled_from(["", "", "", " ", "\n", "\t \r"])
pieces = st.sampled_from(
    [
        *("a", "b", "id", "é", "😀", "\u2028", "\x7f", " ", "[", "]", "{", "}", ",", ":"),
        *(r"\"", r"\\", r"\/", r"\n", r"\u0000", r"\u0061", r"\u00e9", r"\uffff"),
        *(r"\ud83d\ude00", r"\ud83d", r"\uDE00", r",\"id\":7}"),
    ]
)
strings = st.lists(pieces, max_size=4).map(lambda parts: f'"{"".join(parts)}"')
wholes = st.sampled_from(["0", "1", "10", "100", str(2**63), str(2**64), "1" + "0" * 4400])
numbers = st.tuples(
    st.sampled_from(["", "", "-"]),
    wholes | st.integers(0, 10**30).map(str),
    st.sampled_from(["", "", "", ".0", ".10", ".1000000000000000000001"]),
    st.sampled_from(["", "", "", "e1", "E+2", "e-2", "e400", "e-400", "e4300", "e4400"]),
).map("".join)
scalars = strings | numbers | st.sampled_from(["true", "false", "null"])


def spaced(texts):
    return st.tuples(spaces, texts, spaces).map("".join)


def arrays_of(texts):
    return st.lists(spaced(texts), max_size=4).map(lambda parts: f"[{','.join(parts)}]")


def objects_of(texts, names=strings):
    members = st.tuples(spaced(names), spaced(texts)).map(":".join)
    return st.lists(members, max_size=4).map(lambda parts: f"{{{','.join(parts)}}}")


values = st.recursive(scalars, lambda inner: arrays_of(inner) | objects_of(inner), max_leaves=8)
documents = spaced(values).map(str.encode)

SHARDS = [b"", b"\xff", b"\0", b"\x0c", b"\xc2\xa0", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"NaN"]
SHARDS += [b"\\u", b'"id":', *(bytes([byte]) for byte in b'"\\[]{},:-.e0 \n')]


@st.composite
def damaged(draw, sources):
    """The same bytes, with a few short stretches replaced, or the end cut off."""
    data = draw(sources)
    for _ in range(draw(st.integers(1, 3))):
        at, length = draw(st.integers(0, len(data))), draw(st.sampled_from([0, 0, 1, 2, 10**6]))
        data = data[:at] + draw(st.sampled_from(SHARDS)) + data[at + length :]
    return data


def _refuse(constant):
    raise ValueError(constant)


def _number(text):
    """Marked, so that 1 does not equal true."""
    try:
        return "number", Decimal(text)
    except ArithmeticError:
        return "number", text


def exact(data, **hooks):
    """The standard library's reading, with no number rounded. Raises ValueError if not JSON."""
    text = bytes(data).decode()
    return json.loads(text, parse_int=_number, parse_float=_number, parse_constant=_refuse, **hooks)


def is_json(data):
    try:
        exact(data)
    except ValueError:
        return False
    return True


def respell(value):
    """Another text for what `exact` read: keys reversed, all escaped, numbers in e notation."""
    if isinstance(value, dict):
        members = (f"{json.dumps(name)} : {respell(value[name])}" for name in reversed(value))
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(respell, value))}]"
    return f"{value[1]:e}" if isinstance(value, tuple) else json.dumps(value)
