"""Conditions and templates: what they give, and that nothing but ExpressionError comes out."""

import contextlib
import subprocess
import sys
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onceward.core.expressions import MAX_OPERATORS, Condition, ExpressionError, Template

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def nested(depth):
    value = 1
    for level in range(depth):
        value = [value] if level % 2 else {"a": value}
    return value


ODD = {
    "huge": 10**400,
    "long": 2**70 + 1,
    "negative": -(2**63) - 1,
    "surrogate": "a\ud800b",
    "surrogate key": {"\udfff": 1},
    "nul": "a\0b",
    "deep": nested(200),
}
keys = st.sampled_from(["a", "b", "size", "if"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=3)
    | st.sampled_from([value for name, value in ODD.items() if name != "deep"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner),
    max_leaves=6,
)


def render(source, **args):
    return Template(source).render({"args": args})


def holds(source, **args):
    return Condition(source).holds({"args": args})


@pytest.mark.parametrize(
    ("amount", "expected"),
    [(101, True), (100, False), (100.5, True), (100.0, False), (2**63, True), (10**400, True)],
    ids=lambda value: str(value)[:8],
)
def test_numbers_compare_whatever_their_type(amount, expected):
    assert holds("args.amount > 100", amount=amount) is expected


def test_long_integers_that_differ_in_the_last_digit_are_not_equal():
    assert holds("args.a != args.b && args.a < args.b", a=2**100, b=2**100 + 1)
    assert holds("args.a == args.b", a=2**100 + 1, b=2**100 + 1)


@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
def test_an_odd_value_neither_fails_an_expression_nor_is_changed_by_it(odd):
    assert holds("args.amount > 100", amount=101, other=odd)
    assert render("{{ args.odd }}", odd=odd) == odd
    assert render("{{ [args.odd] }}", odd=odd) == [odd]
    assert render("x{{ (args.odd) }}", odd=odd) == render("x{{ args.odd }}", odd=odd)


@pytest.mark.parametrize("path", ["/etc/\ud800/../passwd", "/etc/\0/passwd"], ids=ascii)
def test_an_odd_character_does_not_hide_a_string_from_a_rule(path):
    assert holds("args.path.startsWith('/etc') && args.path.endsWith('passwd')", path=path)


def test_size_counts_characters():
    assert holds("size(args.s) == 2 && args.s.size() == 2 && size(args) == 2", s="é😀", size=1)
    assert render("{{ 'size(' + string(args.size) }}", size=1) == "size(1"


@pytest.mark.parametrize("value", [1, "true", None, [True]])
def test_a_condition_must_give_a_boolean(value):
    with pytest.raises(ExpressionError, match="neither true nor false"):
        holds("args.value", value=value)


def test_a_whole_expression_keeps_its_type_at_any_depth():
    source = {"n": "{{ args.n }}", "more": ["{{ args.n + 1 }}", " {{ args.n }}", 7, None]}
    assert render(source, n=1) == {"n": 1, "more": [2, " 1", 7, None]}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("é", "é"),
        (1, "1"),
        (1.0, "1"),
        (1.5, "1.5"),
        (True, "true"),
        (None, "null"),
        ({"b": [2.0], "a": "x"}, '{"a":"x","b":[2]}'),
    ],
)
def test_an_embedded_value_becomes_text(value, text):
    assert render("lock:{{ args.value }}", value=value) == f"lock:{text}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ '}}' }}", "}}"),
        ('{{ "\\"}}" }}!', '"}}!'),
        ("{{ r'\\' }}{{ '''it's }}''' }}", "\\it's }}"),
        ("{{ {'a': {'b': 1}} }}", {"a": {"b": 1}}),
        ("{{{'a': {'b': 1}}}}", {"a": {"b": 1}}),
        ("{{ '{{' }} }}", "{{ }}"),
    ],
)
def test_braces_inside_an_expression_do_not_end_it(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ args.to", "no `}}`"),
        ("{{ }}", "empty"),
        ("{{ args.to + }}", "not valid CEL"),
        ("{{ args.in }}", "not valid CEL"),
        ("{{ " + "1+" * 1000 + "1 }}", "operators"),
        ("{{ '" + "x" * 5000 + "' }}", "longer"),
        (float("nan"), "only JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_template_is_refused_when_it_is_compiled(source, cause):
    with pytest.raises(ExpressionError, match=cause):
        Template(source)


@pytest.mark.parametrize(
    ("before", "after"),
    [("(", ")"), ("[", "]"), ("1+", ""), ("", ".a"), ("", "[0]"), ("true?1:", ""), ("int(", ")")],
)
def test_the_deepest_expression_does_not_overflow_the_stack(before, after):
    with contextlib.suppress(ExpressionError):
        Template("{{ " + before * MAX_OPERATORS + "x" + after * MAX_OPERATORS + " }}").render(
            {"x": 1}
        )


@pytest.mark.parametrize("source", ["b'x'", "1.0 / 0.0", "{1: 2}", "duration('1s')"])
def test_a_result_must_be_json(source):
    with pytest.raises(ExpressionError, match="JSON cannot hold"):
        render("{{ " + source + " }}")


@pytest.mark.parametrize(
    "source",
    [
        "args[args.pin]",
        "args.pin + 1",
        "args.pin.a",
        "int(args.pin)",
        "timestamp(args.pin)",
        "'a'.matches(args.pin)",
        "args.number * args.number",
        "[1][args.number]",
        "size(args.number)",
    ],
)
def test_an_error_gives_no_value_away(source, capfd, caplog):
    args = {"pin": "(hunter2", "number": 987654321987}
    with pytest.raises(ExpressionError) as caught:
        render("{{ " + source + " }}", **args)
    told = "".join([*traceback.format_exception(caught.value), *capfd.readouterr(), caplog.text])
    assert "hunter2" not in told
    assert "987654321987" not in told


def test_an_error_names_the_expression_and_the_missing_field():
    with pytest.raises(ExpressionError, match=r"`args\.to`: there is no field `to`"):
        render("account:{{ args.to }}")


def test_names_are_the_variables_read():
    assert Condition("result.items.exists(i, type(i) == int && i == arg.n)").names == {
        "result",
        "arg",
    }
    assert Template({"a": ["{{ args.a }}"], "b": "{{ result.b }}!"}).names == {"args", "result"}


def test_a_plain_path_does_not_import_the_library():
    program = """if True:
        import sys
        from onceward.core.expressions import Condition, Template
        assert Template("a:{{ args.to[0]['x-y'] }}").render({"args": {"to": [{"x-y": 1}]}}) == "a:1"
        assert Condition("result.found").holds({"result": {"found": True}})
        assert "cel" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@seeded
@given(
    st.lists(st.sampled_from([".a", ".b", ".size", ".if", "[0]", "[1]", "['a']"]), max_size=3),
    values,
)
def test_a_plain_path_gives_what_the_library_gives(steps, args):
    def outcome(source):
        try:
            return Template("{{ " + source + " }}").render({"args": args})
        except ExpressionError as error:
            return ExpressionError, str(error).partition("`: ")[2]

    path = "args" + "".join(steps)
    assert outcome(path) == outcome(f"({path})")


PIECES = (
    "{{ }} { } ' \" ''' r' \\ ( ) [ ] , : ? . + - * / % == < && || ! // é \ud800 \0 \t \n "
    "args args.a size( has( int( .map(x, .all(x, x 0 1.5 1u 'a' null in 9223372036854775807 1e999"
)


@seeded
@given(st.lists(st.sampled_from(PIECES.split(" ")), max_size=8).map("".join), values)
def test_any_text_gives_a_value_or_an_expression_error(text, args):
    for source in (text, "{{ " + text + " }}"):
        with contextlib.suppress(ExpressionError):
            Template(source).render({"args": args})
    with contextlib.suppress(ExpressionError):
        assert Condition(text).holds({"args": args}) in (True, False)


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("args.a.b + size(args.list)", 3),
        ("has(args.a.c) || has(args.none)", False),
        ("size(args.a) + size(args)", 4),
        ("args.list.map(args, args + 1)", [2, 3]),
        ("{'args': args.a}.args.b + 0", 1),
        ("'b' in args.a && args['text'] != ''", True),
        ("args.text.replace('a', 'o').split(' ')", ["o", "b", "o"]),
        ("args.text.replaceEach(['a', 'a'], ['x', 'y'])", "x b y"),
        ("args.text.replaceEach(['z'], [''])", None),
    ],
)
def test_an_expression_gets_all_that_it_reads(source, value):
    args = {"a": {"b": 1}, "list": [1, 2], "text": "a b a"}
    assert Template(f"{{{{ {source} }}}}").render({"args": args}) == value
