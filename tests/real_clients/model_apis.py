"""As much of four providers' streaming APIs as their clients need, for a model with one tool.

Each reads the tools on offer and the tools' results from a request, and writes the events of a
reply. A reply is a call, or else text.
"""

import json


def plain(content):
    """The text of a result, which is a string or a list of blocks."""
    if isinstance(content, str):
        return content
    return "\n".join(block.get("text", "") for block in content)


class Messages:
    """Anthropic's."""

    path = "/v1/messages"

    def tools(self, request):
        return [{"name": tool["name"]} for tool in request.get("tools", [])]

    def results(self, request):
        contents = (message["content"] for message in request["messages"])
        blocks = (block for content in contents if isinstance(content, list) for block in content)
        return [plain(block["content"]) for block in blocks if block["type"] == "tool_result"]

    def call(self, name, tool, arguments):
        block = {"type": "tool_use", "id": f"toolu_{name}", **tool, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        return self._events(name, block, delta, "tool_use")

    def text(self, name, text):
        delta = {"type": "text_delta", "text": text}
        return self._events(name, {"type": "text", "text": ""}, delta, "end_turn")

    def _events(self, name, block, delta, reason):
        tokens = {"input_tokens": 10, "output_tokens": 10}
        message = {"id": f"msg_{name}", "type": "message", "role": "assistant", "content": []}
        return [
            {"type": "message_start", "message": {**message, "model": "script", "usage": tokens}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": tokens},
            {"type": "message_stop"},
        ]


class Responses:
    """OpenAI's newer one, in which each server's tools have a namespace."""

    path = "/v1/responses"

    def tools(self, request):
        groups = (tool for tool in request.get("tools", []) if tool["type"] == "namespace")
        return [{"namespace": g["name"], "name": t["name"]} for g in groups for t in g["tools"]]

    def results(self, request):
        items = request["input"]
        return [plain(item["output"]) for item in items if item["type"] == "function_call_output"]

    def call(self, name, tool, arguments):
        item = {"type": "function_call", "call_id": f"call_{name}", **tool}
        return self._events(name, {**item, "arguments": json.dumps(arguments)})

    def text(self, name, text):
        content = [{"type": "output_text", "text": text}]
        return self._events(name, {"type": "message", "role": "assistant", "content": content})

    def _events(self, name, item):
        return [
            {"type": "response.created", "response": {"id": f"resp_{name}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{name}"}},
        ]


class ChatCompletions:
    """OpenAI's older one."""

    path = "/v1/chat/completions"

    def tools(self, request):
        return [{"name": tool["function"]["name"]} for tool in request.get("tools", [])]

    def results(self, request):
        return [plain(m["content"]) for m in request["messages"] if m["role"] == "tool"]

    def call(self, name, tool, arguments):
        function = {**tool, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call_{name}", "type": "function", "function": function}
        return self._events({"tool_calls": [call]}, "tool_calls")

    def text(self, name, text):
        return self._events({"content": text}, "stop")

    def _events(self, delta, reason):
        return [{"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}]


class GenerateContent:
    """Google's."""

    path = ":streamGenerateContent"

    def tools(self, request):
        groups = (tool.get("functionDeclarations", []) for tool in request.get("tools", []))
        return [{"name": function["name"]} for group in groups for function in group]

    def results(self, request):
        parts = (part for content in request["contents"] for part in content["parts"])
        answers = (p["functionResponse"]["response"] for p in parts if "functionResponse" in p)
        return ["\n".join(map(str, answer.values())) for answer in answers]

    def call(self, name, tool, arguments):
        return self._events({"functionCall": {"id": f"call_{name}", **tool, "args": arguments}})

    def text(self, name, text):
        return self._events({"text": text})

    def _events(self, part):
        content = {"role": "model", "parts": [part]}
        return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]
