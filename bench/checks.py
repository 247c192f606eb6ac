"""A figure counts only if the work behind it was done, and done right."""

import time


class Failed(Exception):
    pass


def check(condition, complaint):
    if not condition:
        raise Failed(complaint)


def eventually(condition, within):
    give_up_at = time.monotonic() + within
    while not condition():
        if time.monotonic() > give_up_at:
            return False
        time.sleep(0.002)
    return True


def text_of(answer):
    """The text of a tool's result, or None for any kind of error."""
    result = answer.get("result")
    if result is None or result.get("isError"):
        return None
    return result["content"][-1]["text"]


def check_done(answer, ref):
    check(text_of(answer) == f"done {ref}", f"call {ref} got {str(answer)[:300]}")
