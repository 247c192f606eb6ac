"""The witness's own tasks, as the extension defines them and as 2025-11-25 does."""

import copy
import threading
import time
import uuid

from calls import META, Refusal
from journal import record

EXTENSION = META + "tasks"
TASKS = {}


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Task:
    """Runs `work` on a copy of the call, whose questions wait for `tasks/update`."""

    def __init__(self, call, work):
        self.id, self.created, self.modern = str(uuid.uuid4()), now(), call.modern
        self.status, self.outcome = "working", {}
        self.questions, self.answers = {}, {}
        self.changed = threading.Condition()
        TASKS[self.id] = self
        record("task", task=self.id)
        inner = copy.copy(call)
        inner.ask, inner.send = self.ask, lambda data: None
        threading.Thread(target=self.run, args=(inner, work), daemon=True).start()

    def run(self, call, work):
        try:
            result = work(call)
        except Refusal as refusal:
            self.end("failed", error=refusal.error)
        else:
            failed = result.get("isError") and not self.modern
            self.end("failed" if failed else "completed", result=result)

    def end(self, status, **outcome):
        with self.changed:
            if not self.ended():
                self.status, self.outcome = status, outcome
                self.changed.notify_all()

    def ended(self):
        return self.status != "working"

    def ask(self, **requests):
        with self.changed:
            self.questions.update(requests)
            self.changed.wait_for(lambda: not self.questions)
            return self.answers

    def fields(self):
        status = "input_required" if self.questions and not self.ended() else self.status
        times = {"createdAt": self.created, "lastUpdatedAt": now()}
        ttl, poll = ("ttlMs", "pollIntervalMs") if self.modern else ("ttl", "pollInterval")
        return {"taskId": self.id, "status": status, **times, ttl: 600_000, poll: 50}


def declared(call):
    return EXTENSION in call.capabilities.get("extensions", {})


def require_extension(call):
    if call.modern and not declared(call):
        required = {"requiredCapabilities": {"extensions": {EXTENSION: {}}}}
        raise Refusal(-32021, "Missing required client capability", required)


def run(call, work, *, required=False):
    """A handle if the caller takes tasks, and otherwise the result of the work."""
    if call.modern and declared(call):
        return {"resultType": "task", **Task(call, work).fields()}
    if not call.modern and "task" in call.params:
        return {"task": Task(call, work).fields()}
    if required:
        require_extension(call)
        raise Refusal(-32601, "This tool runs only as a task")
    return work(call)


def find(call):
    require_extension(call)
    if task := TASKS.get(call.params.get("taskId")):
        return task
    raise Refusal(-32602, "Unknown task")


def get(call):
    task = find(call)
    with task.changed:
        fields = task.fields()
        if fields["status"] == "input_required":
            return {**fields, "inputRequests": dict(task.questions)}
        return {**fields, **task.outcome} if call.modern else fields


def update(call):
    task = find(call)
    with task.changed:
        for key, answer in call.params.get("inputResponses", {}).items():
            if task.questions.pop(key, None):
                task.answers[key] = answer
        task.changed.notify_all()
    return {}


def cancel(call):
    task = find(call)
    if task.ended() and not call.modern:
        raise Refusal(-32602, "The task has ended")
    task.end("cancelled")
    return {} if call.modern else task.fields()


def result(call):
    task = find(call)
    with task.changed:
        task.changed.wait_for(task.ended)
    if "result" not in task.outcome:
        raise Refusal(**task.outcome.get("error", {"code": -32603, "message": "Cancelled"}))
    return {**task.outcome["result"], "_meta": {META + "related-task": {"taskId": task.id}}}


def listing(call):
    return {"tasks": [task.fields() for task in TASKS.values()]}
