"""Which clients count as driven by a model."""

import pytest

from onceward.config.clients.known import CLIENTS
from onceward.core.model_clients import habits_of

SENT = {
    "claude-desktop": ["claude-ai", "Anthropic/ClaudeAI", "local-agent-mode-bank"],
    "claude-code": ["claude-code"],
    "cursor": ["cursor-vscode", "Cursor"],
    "vscode": ["Visual Studio Code", "Visual Studio Code - Insiders", "Code - OSS"],
    "windsurf": ["Windsurf", "windsurf-client", "Devin"],
    "cline": ["Cline", "@cline/core"],
    "codex": ["codex-mcp-client"],
    "gemini": ["gemini-cli-mcp-client"],
    "zed": ["Zed"],
    "opencode": ["opencode"],
    "goose": ["goose-cli", "goose-desktop", "goose"],
    "continue": ["continue-client", "continue-cli-client"],
}


@pytest.mark.parametrize("client", CLIENTS)
def test_every_client_that_install_knows_is_recognised(client):
    assert [name for name in SENT[client] if not habits_of(name)] == []


def test_a_client_is_recognised_through_a_bridge():
    assert habits_of("claude-ai (via mcp-remote 0.1.29)")
    assert not habits_of("nightly (via mcp-remote 0.1.29)")


@pytest.mark.parametrize(
    "name",
    [None, "", "mcp", "rmcp", "example-client", "mcp-inspector", "inspector-cli", "onceward"],
)
def test_an_sdk_with_its_default_name_is_a_program(name):
    assert not habits_of(name)


@pytest.mark.parametrize("name", ["cursor-sync", "authorized", "declined", "mongoose", "continue"])
def test_a_name_that_only_resembles_a_client_is_a_program(name):
    assert not habits_of(name)
