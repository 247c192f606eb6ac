"""Resources, templates, prompts and completion, and the paging of every list."""

from calls import Refusal, question
from options import OPTIONS

ROOT = f"{OPTIONS.name}://"
RESOURCES = [{"uri": ROOT + name, "name": name} for name in ["rates", "terms", "hours"]]
TEMPLATES = [
    {"uriTemplate": f"{ROOT}{name}/{{id}}", "name": name} for name in ["account", "card", "loan"]
]
PROMPTS = [{"name": name, "arguments": [{"name": "who"}]} for name in ["greet", "thank", "consult"]]


def page(call, field, items):
    cursor = call.params.get("cursor")
    if OPTIONS.endless:
        number = int(cursor or 0) + 1
        return {field: [{**items[0], "name": f"item{number}"}], "nextCursor": str(number)}
    # The second page's cursor is "", which a careless relay takes for the end.
    if cursor and not cursor.isdigit():
        raise Refusal(-32602, "Invalid cursor")
    start = 0 if cursor is None else int(cursor or OPTIONS.page)
    end = start + OPTIONS.page
    more = {"nextCursor": str(end) if start else ""} if end < len(items) else {}
    return {field: items[start:end], **more}


def read_resource(call):
    uri = call.params["uri"]
    listed = any(resource["uri"] == uri for resource in RESOURCES)
    if not listed and not uri.startswith(f"{ROOT}account/"):
        raise Refusal(-32602 if call.modern else -32002, "Resource not found", {"uri": uri})
    cache = {"ttlMs": 60_000, "cacheScope": "public"} if call.modern and "terms" in uri else {}
    return {"contents": [{"uri": uri, "text": f"{OPTIONS.name} holds {uri}"}], **cache}


def get_prompt(call):
    name, who = call.params["name"], call.args.get("who")
    if all(prompt["name"] != name for prompt in PROMPTS):
        raise Refusal(-32602, f"Unknown prompt: {name}")
    if name == "consult":
        who = call.ask(who=question("elicitation", "Whom?"))["who"]["content"]["name"]
    content = {"type": "text", "text": f"{OPTIONS.name}: {name} {who}"}
    return {"messages": [{"role": "user", "content": content}]}


def complete(call):
    target = call.params["ref"].get("name") or call.params["ref"]["uri"]
    return {"completion": {"values": [OPTIONS.name, target, call.params["argument"]["value"]]}}
