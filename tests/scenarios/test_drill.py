"""`onceward drill` tries a rule on the real server, and `doctor` holds it against the schemas."""

import json

import pytest
from rig import RECONCILE

FOUND = "result.structuredContent.found"
UNDO = '[servers.bank.tools.pay.undo]\ntool = "edit"\narguments = { ref = "undo {{ args.ref }}" }\n'


def drill(rig, **arguments):
    return rig.cli("drill", "pay", json.dumps({"ref": "a", **arguments}), "--yes")


@pytest.mark.parametrize(
    ("done", "status", "writes", "said"),
    [
        (FOUND, 0, 1, "cannot tell this write from an equal one"),
        ("result.structuredContent.fuond", 1, 0, "no field `fuond`"),
        ("true", 1, 0, 'already says "done"'),
        ("false", 1, 1, 'still says "not done"'),
    ],
)
def test_a_drill_tells_a_right_rule_from_a_wrong_one(rig, done, status, writes, said):
    rig.configure(RECONCILE.replace(FOUND, done) + UNDO)
    run = drill(rig)
    assert (run.returncode, rig.effects("a"), len(rig.events("end"))) == (status, writes, writes)
    assert run.stdout.startswith("This makes one real write") and said in run.stdout
    assert [it["source"] for it in rig.operations(tool="pay")] == ["drill"] * writes
    assert rig.operations("unknown") == []


def test_a_rule_that_looks_for_the_operation_gets_no_warning_and_recovers_the_result(rig):
    rule = RECONCILE.replace('ref = "{{ args.ref }}"', 'token = "{{ operation.id }}"')
    more = 'result = "result.structuredContent.total"\nsettle = "30s"'
    rig.configure(f'[servers.bank.tools.pay]\nkey_argument = "token"\n{rule}{more}')
    run = drill(rig, deduplicates=True)
    assert run.returncode == 0 and "warning" not in run.stdout
    assert '"7"' in run.stdout and "allows for that, is 30" in run.stdout


def test_nothing_is_written_unasked_or_without_a_rule(rig):
    assert drill(rig).returncode == 1
    rig.configure(RECONCILE)
    for words in (["pay", '{"ref": "a"}'], ["echo", "{}", "-y"], ["pay", "{", "-y"], ["x", "{}"]):
        assert rig.cli("drill", *words).returncode == 2, words
    assert rig.events("call") == []


@pytest.mark.parametrize(
    "rule", [RECONCILE.replace('"receipt"', '"edit"'), UNDO.replace('"edit"', '"receipt"')]
)
def test_a_rule_that_takes_a_write_for_a_read_or_the_reverse_writes_nothing(rig, rule):
    rig.configure(rule)
    run = drill(rig)
    assert run.returncode == 1 and " read" in run.stderr and rig.events("call") == []


def test_a_wrong_undo_is_reported(rig):
    rig.configure(UNDO.replace("args.ref", "result.structuredContent.id"))
    run = drill(rig)
    assert run.returncode == 1 and "The write may stand" in run.stdout


@pytest.mark.parametrize(
    ("rules", "code", "named"),
    [
        (RECONCILE + UNDO, None, ""),
        (RECONCILE.replace("{ ref", "{ rfe"), "rule_arguments", "nearest is `ref`"),
        (RECONCILE.replace('"receipt"', '"edit"'), "rule_writes", "`edit`"),
        (RECONCILE.replace("structuredContent", "structured"), "rule_field", "result.structured`"),
        (RECONCILE.replace("args.ref", "args.reff"), "rule_field", "`args.reff`"),
        (UNDO.replace('"edit"', '"pay"').partition("arguments")[0], "rule_arguments", "required"),
        (UNDO.replace('"edit"', '"eddit"'), "unknown_tool", "nearest is `edit`"),
        (
            UNDO.replace("pay", "bill").replace("args.ref", "result.structuredContent.totl"),
            "rule_field",
            "nearest is `total`",
        ),
    ],
)
def test_doctor_holds_rules_against_the_schemas(rig, rules, code, named):
    rig.configure(rules)
    findings = map(json.loads, rig.cli("doctor", "--json").stdout.splitlines())
    found = [each for each in findings if each["level"] in ("fault", "warning")]
    assert [each["code"] for each in found] == [code] * bool(code)
    assert named in json.dumps(found) and rig.events("call") == []
