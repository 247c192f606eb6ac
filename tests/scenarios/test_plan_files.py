"""A plan file is read as people write it, and all its faults are told at once, by their lines."""

import json
from pathlib import Path

import jsonschema_rs
import pytest
from planning import plan, step

from onceward.plans import PlanError, PlanFile, shape
from onceward.plans.checker import compile_plan

ROOT = Path(__file__).parents[2]
FAULTY = """\
name: faulty
inputs:
  who: {type: string}
steps:
  - id: a
    tool: pey
  - id: a
    tool: pay
    when: "1 +"
  - id: b
    tool: pay
    needs: []
    arguments: {ref: "{{ steps.a.result }}", card: "4111"}
    dedline: 5s
  - id: c
    tool: pay
    needs: [nobody]
    until: inputs.whom
  - id: d
    tool: edit
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "plan.yaml").write_bytes(text.encode(encoding))
    return PlanFile(tmp_path / "plan.yaml").data


def test_every_fault_is_told_with_its_line_before_any_step_runs(rig):
    rig.configure('redact = ["card"]\ndeny = ["edit"]')
    (rig.home / "plan.yaml").write_text(FAULTY)
    refusal = rig.cli("plan", "run", "plan.yaml")
    assert refusal.returncode == 2 and not rig.events("call")
    for fault in [
        "3: inputs.who: no value",
        "6: steps[0].tool: there is no tool `pey`; the nearest is `pay`",
        "7: steps[1].id: `a` is already",
        "9: steps[1].when: `1 +`: not valid CEL",
        "13: steps[2].arguments: step `a` does not come before",
        "13: steps[2].arguments: `card` is redacted",
        "14: steps[2].dedline: unknown field; the nearest valid name here is `deadline`",
        "17: steps[3].needs: there is no step `nobody`",
        "18: steps[3].until: there is no input `whom`",
        "18: steps[3].until: only a read can be polled",
        "20: steps[4].tool: the configuration does not allow `edit`",
    ]:
        assert f"plan.yaml:{fault}" in refusal.stderr
    assert len(refusal.stderr.splitlines()) == 11


def test_the_same_key_with_another_plan_or_other_inputs_is_refused(rig):
    inputs = {"n": {"type": "integer", "default": 1}, "text": {"default": "x"}}
    paying = step("a", n="{{ inputs.n }}", text="{{ inputs.text }}")
    run = (*plan(rig, paying, inputs=inputs), "--input", "text=007")
    assert rig.cli(*run, "--input", "n=2").returncode == 0
    other_inputs = rig.cli(*run)
    plan(rig, paying, step("b"), inputs=inputs)
    for refusal in (other_inputs, rig.cli(*run, "--input", "n=2")):
        assert refusal.returncode == 2 and "KEY_REUSED" in refusal.stderr
    assert [call["args"] for call in rig.calls()] == [{"ref": "a", "n": 2, "text": "007"}]


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ([{**step("a"), "needs": "b"}, step("b")], "wait for each other: a -> b -> a"),
        ([{**step("a"), "when": "size(steps) > 0"}], "name the step to read"),
        ([{**step("a"), "when": "result.isError"}], "no variable `result` here"),
        ([{**step("a"), "when": None}], "it is empty"),
        ([{**step("a"), "approve": "yes"}], "expected true, false"),
        ([{**step("a"), "every": "1s"}], "needs an `until`"),
        ([step("a", amount=float("nan"))], "only JSON values"),
        ([step("a/b")], "letters, digits"),
        (["pay"], "expected a mapping"),
        ([], "from 1 to"),
    ],
)
def test_a_fault_is_named(steps, fault):
    (found,) = compile_plan({"name": "x", "steps": steps})[1]
    assert fault in found.cause


def test_only_what_json_would_take_for_a_number_or_a_boolean_is_one(tmp_path):
    text = ["no", "on", "12:30", "007", "0x1F", "1_000", "2026-01-01", ".inf", "1e3", "+31"]
    data = read(tmp_path, f"text: [{', '.join(text)}]\non: [true, null, -5, 1.5, '5', !!str 5]")
    assert data == {"text": text, "on": [True, None, -5, 1.5, "5", "5"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_anchors_reads_the_same(tmp_path, encoding):
    text = "---\r\na: &base {x: é, y: 1}\r\nb:\r\n  <<: *base\r\n  y: 2\r\n"
    assert read(tmp_path, text, encoding)["b"] == {"x": "é", "y": 2}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("a: 1\nwhen: !steps.a.skipped", ":2: YAML takes a leading `!` for a tag"),
        ("a: !!python/name:os.getcwd ''", "a plan has none"),
        ("ref: {{ inputs.x }}", "put the text in quotes"),
        ("a: 1\na: 2", ":2: `a` is given twice"),
        ("a:\n\tb: 1", "indent with spaces"),
        ("a: 1\nb:\u00a02\nc: 3", "line 2 has a no-break space"),
        ("a: {b:\u00a02}", "no-break space after its colon"),
        ("a: 1\n---\nb: 2", "a second document"),
        ("a: &a [*a]", "too large"),
        pytest.param("a: " + "[" * 150, "nested deeper", id="deep"),
        pytest.param("a: " + "[" * 100_000, "nest", id="deeper than the stack"),
        ("", "expected a plan"),
    ],
)
def test_yaml_that_would_be_misread_is_refused(tmp_path, text, fault):
    with pytest.raises(PlanError) as refusal:
        read(tmp_path, text)
    assert fault in str(refusal.value)


def test_the_published_schema_is_current_and_fits_the_examples():
    schema = json.loads((ROOT / "docs" / "plan.schema.json").read_text())
    assert schema == json.loads(json.dumps(shape.json_schema()))
    validator = jsonschema_rs.validator_for(schema)
    for example in ("safe/open.yaml", "release/release.yaml"):
        validator.validate(PlanFile(ROOT / "examples" / example).data)
    assert not validator.is_valid({"name": "x", "steps": [{"id": "a"}]})
