"""The MCP clients, as data: where their files are, how an entry looks, and their limits."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from onceward.install.source import dig

Keys = tuple[str, ...]


class Form(Struct, frozen=True, kw_only=True):
    """The names of an entry's fields."""

    command: str = "command"
    args: str | None = "args"  # None: they follow the program in one list.
    env: str = "env"
    urls: Keys = ("url",)  # Empty if the client takes no remote server from its file.
    headers: Keys = ("headers",)  # The path to them.
    local_type: str = "stdio"
    remote_type: str | None = None  # None: a remote entry needs no `type`.
    # Fields of a remote entry that only the client itself can act on.
    own_remote: Keys = ("oauth", "auth", "headersHelper")


class Timeout(Struct, frozen=True, kw_only=True):
    """How long the client waits for a call. Where that is unknown, a minute is assumed."""

    seconds: float = 60
    field: str | None = None  # In an entry.
    shared: Keys = ()  # The path to one setting for the whole file.
    unit: float = 1  # The unit of `field` and `shared`, in seconds.
    most: float = 36500 * 86400  # The client cuts a longer one down to this.

    def set_in(
        self, entry: dict[str, Any], data: dict[str, Any], *, is_capped: bool = True
    ) -> float | None:
        """The seconds that an entry or its file sets. None if the client's default applies."""
        for value in (entry.get(self.field or ""), dig(data, self.shared)):
            if isinstance(value, int | float) and value is not True and 0 < value < 2**53:
                return min(value * self.unit, self.most) if is_capped else value * self.unit
            if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,14}", value):
                return min(int(value) * self.unit, self.seconds)  # The client may ignore text.
        return None


class Client(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    # Globs. Each begins with `~`, `$APP`, `$CONFIG` or a variable, and is skipped if that is unset.
    user_files: Keys = ()
    project_files: Keys = ()
    tables: tuple[Keys, ...] = (("mcpServers",),)  # Where a file has servers. `*` is any key.
    form: Form = Form()
    timeout: Timeout = Timeout()
    fills_env: bool = True  # Whether it fills variables into `env` as it does into headers.
    fills_bare: bool = False  # Whether `$VAR` is a variable too.
    off_list: Keys = ()  # Where the names of disabled servers are, relative to the table's parent.
    is_desktop: bool = False
    tool_name: str = "{tool}"  # As the model sees it.
    name_limit: int | None = 64

    def search_path(self) -> str:
        """The PATH that its servers can count on. A desktop app does not get the shell's."""
        if not self.is_desktop or sys.platform == "win32":
            return os.environ.get("PATH", os.defpath)
        if sys.platform == "darwin":
            return "/usr/bin:/bin:/usr/sbin:/sbin"
        return "/usr/local/bin:/usr/bin:/bin"


_KNOWN = (
    Client(
        name="claude-desktop",
        title="Claude Desktop",
        user_files=(
            "$APP/Claude/claude_desktop_config.json",
            "$LOCALAPPDATA/Packages/Claude_*/LocalCache/Roaming/Claude/claude_desktop_config.json",
        ),
        form=Form(urls=()),
        is_desktop=True,
    ),
    Client(
        name="claude-code",
        title="Claude Code",
        user_files=("~/.claude.json", "$CLAUDE_CONFIG_DIR/.claude.json"),
        project_files=(".mcp.json",),
        tables=(("mcpServers",), ("projects", "*", "mcpServers")),
        form=Form(remote_type="http"),
        timeout=Timeout(field="timeout", unit=0.001),
        off_list=("disabledMcpServers",),
        tool_name="mcp__{server}__{tool}",
    ),
    Client(
        name="cursor",
        title="Cursor",
        user_files=("~/.cursor/mcp.json",),
        project_files=(".cursor/mcp.json",),
        is_desktop=True,
        tool_name="{server}{tool}",
        name_limit=59,
    ),
    Client(
        name="vscode",
        title="VS Code",
        user_files=(
            "$APP/Code/User/mcp.json",
            "$APP/Code/User/profiles/*/mcp.json",
            "~/.copilot/mcp-config.json",
            "$COPILOT_HOME/mcp-config.json",
        ),
        project_files=(".vscode/mcp.json", ".mcp.json"),
        tables=(("servers",), ("mcpServers",)),
        form=Form(remote_type="http"),
        is_desktop=True,
        tool_name="mcp_{server:.13}_{tool}",
    ),
    Client(
        name="windsurf",
        title="Windsurf",
        user_files=(
            "~/.codeium/windsurf/mcp_config.json",
            "~/.codeium/mcp_config.json",
            "$CONFIG/devin/mcp_config.json",
            "$APPDATA/devin/mcp_config.json",
        ),
        project_files=(".devin/mcp_config.json",),
        form=Form(urls=("serverUrl", "url")),
        is_desktop=True,
        name_limit=None,
    ),
    Client(
        name="cline",
        title="Cline",
        user_files=(
            "~/.cline/data/settings/cline_mcp_settings.json",
            "$CLINE_MCP_SETTINGS_PATH",
            "$APP/Code/User/globalStorage/*.claude-dev/settings/cline_mcp_settings.json",
        ),
        form=Form(remote_type="streamableHttp"),
        timeout=Timeout(field="timeout", most=3600),
        is_desktop=True,
        tool_name="{server}__{tool}",
    ),
    Client(
        name="codex",
        title="Codex CLI",
        user_files=("~/.codex/config.toml", "$CODEX_HOME/config.toml"),
        project_files=(".codex/config.toml",),
        tables=(("mcp_servers",),),
        form=Form(
            headers=("http_headers",),
            own_remote=("bearer_token_env_var", "env_http_headers", "oauth", "scopes"),
        ),
        timeout=Timeout(seconds=300, field="tool_timeout_sec"),
        tool_name="mcp__{server}__{tool}",
    ),
    Client(
        name="gemini",
        title="Gemini CLI",
        user_files=("~/.gemini/settings.json", "$GEMINI_CLI_HOME/.gemini/settings.json"),
        project_files=(".gemini/settings.json",),
        form=Form(
            urls=("httpUrl", "url"),
            own_remote=("oauth", "authProviderType"),
        ),
        timeout=Timeout(seconds=600, field="timeout", unit=0.001),
        fills_bare=True,
        off_list=("mcp", "excluded"),
        tool_name="mcp_{server}_{tool}",
        name_limit=63,
    ),
    Client(
        name="zed",
        title="Zed",
        user_files=(
            "~/.config/zed/settings.json",
            "$CONFIG/zed/settings.json",
            "$APPDATA/Zed/settings.json",
        ),
        project_files=(".zed/settings.json",),
        tables=(("context_servers",),),
        timeout=Timeout(field="timeout", shared=("context_server_timeout",), most=600),
        is_desktop=True,
    ),
    Client(
        name="opencode",
        title="OpenCode",
        user_files=(
            "$CONFIG/opencode/opencode.json",
            "$CONFIG/opencode/opencode.jsonc",
            "$OPENCODE_CONFIG",
        ),
        project_files=("opencode.json", "opencode.jsonc"),
        tables=(("mcp",),),
        form=Form(args=None, env="environment", local_type="local", remote_type="remote"),
        timeout=Timeout(field="timeout", shared=("experimental", "mcp_timeout"), unit=0.001),
        tool_name="{server}_{tool}",
        name_limit=None,
    ),
    Client(
        name="goose",
        title="Goose",
        user_files=("$CONFIG/goose/config.yaml", "$APPDATA/Block/goose/config/config.yaml"),
        tables=(("extensions",),),
        form=Form(
            command="cmd",
            env="envs",
            urls=("uri",),
            remote_type="streamable_http",
        ),
        timeout=Timeout(seconds=300, field="timeout"),
        fills_env=False,
        tool_name="{server}__{tool}",
        name_limit=None,
    ),
    Client(
        name="continue",
        title="Continue",
        user_files=("~/.continue/config.yaml", "~/.continue/mcpServers/*.json"),
        project_files=(
            ".continue/mcpServers/*.json",
            ".continue/mcpServers/*.yaml",
            ".continue/mcpServers/*.yml",
        ),
        form=Form(
            headers=("requestOptions", "headers"),
            remote_type="streamable-http",
            own_remote=("apiKey",),
        ),
        timeout=Timeout(field="connectionTimeout", unit=0.001),
        is_desktop=True,
        tool_name="{server}_{tool}",
        name_limit=None,
    ),
)
CLIENTS: Mapping[str, Client] = {client.name: client for client in _KNOWN}
# Reads a file with an `mcpServers` table, whose name does not tell its client.
OTHER = Client(name="other", title="MCP client", form=Form(urls=("url", "serverUrl", "httpUrl")))
