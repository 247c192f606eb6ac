"""Tells an application that a model drives from a program, by MCP's `clientInfo.name`."""

# In lower case. A name counts only whole: "cursor-sync" may well be somebody's script.
_NAMES = frozenset(
    {
        # Seen on the wire.
        "claude-code",
        "codex-mcp-client",
        "gemini-cli-mcp-client",
        "opencode",
        # Read in the client's source. VS Code sends the name of its build.
        "cline",
        "@cline/core",
        "continue-client",
        "continue-cli-client",
        "goose-cli",
        "goose-desktop",
        "visual studio code",
        "code - oss",
        "zed",
        # Unconfirmed: from other people's logs and lists.
        "claude-ai",
        "anthropic/claudeai",
        "codex",
        "cursor",
        "cursor-vscode",
        "devin",
        "github-copilot-developer",
        "goose",
        "visual-studio-code",
        "vscodium",
        "windsurf",
        "windsurf-client",
    }
)
# Both unconfirmed. VS Code adds an edition, as in " - Insiders", and the agent mode of
# Claude Desktop adds the name of the server.
_BEGINNINGS = ("visual studio code - ", "local-agent-mode-")


def is_driven_by_model(name: str | None) -> bool:
    """Whether a client of this name writes each call anew, and can read advice."""
    # A bridge may sign after the name, as in "claude-ai (via mcp-remote 0.1.29)".
    own = (name or "").partition(" (")[0].lower()
    return own in _NAMES or own.startswith(_BEGINNINGS)
