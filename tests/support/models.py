"""A scripted model on loopback, which speaks both providers' wire formats.

It picks its turn by how many the request already holds, so a repeated request gets the same one.
"""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from waiting import PATIENCE

PROVIDERS = ["openai", "anthropic"]


@dataclass
class Say:
    """One turn. A call is a tool's name and its arguments, as a value or as raw text."""

    calls: list = field(default_factory=list)
    text: str = ""
    thought: str = ""
    is_cut: bool = False  # It reached the limit on its length.
    faults: list = field(default_factory=list)  # What the first requests for it get instead.
    call_id: str | None = None


@dataclass
class Seen:
    """A request, in a form that is the same for both providers."""

    body: dict
    key: str
    opening: str
    turns: list  # For each, its calls: (name, arguments, result).

    @property
    def results(self):
        return [result for turn in self.turns for _, _, result in turn]


class Endpoint(ThreadingHTTPServer):
    def __init__(self, provider):
        super().__init__(("127.0.0.1", 0), Handler)
        self.provider, self.script, self.requests = provider, [], []
        self.counts_tokens, self.released = True, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}" + ("/v1" if provider == "openai" else "")
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def asked(self):
        """The number of the turn that each request asked for, from 1."""
        return [len(request.turns) + 1 for request in self.requests]

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        endpoint = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path, read, write = FORMATS[endpoint.provider]
        assert self.path.partition("?")[0] == path
        key = self.headers.get("x-api-key") or self.headers["Authorization"].removeprefix("Bearer ")
        seen = Seen(body, key, *read(body))
        say = endpoint.script[len(seen.turns)]
        fault = say.faults.pop(0) if say.faults else None
        endpoint.requests.append(seen)
        if fault == "hang":
            endpoint.released.wait(PATIENCE)
        if isinstance(fault, int):
            error = {"type": "error", "error": {"type": "refused", "message": f"not with {key}"}}
            return self.send(fault, json.dumps(error).encode(), {"Retry-After": "0"})
        say = Say() if fault == "empty" else say
        ids = [say.call_id or f"c{len(seen.turns)}-{n}" for n, _ in enumerate(say.calls)]
        data = write(say, ids, 50 * endpoint.counts_tokens, body.get("stream"))
        headers = {"Content-Type": "text/event-stream"} if body.get("stream") else {}
        if fault == "cut":  # The connection ends early.
            headers["Content-Length"] = len(data)
        return self.send(
            200, data[: len(data) * 2 // 3] if fault in ("cut", "half") else data, headers
        )

    def send(self, status, data, headers):
        with contextlib.suppress(OSError):
            self.send_response(status)
            usual = {"Content-Type": "application/json", "Content-Length": len(data)}
            for name, value in (usual | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)


def text_of(content):
    return content if isinstance(content, str) else "".join(block["text"] for block in content)


def paired(turns, results):
    """As the providers do, this insists on one result for each call, and on ids that differ."""
    ids = [call_id for turn in turns for call_id, _, _ in turn]
    assert ids == [call_id for call_id, _ in results] and len(set(ids)) == len(ids)
    by_id = dict(results)
    return [[(name, given, by_id[call_id]) for call_id, name, given in turn] for turn in turns]


def read_openai(body):
    _, opening, *rest = body["messages"]
    turns = [
        [
            (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in message["tool_calls"]
        ]
        for message in rest
        if message["role"] == "assistant"
    ]
    results = [(m["tool_call_id"], text_of(m["content"])) for m in rest if m["role"] == "tool"]
    return text_of(opening["content"]), paired(turns, results)


def write_openai(say, ids, tokens, is_streamed):
    assert not is_streamed
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {
                "name": name,
                "arguments": given if isinstance(given, str) else json.dumps(given),
            },
        }
        for call_id, (name, given) in zip(ids, say.calls, strict=True)
    ]
    message = {"role": "assistant", "content": say.text or None, "tool_calls": calls or None}
    reason = "length" if say.is_cut else "tool_calls" if calls else "stop"
    return json.dumps(
        {
            "id": "answer",
            "object": "chat.completion",
            "created": 1,
            "model": "scripted",
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": tokens,
                "completion_tokens": tokens,
                "total_tokens": 2 * tokens,
            },
        }
    ).encode()


def read_anthropic(body):
    opening, *rest = body["messages"]
    turns = [
        [(b["id"], b["name"], b["input"]) for b in message["content"] if b["type"] == "tool_use"]
        for message in rest[::2]
    ]
    results = [(b["tool_use_id"], text_of(b["content"])) for m in rest[1::2] for b in m["content"]]
    return text_of(opening["content"]), paired(turns, results)


def write_anthropic(say, ids, tokens, is_streamed):
    assert not is_streamed
    blocks = [{"type": "thinking", "thinking": say.thought, "signature": "signed"}] * bool(
        say.thought
    )
    blocks += [{"type": "text", "text": say.text}] * bool(say.text)
    for call_id, (name, given) in zip(ids, say.calls, strict=True):
        blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": given})
    return json.dumps(
        {
            "id": "answer",
            "type": "message",
            "role": "assistant",
            "model": "scripted",
            "content": blocks,
            "stop_reason": "max_tokens" if say.is_cut else "tool_use" if ids else "end_turn",
            "usage": {"input_tokens": tokens, "output_tokens": tokens},
        }
    ).encode()


FORMATS = {
    "openai": ("/v1/chat/completions", read_openai, write_openai),
    "anthropic": ("/v1/messages", read_anthropic, write_anthropic),
}
