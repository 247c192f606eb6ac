"""A file for each client, as its users keep it. Each has the servers `bänk`, `web` and more.

PYTHON, WITNESS, FOLDER and REMOTE stand for what a test fills in.
"""

USUAL = '"command": "PYTHON", "args": ["-S", "WITNESS", "FOLDER"]'
TOKEN = "Bearer hunter2-token"

# By client: the file's place under the home folder, the timeout set for `bänk`, and its text.
FILES = {
    "claude-desktop": (
        "APP/Claude/claude_desktop_config.json",
        None,
        """{
  "globalShortcut": "Alt+Space",
  "mcpServers": {
    "bänk": {
      "command": "PYTHON",
      "args": [
        "-S",
        "WITNESS",
        "FOLDER"
      ],
      "env": {"API_KEY": "hunter2-token"}
    },
    "bare": {
      "command": "C:\\\\tools\\\\b\\u00e4re.exe"
    }
  }
}""",
    ),
    "claude-code": (
        ".claude.json",
        "120s",
        """{
  "numStartups": 12345678901234567890123, "ratio": 1.50,
  "mcpServers": {
    "web": {
      "type": "http",
      "url": "REMOTE",
      "headers": {
        "Authorization": "TOKEN"
      }
    }
  },
  "projects": {
    "/srv/app": {
      "history": [{"display": "what is \\"mcpServers\\": {} // for?"}],
      "mcpServers": {
        "bänk": {"type": "stdio", USUAL, "env": {}, "timeout": 120000}
      }
    },
    "/srv/other": {"mcpServers": {}}
  }
}
""",
    ),
    "cursor": (
        ".cursor/mcp.json",
        None,
        """{"mcpServers":{"bänk":{USUAL,"env":{"PYTHONHOME":"PREFIX"}},\
"web":{"url":"REMOTE","headers":{"Authorization":"TOKEN"}},"-x":{"command":"x","args":[]}}}""",
    ),
    "vscode": (
        "APP/Code/User/mcp.json",
        None,
        """// Servers for every workspace
{
\t"inputs": [{"id": "key", "type": "promptString", "password": true},],
\t"servers": {
\t\t/* The bank, { with a brace */
\t\t"bänk": {
\t\t\t"type": "stdio",
\t\t\t"command": "PYTHON", // not the system's
\t\t\t"args": [
\t\t\t\t// no site packages
\t\t\t\t"-S", "WITNESS", "FOLDER",
\t\t\t],
\t\t},
\t\t"web": {
\t\t\t"headers": {"Authorization": "TOKEN"}, // from the portal
\t\t\t"url": "REMOTE",
\t\t\t"type": "sse",
\t\t},
\t\t"日本語": {"command": "${workspaceFolder}/run", "args": ["${input:key}"]},
\t},
}
""",
    ),
    "windsurf": (
        ".codeium/windsurf/mcp_config.json",
        None,
        """{
    "mcpServers": {
        "bänk": {USUAL, "disabledTools": ["echo"]},
        "web": {"serverUrl": "REMOTE", "headers": {"Authorization": "TOKEN"}, "disabled": false}
    }
}
""",
    ),
    "cline": (
        ".cline/data/settings/cline_mcp_settings.json",
        "30s",
        """{
  "mcpServers": {
    "bänk": {
      "autoApprove": ["pay"],
      "timeout": 30,
      "transport": {"type": "stdio", USUAL}
    },
    "web": {"type": "streamableHttp", "url": "REMOTE", "headers": {"Authorization": "TOKEN"}},
    "off": {"command": "npx", "args": ["-y", "off"], "disabled": true}
  }
}
""",
    ),
    "codex": (
        ".codex/config.toml",
        None,
        """model = "any" # mine
since = 2026-01-02 03:04:05.5
notes = '''
[mcp_servers.not_one]
'''

[mcp_servers."bänk"]
command = 'PYTHON' # not the system's
args = [
  "-S", # no site packages
  "WITNESS",
  "FOLDER",
]

[mcp_servers."bänk".env]
API_KEY = "hunter2-token"

[mcp_servers.web]
url = "REMOTE"

[mcp_servers.web.http_headers]
Authorization = "TOKEN"

[[hooks.list]]
command = "beep"

[mcp_servers]
inline = { command = "x", enabled = false }
dotted.command = "y"
""",
    ),
    "gemini": (
        ".gemini/settings.json",
        None,
        """{
  // Appearance
  "ui": {"theme": "GitHub"},
  "mcpServers": {
    "bänk": {USUAL, "cwd": "FOLDER", "trust": true},
    "web": {"httpUrl": "REMOTE", "headers": {"Authorization": "TOKEN"}, "timeout": 5000}
  }
}
""",
    ),
    "zed": (
        ".config/zed/settings.json",
        "90s",
        """// Zed settings
{
  "context_server_timeout": 90,
  "context_servers": {
    "bänk": {"command": {"path": "PYTHON", "args": ["-S", "WITNESS", "FOLDER"]}, "settings": {}},
    "web": {"url": "REMOTE", "headers": {"Authorization": "TOKEN"},},
    "newer": {"source": "custom", "command": "x", "args": []},
    "extension": {"settings": {"key": "value"}},
  },
}
""",
    ),
    "opencode": (
        ".config/opencode/opencode.json",
        None,
        """{
  "$schema": "https://opencode.ai/config.json",
  "mcp": {
    "bänk": {"type": "local", "command": ["PYTHON", "-S", "WITNESS", "FOLDER"], "enabled": true},
    "web": {"type": "remote", "url": "REMOTE", "headers": {"Authorization": "TOKEN"}}
  }
}
""",
    ),
    "goose": (
        ".config/goose/config.yaml",
        None,
        """GOOSE_MODEL: any # mine
extensions:
  developer:
    bundled: true
    type: builtin
  bänk:
    args:
    - -S
    - 'WITNESS'
    - FOLDER
    cmd: PYTHON
    enabled: true
    envs: {}
    type: stdio
  # On the intranet
  web:
    envs: {}
    headers:
      Authorization: TOKEN
    type: streamable_http
    uri: REMOTE
  empty:
    args: []
    cmd: 'x'
    type: stdio
""",
    ),
    "continue": (
        ".continue/config.yaml",
        None,
        """name: Local
version: 1.0.0
schema: v1
mcpServers:
  - uses: someone/block
  - command: PYTHON # not the system's
    name: bänk
    args: [-S, "WITNESS", "FOLDER"]
  - name: web
    type: streamable-http
    url: REMOTE
    requestOptions:
      headers:
        Authorization: TOKEN
  - command: bare
    name: bare
""",
    ),
}
