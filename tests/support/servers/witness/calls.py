"""A connection's state, and one request as the code that answers it sees it."""

import itertools
import json
import queue
import threading

from options import NEW

META = "io.modelcontextprotocol/"
LEVELS = ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]
NEEDS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling"}
NEEDS["roots/list"] = "roots"


class Refusal(Exception):
    """Becomes a JSON-RPC error."""

    def __init__(self, code, message, data=None):
        self.error = {"code": code, "message": message, **({"data": data} if data else {})}


class Interim(Exception):
    """Ends a round early, with a result that asks for input."""

    def __init__(self, result):
        self.result = result


def encode(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode()


def text(value, **more):
    return {"content": [{"type": "text", "text": value}], **more}


class Session:
    """`send` takes the messages that belong to no request."""

    def __init__(self, send):
        self.send = send
        self.revision, self.capabilities, self.level = None, {}, "info"
        self.subscriptions, self.calls, self.replies = set(), {}, {}
        self.ids = itertools.count(1)


class Call:
    """`send` takes this request's notifications, and `end` its answer."""

    def __init__(self, session, message, send, end):
        self.session, self.send, self.end = session, send, end
        self.id, self.method = message["id"], message["method"]
        self.params = message.get("params") or {}
        self.args = self.params.get("arguments") or {}
        self.meta = self.params.get("_meta") or {}
        self.modern = META + "protocolVersion" in self.meta
        self.revision = NEW if self.modern else session.revision
        self.capabilities = self.meta.get(META + "clientCapabilities", session.capabilities)
        self.cancelled = threading.Event()

    def notify(self, method, **params):
        self.send(encode(method=f"notifications/{method}", params=params))

    def progress(self, step, **more):
        if "progressToken" in self.meta:
            self.notify("progress", progressToken=self.meta["progressToken"], progress=step, **more)

    def log(self, level, data):
        wanted = self.meta.get(META + "logLevel") if self.modern else self.session.level
        if wanted and LEVELS.index(level) >= LEVELS.index(wanted):
            self.notify("message", level=level, data=data)

    def ask(self, **requests):
        """Puts questions to the client in its era's way. Answers come under the same keys."""
        missing = {NEEDS[request["method"]] for request in requests.values()}
        if missing := missing - set(self.capabilities):
            if not self.modern:
                raise Refusal(-32603, f"the client lacks {sorted(missing)}")
            required = {"requiredCapabilities": {name: {} for name in missing}}
            raise Refusal(-32021, "Missing required client capability", required)
        if self.modern:
            return self.ask_by_round(requests)
        return {key: self.request(**request) for key, request in requests.items()}

    def ask_by_round(self, requests):
        # The state carries earlier rounds' answers, so a relay that alters it is found out.
        try:
            known = json.loads(self.params.get("requestState", "{}"))
        except ValueError:
            raise Refusal(-32602, "not our requestState") from None
        known.update(self.params.get("inputResponses", {}))
        if unanswered := {key: value for key, value in requests.items() if key not in known}:
            result = {"inputRequests": unanswered, "requestState": json.dumps(known)}
            raise Interim({"resultType": "input_required", **result})
        return {key: known[key] for key in requests}

    def request(self, method, params):
        request_id = next(self.session.ids)
        box = self.session.replies[request_id] = queue.Queue()
        self.send(encode(id=request_id, method=method, params=params))
        reply = box.get()
        if "error" in reply:
            raise Refusal(-32603, f"the client refused {method}: {reply['error']['message']}")
        return reply["result"]


def question(kind, prompt):
    """An input request: `kind` is elicitation, sampling or roots."""
    if kind == "roots":
        return {"method": "roots/list", "params": {}}
    if kind == "sampling":
        messages = [{"role": "user", "content": {"type": "text", "text": prompt}}]
        params = {"messages": messages, "maxTokens": 10}
        return {"method": "sampling/createMessage", "params": params}
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    return {
        "method": "elicitation/create",
        "params": {"message": prompt, "requestedSchema": schema},
    }
