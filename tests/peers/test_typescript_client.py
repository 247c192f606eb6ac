"""Both major versions of the official TypeScript client time out on a payment and retry."""

import json

import pytest
from installed import node_script
from rig import ONCEWARD, words

pytestmark = pytest.mark.parametrize("major", ["1", "2"])


def pay_with_one_retry(rig, major, server):
    run = rig.run([*node_script("retry.js"), major, *server])
    assert run.returncode == 0, run.stderr
    seen = json.loads(run.stdout)
    assert "pay" in seen["tools"] and seen["progress"][:1] == [1]
    assert "timed out" in seen["timeout"] and "paid held" in words(seen["retry"])


def test_directly_the_retry_pays_twice(rig, major):
    pay_with_one_retry(rig, major, [rig.remote()])
    assert rig.effects("held") == 2


def test_through_onceward_on_stdio_the_retry_pays_once(rig, major):
    pay_with_one_retry(rig, major, [*ONCEWARD, *rig.wrap()])
    assert rig.effects("held") == 1


def test_through_onceward_on_http_the_retry_pays_once(rig, major):
    _, port = rig.gateway(*rig.wrap())
    pay_with_one_retry(rig, major, [f"http://127.0.0.1:{port}/mcp"])
    assert rig.effects("held") == 1
