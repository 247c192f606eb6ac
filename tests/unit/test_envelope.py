"""What makes a packet, decided without a server."""

import json
import random
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packeting import packet

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.protocol.rawjson import Raw

PARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def read(**fields):
    return envelope.read(contract.parse(json.dumps(packet({}) | fields).encode()))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("context_id", "00000000-0000-0000-0000-000000000000"),
        ("context_id", "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF"),
        ("context_id", "11111111-1111-4111-8111-111111111111"),
        ("context_id", "12345678-1234-1234-1234-123456789012"),
        ("context_id", "12345678-1234-5678-1234-567812345678"),
        ("context_id", "01234567-89ab-cdef-0123-456789abcdef"),
        ("context_id", "fedcba98-7654-3210-fedc-ba9876543210"),
        ("context_id", "9f1c2b7e3d4a4c5e8f607a1b2c3d4e5f"),
        ("context_id", "9f1c2b7e-3d4a-4c5e-8f60-7a1b2c3d4e5f\n"),
        ("context_id", 7),
        ("timestamp", "2026-05-06T14:23:18"),
        ("timestamp", "2026-02-30T14:23:18Z"),
        ("timestamp", "2026-05-06T24:00:00Z"),
        ("timestamp", "2026-05-06"),
        ("timestamp", None),
        ("source", " "),
        ("source", "a\0b"),
        ("source", "\ud800"),
        ("source", "x" * 256),
        ("payload", None),
        ("metadata", []),
        ("trace_parent", "00-abc"),
    ],
)
def test_a_faulty_field_is_named(field, value):
    assert [fault.path for fault in read(**{field: value})[1]] == [f"$.{field}"]


@pytest.mark.parametrize(
    "fields",
    [
        {"timestamp": "2016-12-31t23:59:60.123456789z"},
        {"timestamp": "2026-05-06T14:23:18-00:00"},
        {"context_id": "123E4567-E89B-12D3-A456-426614174000"},
        {"context_id": str(uuid.uuid5(uuid.NAMESPACE_DNS, "example.org"))},
        {"source": "结账-1.0", "metadata": None, "trace_context": None, "later_field": 1},
        {"payload": None, "error": {"code": "X"}},
    ],
)
def test_what_the_rules_allow_is_taken(fields):
    assert read(**fields)[1] == []


def test_no_random_id_is_taken_for_a_degenerate_one():
    dice = random.Random(1)
    ids = (str(uuid.UUID(int=dice.getrandbits(128), version=4)) for _ in range(20_000))
    assert not any(map(envelope.fault_in_id, ids))


def test_the_older_name_of_the_trace_parent_is_read():
    assert read(trace_parent=PARENT)[0].trace_context == {"traceparent": PARENT}


@pytest.mark.parametrize(
    ("draft", "rule"),
    [
        ("http://json-schema.org/draft-04/schema#", {"minimum": 1, "exclusiveMinimum": True}),
        ("http://json-schema.org/draft-06/schema#", {"exclusiveMinimum": 1}),
        ("http://json-schema.org/draft-07/schema#", {"if": {"const": 1}, "then": False}),
        ("https://json-schema.org/draft/2019-09/schema", {"$ref": "#/$defs/two"}),
        ("https://json-schema.org/draft/2020-12/schema", {"$ref": "#/$defs/two"}),
    ],
)
def test_each_draft_is_checked_by_its_own_rules(draft, rule):
    schema = {"$schema": draft, "properties": {"n": rule}, "$defs": {"two": {"const": 2}}}
    assert contract.payload_faults(schema, Raw(b'{"n": 2}')) == []
    assert [f.path for f in contract.payload_faults(schema, Raw(b'{"n": 1}'))] == ["$.payload.n"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from([*envelope.Envelope.__struct_fields__]), JSON))
def test_any_packet_is_refused_or_can_be_written_back(fields):
    found, faults = read(**fields)
    try:
        contract.vet(found, faults, {"type": "object"}, 1000)
    except Refusal as refusal:
        assert refusal.status in (400, 413)
    else:
        assert envelope.read(contract.parse(envelope.write(found)))[1] == []
