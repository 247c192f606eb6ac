"""The guard for calls without a key, where its verdict turns on a race too narrow to stage."""

import pytest
from msgspec import structs
from test_batch import request

from onceward.core.operation import Moment, State
from onceward.core.repeats import Verdict, judge_without_key


@pytest.mark.parametrize(
    ("node", "waited", "verdict"),
    [
        ("another", 0.001, Verdict.AWAIT_DELIVERY),
        ("another", 0.06, Verdict.RUN),
        ("node", 0.001, Verdict.RUN),
    ],
)
def test_an_equal_write_waits_to_see_if_the_node_of_the_first_has_just_died(node, waited, verdict):
    call = request(1, created_at=100, updated_at=100, deadline_at=200).operation
    running = structs.replace(call, state=State.RUNNING, attempts=1, delivery_node=node)
    facts = {"now": Moment(100.1, "boot", 0), "repeat_window": 60, "overtaken": lambda _: False}
    assert judge_without_key(call, [running], **facts, waited=waited)[0] is verdict


@pytest.mark.parametrize(("waited", "verdict"), [(0.5, Verdict.AWAIT_DELIVERY), (2, Verdict.RUN)])
def test_an_equal_write_waits_only_for_the_delivery_of_one_that_came_before_it(waited, verdict):
    call = request(1, created_at=100, updated_at=100, deadline_at=200).operation
    answered = structs.replace(call, state=State.SUCCEEDED, created_at=99, claimed_at=99)
    facts = {"now": Moment(100, "boot", 0), "repeat_window": 60, "overtaken": lambda _: False}
    assert judge_without_key(call, [answered], **facts, waited=waited)[0] is verdict
