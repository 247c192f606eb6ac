"""Tools that run as tasks: `job`, and those that the conformance suite calls by name."""

import time

import tasks
from calls import Refusal, question, text
from tools import WRITE, describe, pay


def job(call):
    def work(call):
        if call.args.get("ask"):
            call.ask(who=question("elicitation", call.args["ref"]))
        return pay(call)

    return tasks.run(call, work, required=True)


def greet(call):
    return text(f"Hello, {call.args.get('name')}!")


def slow_compute(call):
    def work(call):
        time.sleep(call.args.get("seconds", 0))
        return text("computed")

    return tasks.run(call, work)


def failing_job(call):
    return tasks.run(call, lambda call: text("the job failed", isError=True), required=True)


def protocol_error_job(call):
    def work(call):
        raise Refusal(-32603, "the job broke")

    return tasks.run(call, work)


def confirm_delete(call):
    confirm = question("elicitation", "Delete?")
    return tasks.run(call, lambda call: text(str(call.ask(confirm=confirm))))


def multi_input(call):
    questions = {key: question("elicitation", key) for key in ["first", "second"]}
    return tasks.run(call, lambda call: text(str(call.ask(**questions))))


def test_tool_with_task(call):
    answers = call.ask(user_name=question("elicitation", "Your name?"))
    return tasks.run(call, lambda call: text(f"Hello, {answers['user_name']}"), required=True)


SUPPORT = {
    "forbidden": [greet],
    "optional": [slow_compute, protocol_error_job, confirm_delete, multi_input],
    "required": [job, failing_job, test_tool_with_task],
}
OFFERED = {
    tool.__name__: (describe(tool.__name__, WRITE, execution={"taskSupport": support}), tool)
    for support, group in SUPPORT.items()
    for tool in group
}
