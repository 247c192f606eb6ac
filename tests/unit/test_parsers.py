"""Properties of the wire parsers, with the standard library or a plain rewrite as the oracle."""

import json
import re
import tracemalloc

import pytest
from fuzzing import SCALE, texts
from fuzzing.texts import damaged, documents, exact, is_json
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from msgspec import Raw

from onceward.protocol import headers, jsonrpc, rawjson
from onceward.protocol.framing import EDGE, Event, EventReader, LineReader, Oversized
from onceward.protocol.jsonrpc import Malformed, Notification, Request, Response, RpcError

seeded = settings(
    derandomize=SCALE == 1,
    max_examples=100 * SCALE,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
any_bytes = documents | damaged(documents)
any_text = st.text(st.characters() | st.sampled_from(" \t\r\n\ud800\udfff"), max_size=8)


# Raw JSON


@seeded
@given(any_bytes)
@example(b'{"\\ud800":1,"a":1,"a":2}')
@example(b"\x0c[]")
@example(b"[1]\xc2\xa0")
def test_split_agrees_with_the_standard_library(data):
    assume(data.decode(errors="replace").encode() == data)  # `parse` checks that first.
    if not is_json(data):
        with pytest.raises(ValueError):
            rawjson.split(data)
        return
    parts, expected = rawjson.split(data), exact(data)
    if isinstance(expected, dict):
        assert {name: exact(part) for name, part in parts.items()} == expected
    elif isinstance(expected, list):
        assert [exact(part) for part in parts] == expected
    else:
        assert parts is None


@seeded
@given(documents)
def test_what_is_split_and_encoded_again_keeps_its_value_and_the_bytes_of_its_parts(data):
    parts = rawjson.split(data)
    assume(parts is not None)
    encoded = rawjson.encode(parts)
    assert exact(encoded) == exact(data)
    for part in parts.values() if isinstance(parts, dict) else parts:
        assert bytes(part) in data and bytes(part) in encoded


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | any_text,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
        max_leaves=6,
    )
)
def test_plain_values_are_encoded_as_the_standard_library_would(value):
    assert json.loads(rawjson.encode(value)) == json.loads(json.dumps(value))


@seeded
@given(documents)
def test_any_json_can_be_made_plain(data):
    def shape(value):
        if isinstance(value, dict):
            return {name: shape(member) for name, member in value.items()}
        if isinstance(value, list):
            return list(map(shape, value))
        return "a number" if type(value) in (int, float, tuple) else value

    assert shape(rawjson.plain(Raw(data))) == shape(exact(data))


@seeded
@given(documents)
@example(b'{"a":"\\ud800","a":"\\u00e9"}')
@example(b"1" + b"0" * 4400)
@example(b"[-0,1e4300,10e4300]")
def test_the_canonical_form_keeps_the_value_and_forgets_the_spelling(data):
    canonical = rawjson.canonical(Raw(data))
    assert exact(canonical) == exact(data)
    assert rawjson.canonical(Raw(texts.respell(exact(data)))) == canonical


def depth(value):
    """Of a value whose objects were read as lists, so that a repeated key hides nothing."""
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@seeded
@given(documents, st.integers(0, 3))
def test_depth_is_measured_exactly(data, wrappers):
    data = b"[" * wrappers + data + b"]" * wrappers
    levels = depth(exact(data, object_pairs_hook=lambda pairs: [value for _, value in pairs]))
    assert not rawjson.nests_deeper_than(data, levels)
    assert levels == 0 or rawjson.nests_deeper_than(data, levels - 1)


# JSON-RPC

nested_ids = texts.objects_of(texts.scalars, st.just('"id"'))
bodies = nested_ids | texts.arrays_of(nested_ids) | texts.values
ids = st.integers(-5, 10**20).map(str) | texts.scalars
strays = st.tuples(texts.strings.filter(lambda name: json.loads(name) != "id"), bodies)


@st.composite
def messages(draw):
    """Its members come in any order, and what they hold may look like an id."""
    members = [('"jsonrpc"', '"2.0"'), *draw(st.lists(strays, max_size=2))]
    members += draw(st.lists(st.tuples(st.just('"id"'), ids), max_size=1))
    kind = draw(st.sampled_from(["params", "result", "error"]))
    members += [(f'"{kind}"', draw(bodies))] + [('"method"', '"m"')] * (kind == "params")
    space = draw(texts.spaces)
    spelled = (f"{name}{space}:{space}{value}" for name, value in draw(st.permutations(members)))
    return f"{{{space}{f',{space}'.join(spelled)}{space}}}".encode()


def id_of(data):
    """The id of a message in valid JSON, if it is one that could be answered."""
    given = json.loads(data, parse_int=lambda text: int(text) if len(text) < 4000 else None)
    return given["id"] if type(given.get("id")) in (int, str) else None


@seeded
@given(any_bytes | damaged(messages()) | st.binary())
@example(b"[" * 100_000)
@example(b'"' + b"[" * 300 + b'\\"' + b"[" * 100_000)
@example(b'\\"' + b'"' + b"[" * 100_000)
def test_parse_never_raises_and_takes_only_json(data):
    parsed = jsonrpc.parse(data)
    if not isinstance(parsed, Malformed):
        assert is_json(data)
    elif parsed.code == jsonrpc.PARSE_ERROR:
        assert not is_json(data)
    for message in parsed if isinstance(parsed, list) else [parsed]:
        line = jsonrpc.serialize(message.refusal() if isinstance(message, Malformed) else message)
        assert is_json(line) and b"\n" not in line and b"\r" not in line


@seeded
@given(messages())
def test_a_message_keeps_its_own_id_and_its_body(data):
    parsed, expected = jsonrpc.parse(data), exact(data)
    assert getattr(parsed, "id", None) == id_of(data)
    for name in ["params", "result", "error"]:
        is_usable = name != "params" or "id" not in expected or id_of(data) is not None
        if isinstance(expected.get(name), dict) and is_usable:
            kind = Response if name != "params" else Request if "id" in expected else Notification
            assert isinstance(parsed, kind)
            assert exact(jsonrpc.serialize(parsed)).get(name, {}) == expected[name]


@seeded
@given(messages(), st.integers(0, 80), st.integers(0, 80))
@example(b'{"id":1234,"result":{}}', 8, 0)
@example(b'{"result":{"a":1,"id":7},"id":8}', 0, 30)
def test_the_ends_of_a_message_never_give_a_wrong_id(data, head, tail):
    found = jsonrpc.unreadable(0, "", data[:head], data[max(0, len(data) - tail) :])
    assert found.id in (None, id_of(data))


@seeded
@given(messages(), st.integers(0, 80))
def test_a_message_that_is_cut_short_never_gives_a_wrong_id(data, length):
    assume(length < len(data))
    assert jsonrpc.parse(data[:length]).id in (None, id_of(data))


@pytest.mark.parametrize(
    "template",
    [
        b'{"jsonrpc":"2.0","id":42,"result":%b}',
        b'{ "id" : 42 , "result" : %b , "jsonrpc" : "2.0" }',
        b'{"result":%b,"jsonrpc":"2.0","id":42}\r',
    ],
)
def test_an_id_at_either_end_of_a_long_answer_is_found(template):
    data = template % (b'{"id":7,"text":"%b","a":1,"id":7}' % (b"x" * 3 * EDGE))
    found = jsonrpc.read(Oversized(data[:EDGE], data[-EDGE:]), 100)
    assert (found.id, found.is_response) == (42, True)


# Framing

BOM = b"\xef\xbb\xbf"
line_ends = st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"])
fillers = st.sampled_from([b"", b"a", b" b", b"12", b"\0", b"\xff", b":", b"x" * 15, b"yz" * EDGE])
field_names = st.sampled_from([b"data:", b"data: ", b"data", b"id:", b"event: ", b"retry:", b":"])
fields = st.tuples(field_names, fillers, fillers, line_ends).map(b"".join)
streams = st.lists(fields | line_ends, max_size=12).map(b"".join)
limits = st.sampled_from([16, 30, EDGE, 3 * EDGE, 100 * EDGE])


def fed(reader, data, sizes):
    """What a reader gives for this data, in chunks of these sizes and then the rest."""
    given = []
    for size in [*sizes, len(data)]:
        given += reader.feed(data[:size])
        data = data[size:]
    return given


chunkings = st.lists(st.integers(0, 9) | st.integers(0, 2 * EDGE), max_size=30)


def assert_same(given, whole, limit):
    """Within the limit it is whole. Past it, only its two true ends are kept."""
    if len(whole) <= limit:
        assert given == whole
    else:
        assert whole.startswith(given.head) and whole.endswith(given.tail)
        for end in (given.head, given.tail):
            assert min(limit, EDGE - len(b"data: ")) <= len(end) <= EDGE


@seeded
@given(streams | damaged(streams), limits, chunkings)
def test_lines_are_the_same_however_they_arrive(data, limit, sizes):
    reader = LineReader(limit)
    lines = fed(reader, data, sizes) + reader.finish()
    expected = data.removesuffix(b"\n").split(b"\n") if data else []
    for line, whole in zip(lines, expected, strict=True):
        assert_same(line, whole, limit)


def events_in(stream):
    """The HTML standard's reading, but an event with only an id or a name is given too."""
    events, data, named, retry = [], [], {}, None
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM))[:-1]:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if not line:
            if any(data) or len(data) > 1 or named:
                kind = named.get(b"event") or "message"
                events.append(Event(b"\n".join(data), kind, named.get(b"id")))
            data, named = [], {}
        elif name == b"data":
            data.append(value)
        elif name in (b"id", b"event") and b"\0" not in value:
            named[name] = value.decode(errors="replace")
        elif name == b"retry" and re.fullmatch(rb"[0-9]{1,9}", value):
            retry = int(value) / 1000
    return events, retry


@seeded
@given(st.sampled_from([b"", BOM]), streams | damaged(streams), chunkings)
@example(b"", b"data:\ndata:a\n\n", [])
@example(b"", b"data:a\r\n\r\ndata:b\r\r", [7, 0, 1, 1])
@example(b"", b"data:a\n" + BOM + b"data:b\n\n", [])
def test_events_are_the_same_however_they_arrive(start, stream, sizes):
    reader = EventReader(100 * EDGE)
    assert (fed(reader, start + stream, sizes), reader.retry) == events_in(start + stream)


@seeded
@given(st.lists(st.lists(fillers, max_size=3).map(b"".join), max_size=4), limits, chunkings)
@example([b"x" * 17], 16, [])
def test_an_event_past_the_limit_keeps_its_ends_and_spares_the_next(lines, limit, sizes):
    stream = b"id: 1\n%b\ndata: next\n\n" % b"".join(b"data: %b\n" % line for line in lines)
    first, second = fed(EventReader(limit), stream, sizes)
    assert_same(first.data, b"\n".join(lines), limit)
    assert (first.id, second) == ("1", Event(b"next"))


@pytest.mark.parametrize(
    ("reader", "chunk"),
    [
        (LineReader, b"x" * 10_000),
        (EventReader, b"data: " + b"x" * 10_000),
        (EventReader, b"data: %b\n" % (b"x" * 10_000)),
        (EventReader, b"data:\n" * 200),
        (EventReader, b"id: %b\n" % (b"x" * 10_000)),
        (EventReader, b": %b\n" % (b"x" * 10_000)),
    ],
    ids=["line", "data line", "data lines", "empty data lines", "ids", "comments"],
)
def test_a_message_that_never_ends_takes_bounded_memory(reader, chunk):
    endless = reader(2 * EDGE)
    tracemalloc.start()
    try:
        for _ in range(500):
            assert endless.feed(chunk) == []
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 80_000


# Headers

MIRRORS = {"mcp-param-top": ("top",), "mcp-param-inner": ("outer", "inner")}
header_text = any_text | any_text.map("=?base64?{}?=".format)
mirrored = header_text.map(json.dumps) | texts.values
methods = st.sampled_from(["tools/call", "prompts/get", "resources/read", "tasks/get"])


def params_with(name, top="null", inner="null"):
    named = dict.fromkeys(["name", "uri", "taskId"], Raw(json.dumps(name)))
    return {**named, "arguments": Raw(f'{{"top":{top},"outer":{{"inner":{inner}}}}}')}


def check(built, method, params):
    headers.check(built, method, params, None)
    headers.check_mirrors(built, params, MIRRORS)


@seeded
@given(methods | header_text, header_text, mirrored, mirrored)
@example("tools/call", "a", "1e23", "1e400")
def test_built_headers_are_fit_for_http_and_pass_the_check(method, name, top, inner):
    params = params_with(name, top, inner)
    built = headers.build(method, params, MIRRORS)
    assert all(re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value) for value in built.values())
    check(built, method, params)


@seeded
@given(methods, st.lists(header_text, min_size=2, max_size=2, unique_by=json.dumps), st.data())
def test_a_header_that_is_missing_or_of_another_request_is_refused(method, names, data):
    mine, other = (params_with(name, json.dumps(name), json.dumps(name)) for name in names)
    built, wrong = headers.build(method, mine, MIRRORS), headers.build(method, other, MIRRORS)
    header = data.draw(st.sampled_from(sorted(built)))
    del built[header]
    if header != "mcp-method" and data.draw(st.booleans()):
        built[header] = wrong[header]
    with pytest.raises(RpcError, match=header):
        check(built, method, mine)


@seeded
@given(st.sampled_from(["sNaN", "NaN", "1e9999999999999999999", "4_2", "٤٢", "43"]) | header_text)
def test_only_a_spelling_of_the_same_number_passes_for_it(given):
    assume(not is_json(given.encode(errors="replace")) or json.loads(given) != 42)
    with pytest.raises(RpcError):
        headers.check_mirrors({"mcp-param-top": given}, params_with("a", "42"), MIRRORS)
