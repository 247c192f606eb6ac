"""MCP's revisions and names, and what one side of a connection says about itself."""

from functools import cached_property
from typing import Any

from msgspec import Struct

from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer, RpcError
from onceward.protocol.rawjson import Fields, as_object, members, plain, string

# Revisions are dates, so they compare as text. The old era opens with `initialize`.
OLD_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
OLD = OLD_REVISIONS[-1]
NEW = "2026-07-28"
REVISIONS = (*OLD_REVISIONS, NEW)

PROTOCOL_VERSION = "io.modelcontextprotocol/protocolVersion"
CLIENT_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL = "io.modelcontextprotocol/logLevel"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
RELATED_TASK = "io.modelcontextprotocol/related-task"
TASKS = "io.modelcontextprotocol/tasks"

RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042
NEW_ERA_ERRORS = (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION)

PROGRESS = "notifications/progress"
LOG = "notifications/message"
CANCELLED = "notifications/cancelled"
TOOLS_CHANGED = "notifications/tools/list_changed"
RESOURCE_UPDATED = "notifications/resources/updated"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
# Each list change: the flag that asks for it in `subscriptions/listen`, and its capability.
LIST_CHANGES = {
    TOOLS_CHANGED: ("toolsListChanged", "tools"),
    "notifications/prompts/list_changed": ("promptsListChanged", "prompts"),
    "notifications/resources/list_changed": ("resourcesListChanged", "resources"),
}
# Each list method: the member that holds its entries, and its capability.
LISTS = {
    "tools/list": ("tools", "tools"),
    "prompts/list": ("prompts", "prompts"),
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resourceTemplates", "resources"),
}
# What a server may ask of a client, and the capability that each needs.
INPUT_METHODS = {
    "sampling/createMessage": "sampling",
    "elicitation/create": "elicitation",
    "roots/list": "roots",
}
MAY_ASK_FOR_INPUT = ("tools/call", "prompts/get", "resources/read")
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")


class Client(Struct, frozen=True, dict=True):
    """What a client declared: once in `initialize`, or on each request in the new era."""

    revision: str
    capabilities: Fields
    info: Any = None
    log_level: str | None = None
    rest: Fields = {}  # Whatever else it said in `initialize`.

    @cached_property
    def name(self) -> str | None:
        return string(members(self.info).get("name"))

    @cached_property
    def is_new(self) -> bool:
        return self.revision >= NEW

    @cached_property
    def takes_tasks(self) -> bool:
        return self.is_new and TASKS in members(self.capabilities.get("extensions"))

    def wants_log(self, params: Fields) -> bool:
        if self.log_level is None:
            return not self.is_new
        level = string(params.get("level"))
        return level not in LOG_LEVELS[: LOG_LEVELS.index(self.log_level)]


class Greeting(Struct, frozen=True):
    """What a server declared, in its answer to `initialize` or `server/discover`."""

    revision: str
    capabilities: Fields
    info: Any
    rest: Fields = {}  # Instructions, and whatever else it said.

    def offers(self, capability: str, flag: str | None = None) -> bool:
        declared = as_object(self.capabilities.get(capability))
        return declared is not None and (flag is None or plain(declared.get(flag)) is True)


def read_greeting(result: Fields, revision: str) -> Greeting:
    rest = dict(result)
    meta = members(rest.pop("_meta", None))
    info = rest.pop("serverInfo", None) or meta.pop(SERVER_INFO, None)
    capabilities = members(rest.pop("capabilities", None))
    for name in ("protocolVersion", "supportedVersions", "resultType"):
        rest.pop(name, None)
    return Greeting(revision, capabilities, info, rest | ({"_meta": meta} if meta else {}))


def take_client(meta: Fields) -> Client:
    """Removes a new-era request's own description of its client from `meta`."""
    revision = string(meta.pop(PROTOCOL_VERSION, None))
    capabilities = as_object(meta.pop(CLIENT_CAPABILITIES, None))
    if revision is not None and revision != NEW:
        raise unsupported(revision)
    if revision is None or capabilities is None:
        missing = PROTOCOL_VERSION if revision is None else CLIENT_CAPABILITIES
        raise RpcError(INVALID_PARAMS, f'Send "initialize" first, or put {missing} in "_meta"')
    level = plain(meta.pop(LOG_LEVEL)) if LOG_LEVEL in meta else None
    if level is not None and level not in LOG_LEVELS:
        raise RpcError(INVALID_PARAMS, f"{LOG_LEVEL} must be one of {', '.join(LOG_LEVELS)}")
    return Client(revision, capabilities, meta.pop(CLIENT_INFO, None), level)


def unsupported(revision: str) -> RpcError:
    data = {"supported": list(reversed(REVISIONS)), "requested": revision}
    return RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)


def missing_capability(required: Fields) -> RpcError:
    message = f"The client lacks a required capability: {', '.join(required)}"
    return RpcError(MISSING_CAPABILITY, message, {"requiredCapabilities": required})


def result_type(answer: Answer) -> str:
    if answer.is_error or "resultType" not in answer.body:
        return "complete"
    return string(answer.body["resultType"]) or "complete"


def with_meta(fields: Fields, additions: Fields) -> Fields:
    meta = as_object(fields["_meta"]) if "_meta" in fields else None
    return {**fields, "_meta": meta | additions if meta else dict(additions)}


def without_meta(fields: Fields, name: str) -> Fields:
    meta = members(fields.get("_meta"))
    if meta.pop(name, None) is None:
        return fields
    return {**fields, "_meta": meta} if meta else {n: v for n, v in fields.items() if n != "_meta"}


def text_block(text: str) -> Fields:
    return {"type": "text", "text": text}
