"""The guard for calls without a key, where its verdict turns on a race too narrow to stage."""

import pytest
from msgspec import structs
from test_batch import request

from onceward.core.operation import Moment, State
from onceward.core.repeats import Verdict, judge_without_key


@pytest.mark.parametrize(
    ("node", "is_just_in", "verdict"),
    [
        ("another", True, Verdict.AWAIT_DELIVERY),
        ("another", False, Verdict.RUN),
        ("node", True, Verdict.RUN),
    ],
)
def test_an_equal_write_waits_to_see_if_the_node_of_the_first_has_just_died(
    node, is_just_in, verdict
):
    call = request(1, created_at=100, updated_at=100, deadline_at=200).operation
    running = structs.replace(call, state=State.RUNNING, attempts=1, delivery_node=node)
    facts = {"now": Moment(100.1, "boot", 0), "repeat_window": 60, "overtaken": lambda _: False}
    assert judge_without_key(call, [running], **facts, is_just_in=is_just_in)[0] is verdict
