"""The MCP clients, as data: where their files are, how an entry looks, and their limits."""

import os
import sys
from collections.abc import Mapping

from msgspec import Struct

from onceward.core.model_clients import Habits, habits_of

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
    default_type: str | None = None  # What a remote entry without a `type` is taken for.
    # Fields of a remote entry: those that only the client itself can act on, those that set up its
    # sign-in, and others that a stdio entry may not have.
    own_remote: Keys = ("headersHelper",)
    sign_in: Keys = ("oauth", "auth")
    other_remote: Keys = ("transport",)
    passed_on: str | None = None  # The list of variables that the client is to pass to a command.
    false_friends: Keys = ()  # Named like a setting of Onceward's, but with another meaning.

    @property
    def remote_only(self) -> Keys:
        """Besides the URL and the headers."""
        return self.own_remote + self.sign_in + self.other_remote


class Limit(Struct, frozen=True):
    """A place where a client's file can set a time limit."""

    path: str  # Dotted. With a leading dot it starts at the entry, and otherwise at the file.
    unit: float = 1  # In seconds.


def _ms(*paths: str) -> tuple[Limit, ...]:
    return tuple(Limit(path, 0.001) for path in paths)


class Client(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    # Globs. Each begins with `~`, `$APP`, `$CONFIG` or a variable, and is skipped if that is unset.
    user_files: Keys = ()
    project_files: Keys = ()
    tables: tuple[Keys, ...] = (("mcpServers",),)  # Where a file has servers. `*` is any key.
    form: Form = Form()
    not_servers: Keys = ()  # Settings that stand among the servers.
    has_extensions: bool = False  # Its own extensions stand among the servers too.
    sends: str | None = None  # Its `clientInfo.name`, where that tells more than the usual.
    call_limits: tuple[Limit, ...] = ()  # The first that is set applies.
    start_limits: tuple[Limit, ...] = ()
    start_variable: str | None = None  # It sets the start limit, in milliseconds.
    longest_limit: float = 365 * 86400  # A longer one is cut down to this.
    max_message: int | None = None  # It closes a stdio connection at a message of this size.
    # Whether a command gets all of its variables. The TypeScript SDK passes only a few by itself.
    passes_all: bool = False
    reference: str | None = None  # How a value in `env` names one of its variables.
    fills_env: bool = True  # Whether it fills variables into `env` as it does into headers.
    fills_bare: bool = False  # Whether `$VAR` is a variable too.
    off_list: Keys = ()  # Where the names of disabled servers are, relative to the table's parent.
    is_desktop: bool = False
    tool_name: str = "{tool}"  # As the model sees it.
    name_limit: int | None = 64

    @property
    def habits(self) -> Habits:
        return habits_of(self.sends) or Habits()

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
        sends="claude-code",
        call_limits=_ms(".timeout"),
        start_variable="MCP_TIMEOUT",
        max_message=10 * 2**20,
        passes_all=True,
        off_list=("disabledMcpServers",),
        tool_name="mcp__{server}__{tool}",
    ),
    Client(
        name="cursor",
        title="Cursor",
        user_files=("~/.cursor/mcp.json",),
        project_files=(".cursor/mcp.json",),
        reference="${env:NAME}",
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
        sends="Visual Studio Code",
        passes_all=True,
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
        reference="${env:NAME}",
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
        form=Form(
            remote_type="streamableHttp",
            default_type="sse",
            other_remote=("transport", "transportType"),
        ),
        call_limits=(Limit(".timeout"),),
        start_limits=(Limit(".timeout"),),
        longest_limit=3600,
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
            own_remote=("bearer_token_env_var", "env_http_headers", "http_headers_helper"),
            sign_in=("oauth", "auth", "scopes"),
            other_remote=("oauth_resource",),
            passed_on="env_vars",
            false_friends=("tools",),
        ),
        sends="codex-mcp-client",
        call_limits=(Limit(".tool_timeout_sec"),),
        start_limits=(Limit(".startup_timeout_sec"), *_ms(".startup_timeout_ms")),
        tool_name="mcp__{server}__{tool}",
    ),
    Client(
        name="gemini",
        title="Gemini CLI",
        user_files=("~/.gemini/settings.json", "$GEMINI_CLI_HOME/.gemini/settings.json"),
        project_files=(".gemini/settings.json",),
        form=Form(urls=("httpUrl", "url"), own_remote=("authProviderType",)),
        sends="gemini-cli-mcp-client",
        call_limits=_ms(".timeout"),
        start_limits=_ms(".timeout"),
        passes_all=True,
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
        has_extensions=True,
        call_limits=(Limit(".timeout"), Limit("context_server_timeout")),
        start_limits=(Limit(".timeout"), Limit("context_server_timeout")),
        longest_limit=600,
        passes_all=True,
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
        # Version 2 has its servers under `mcp.servers`, and a table as its `timeout`.
        tables=(("mcp",), ("mcp", "servers")),
        not_servers=("servers", "timeout"),
        has_extensions=True,  # An entry may do no more than switch another file's server.
        form=Form(
            args=None,
            env="environment",
            local_type="local",
            remote_type="remote",
            false_friends=("protocol",),
        ),
        sends="opencode",
        call_limits=_ms(
            *(".timeout", ".timeout.execution", ".timeout.request"),
            *("mcp.timeout", "mcp.timeout.execution", "mcp.timeout.request"),
            "experimental.mcp_timeout",
        ),
        start_limits=_ms(".timeout", ".timeout.startup", "mcp.timeout", "mcp.timeout.startup"),
        passes_all=True,
        tool_name="{server}_{tool}",
        name_limit=None,
    ),
    Client(
        name="goose",
        title="Goose",
        user_files=("$CONFIG/goose/config.yaml", "$APPDATA/Block/goose/config/config.yaml"),
        tables=(("extensions",),),
        form=Form(command="cmd", env="envs", urls=("uri",), remote_type="streamable_http"),
        has_extensions=True,
        sends="goose-cli",
        call_limits=(Limit(".timeout"),),
        start_limits=(Limit(".timeout"),),
        passes_all=True,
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
        has_extensions=True,
        call_limits=_ms(".connectionTimeout"),
        start_limits=_ms(".connectionTimeout"),
        is_desktop=True,
        tool_name="{server}_{tool}",
        name_limit=None,
    ),
)
CLIENTS: Mapping[str, Client] = {client.name: client for client in _KNOWN}
# Reads a file with an `mcpServers` table, whose name does not tell its client.
OTHER = Client(name="other", title="MCP client", form=Form(urls=("url", "serverUrl", "httpUrl")))
