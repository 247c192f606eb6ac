"""`validate` holds arguments and results to a tool's own schemas."""

import json

from rig import code, operation, words


def bill(total):
    return {
        "ref": "a",
        "result": json.dumps({"content": [], "structuredContent": {"total": total}}),
    }


def test_nothing_is_checked_unless_asked(rig):
    client = rig.stdio()
    assert words(client.call("pay", {"ref": 7})) == "paid 7"
    assert client.call("bill", bill("many"))["structuredContent"] == {"total": "many"}


def test_invalid_arguments_are_refused_with_their_path(rig):
    rig.configure("validate = true")
    client = rig.stdio()
    for arguments in [{"ref": 7}, {}]:
        refusal = client.call("pay", arguments)
        assert code(refusal) == "INVALID_ARGUMENTS" and "ref" in words(refusal)
    assert not rig.calls()
    assert words(client.call("pay", {"ref": "a"})) == "paid a"


def test_an_invalid_result_is_reported_and_its_write_is_not_repeated(rig):
    rig.configure("validate = true")
    client = rig.stdio()
    for _ in range(2):
        result = client.call("bill", bill("many"), key="k")
        assert code(result) == "INVALID_RESULT" and "total" in words(result)
        assert operation(result)["state"] != "aborted"
    assert rig.effects() == ["a"]
    assert client.call("bill", bill(3))["structuredContent"] == {"total": 3}


def test_an_error_result_need_not_fit_the_output_schema(rig):
    rig.configure("validate = true")
    assert words(rig.stdio().call("bill", {"ref": "a", "fault": "error"})) == "declined a"
