"""The applications that a model drives, by MCP's `clientInfo.name`, and how each gives up."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

AnswerWithin = float | Literal["auto"] | None  # None is "off".


class Habits(Struct, frozen=True, kw_only=True):
    timeout: float = 60  # For one call, unless its entry sets another. A minute where unknown.
    progress_extends: bool = False  # Each progress notification starts its timeout anew.
    hides_timeouts: bool = False  # Its cancel reads the same for a timeout as for a person's stop.
    stops_in_silence: bool = False  # A person's stop sends no cancel.


ADAPTER = "onceward-adapter"  # Our own name, for the calls of an agent framework.

_USUAL = Habits()
_CLAUDE_CODE = Habits()  # A minute holds for its desktop app, and over HTTP. See `_timeout_in`.
_CODEX = Habits(timeout=300, hides_timeouts=True)
_GOOSE = Habits(timeout=300)
_VS_CODE = Habits(timeout=math.inf)

# In lower case. A name counts only whole: "cursor-sync" may well be somebody's script.
_HABITS = {
    ADAPTER: Habits(timeout=math.inf),
    # Seen on the wire.
    "claude-code": _CLAUDE_CODE,
    "codex-mcp-client": _CODEX,
    "gemini-cli-mcp-client": Habits(timeout=600, stops_in_silence=True),
    "opencode": Habits(progress_extends=True),
    # Read in the client's source. VS Code sends the name of its build.
    "cline": _USUAL,
    "@cline/core": _USUAL,
    "continue-client": _USUAL,
    "continue-cli-client": _USUAL,
    "goose-cli": _GOOSE,
    "goose-desktop": _GOOSE,
    "visual studio code": _VS_CODE,
    "code - oss": _VS_CODE,
    "zed": _USUAL,
    # Unconfirmed: from other people's logs and lists.
    "claude-ai": _USUAL,
    "anthropic/claudeai": _USUAL,
    "codex": _CODEX,
    "cursor": _USUAL,
    "cursor-vscode": _USUAL,
    "devin": _USUAL,
    "github-copilot-developer": _USUAL,
    "goose": _GOOSE,
    "visual-studio-code": _VS_CODE,
    "vscodium": _VS_CODE,
    "windsurf": _USUAL,
    "windsurf-client": _USUAL,
}
# Both unconfirmed. VS Code adds an edition, as in " - Insiders", and the agent mode of
# Claude Desktop adds the name of the server.
_BEGINNINGS = {"visual studio code - ": _VS_CODE, "local-agent-mode-": _USUAL}

# Claude Code's own variables, which a server that it starts inherits.
_ENTRYPOINT, _LIMIT, _IDLE_LIMIT = VARIABLES = (
    "CLAUDE_CODE_ENTRYPOINT",
    "MCP_TOOL_TIMEOUT",
    "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT",
)
_CLAUDE_CODE_IDLE = 30 * 60


def habits_of(name: str | None) -> Habits | None:
    """None for a program. A model writes each call anew, and can read advice."""
    # A bridge may sign after the name, as in "claude-ai (via mcp-remote 0.1.29)".
    own = (name or "").partition(" (")[0].lower()
    for beginning, habits in _BEGINNINGS.items():
        if own.startswith(beginning):
            return habits
    return _HABITS.get(own)


class Patience(Struct, frozen=True):
    """What is known of how long a client waits for a call, besides its name."""

    entry_timeout: float | None = None  # What the client's own entry for this server sets.
    environment: Mapping[str, str] | None = None  # Of a client that started this gateway.

    def timeout(self, habits: Habits | None) -> float:
        if habits is _CLAUDE_CODE and self.environment is not None:
            return _timeout_in(self.environment, self.entry_timeout)
        return self.entry_timeout or (habits or _USUAL).timeout


def receipt_before(timeout: float) -> float:
    """For "auto": as late as a receipt can be, and still reach the client before it gives up."""
    return max(timeout - 10, timeout * 5 / 6)


def _timeout_in(environment: Mapping[str, str], entry_timeout: float | None) -> float:
    """In a terminal Claude Code waits for hours, as long as the server is not silent for long."""

    def seconds(variable: str) -> float | None:
        text = environment.get(variable, "")
        return int(text) / 1000 if text.isascii() and text.isdigit() and len(text) < 16 else None

    is_desktop = "desktop" in environment.get(_ENTRYPOINT, "")
    limit = entry_timeout or seconds(_LIMIT) or (_USUAL.timeout if is_desktop else math.inf)
    return min(limit, seconds(_IDLE_LIMIT) or _CLAUDE_CODE_IDLE)
