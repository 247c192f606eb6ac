"""Rewrites requests and answers for a peer of another revision. Equal revisions change nothing."""

from typing import Any

from onceward.protocol import mcp
from onceward.protocol.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, Answer
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, as_object, encode, items, members, plain, string

_CACHED = (*mcp.LISTS, "server/discover", "resources/read")
_NEW_ERA_FIELDS = ("resultType", "ttlMs", "cacheScope")
# Each kind of content that some clients are too old for, and the revision that brought it.
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def stamp(client: Client) -> Fields:
    """The `_meta` keys that every request to a new-era server must carry."""
    capabilities = {name: value for name, value in client.capabilities.items() if name != "tasks"}
    if not client.is_new and "roots" in capabilities:
        capabilities["roots"] = {}  # Changes to roots have no new-era form.
    meta: Fields = {mcp.PROTOCOL_VERSION: mcp.NEW, mcp.CLIENT_CAPABILITIES: capabilities}
    if client.info is not None:
        meta[mcp.CLIENT_INFO] = client.info
    # An old client that never set a level expects logs, and the new era sends none unasked.
    if level := client.log_level or (None if client.is_new else "debug"):
        meta[mcp.LOG_LEVEL] = level
    return meta


def answer_for(client: Client, method: str, answer: Answer, server_info: Any) -> Answer:
    if answer.is_error:
        return _error_for(client, answer)
    if client.is_new:
        return Answer(_new_result(method, answer.body, server_info))
    result = answer.body
    if "resultType" in result:
        result = {name: value for name, value in result.items() if name not in _NEW_ERA_FIELDS}
        result = _objects_only(method, mcp.without_meta(result, mcp.SERVER_INFO))
    if client.revision < "2025-06-18":
        result = _older_content(method, result, client.revision)
    return answer if result is answer.body else Answer(result)


def _new_result(method: str, result: Fields, server_info: Any) -> Fields:
    result = {"resultType": "complete", **result}
    if method in _CACHED and string(result["resultType"]) == "complete":
        result = {"ttlMs": 0, "cacheScope": "private", **result}
    result["_meta"] = {mcp.SERVER_INFO: server_info, **(as_object(result.get("_meta")) or {})}
    return result


def _error_for(client: Client, answer: Answer) -> Answer:
    code = answer.error_code
    if client.is_new and code == mcp.RESOURCE_NOT_FOUND:
        code = INVALID_PARAMS
    elif client.is_new and code == mcp.URL_ELICITATION_REQUIRED:
        code = INTERNAL_ERROR
    else:
        return answer
    return Answer({**answer.body, "code": code}, True)


def missing_resource_for_old_client(answer: Answer) -> Answer:
    """A new-era server's -32602 for `resources/read`, as the old era says it."""
    if answer.error_code != INVALID_PARAMS:
        return answer
    return Answer({**answer.body, "code": mcp.RESOURCE_NOT_FOUND}, True)


def url_elicitations_as_input(answer: Answer) -> Answer:
    """Error -32042 means "visit these pages, then ask again", which is a round of input."""
    wanted = items(members(answer.body.get("data")).get("elicitations"))
    if answer.error_code != mcp.URL_ELICITATION_REQUIRED or not wanted:
        return answer
    requests = {
        f"url-{number}": input_request("elicitation/create", members(params))
        for number, params in enumerate(wanted, 1)
    }
    return Answer({"resultType": "input_required", "inputRequests": requests})


def input_request(method: str, params: Fields) -> Fields:
    """An old-era server request, as an entry of `inputRequests`."""
    params = {name: value for name, value in params.items() if name != "elicitationId"}
    return {"method": method, "params": mcp.without_meta(params, mcp.RELATED_TASK)}


def server_request(entry: Any, elicitation_id: str) -> tuple[str, Fields]:
    """An entry of `inputRequests`, as the method and params of an old-era server request."""
    fields = members(entry)
    params = members(fields.get("params"))
    if string(params.get("mode")) == "url":
        params.setdefault("elicitationId", elicitation_id)
    return string(fields.get("method")) or "", params


def _objects_only(method: str, result: Fields) -> Fields:
    """The old era allows only objects as structured output."""
    if method == "tools/list":
        return {**result, "tools": [_old_tool(tool) for tool in items(result.get("tools"))]}
    if "structuredContent" not in result or as_object(result["structuredContent"]) is not None:
        return result
    result = dict(result)
    as_text = mcp.text_block(encode(result.pop("structuredContent")).decode())
    content = items(result.get("content"))
    told = any(string(members(block).get("type")) == "text" for block in content)
    return {**result, "content": content if told else [*content, as_text]}


def _old_tool(tool: Any) -> Any:
    fields = members(tool)
    schema = fields.pop("outputSchema", None)
    return tool if schema is None or plain(members(schema).get("type")) == "object" else fields


def _older_content(method: str, result: Fields, revision: str) -> Fields:
    if method == "tools/call" and "content" in result:
        return {**result, "content": [_older_block(b, revision) for b in items(result["content"])]}
    if method == "prompts/get" and "messages" in result:
        messages = [members(message) for message in items(result["messages"])]
        for message in messages:
            message["content"] = _older_block(message.get("content"), revision)
        return {**result, "messages": messages}
    return result


def _older_block(block: Any, revision: str) -> Any:
    fields = members(block)
    kind = string(fields.get("type")) or ""
    if _CONTENT_SINCE.get(kind, "") <= revision:
        return block
    if kind == "audio":
        return mcp.text_block(f"[Audio ({string(fields.get('mimeType'))}) that cannot be shown]")
    return mcp.text_block(f"Resource {string(fields.get('name'))}: {string(fields.get('uri'))}")
