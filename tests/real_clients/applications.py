"""Each client: how a user sets it up with the server `bank`, allows `pay` alone, and runs it.

Everything else that is set here points it at the scripted model, or stops it from calling home.
"""

import json

from model_apis import ChatCompletions, GenerateContent, Messages, Responses

KEY = "no-key-is-needed"


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def edit_json(path, change):
    change(value := json.loads(path.read_text()))
    write_json(path, value)


class Application:
    name: str
    program: str  # A pattern in node_modules. Two have a launcher only if npm may run scripts.
    path: str  # Of the file that lists its servers, in the home folder.
    history: str  # The folder in which it keeps conversations.

    def __init__(self, home, url):
        self.home, self.url, self.file = home, url, home / self.path


class ClaudeCode(Application):
    name, path, history, api = "claude", ".claude.json", ".claude/projects", Messages()
    program = "@anthropic-ai/claude-code-linux-*/claude"

    def set_up(self, server, project):
        bank = {"type": "stdio", "command": server[0], "args": server[1:]}
        write_json(self.file, {"mcpServers": {"bank": bank}})
        permissions = {"defaultMode": "manual", "allow": ["mcp__bank__pay"]}
        write_json(self.home / ".claude/settings.json", {"permissions": permissions})

    def set_timeout(self, seconds):
        edit_json(self.file, lambda file: file["mcpServers"]["bank"].update(timeout=seconds * 1000))

    def variables(self):
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def arguments(self, prompt, resume):
        return ["--print", prompt, *["--continue"] * resume]


class Codex(Application):
    name, path, history, api = "codex", ".codex/config.toml", ".codex/sessions", Responses()
    program = ".bin/codex"

    def set_up(self, server, project):
        self.file.parent.mkdir()
        self.file.write_text(f"""\
model = "script"
model_provider = "script"
check_for_update_on_startup = false

[model_providers.script]
name = "Script"
base_url = "{self.url}/v1"

[analytics]
enabled = false

[features]
apps = false
plugins = false
daemon_auto_start = false

[mcp_servers.bank]
command = {json.dumps(server[0])}
args = {json.dumps(server[1:])}
required = true  # Without this, a turn may begin before the server has listed its tools.
tools.pay.approval_mode = "approve"
""")

    def set_timeout(self, seconds):
        with self.file.open("a") as file:
            file.write(f"tool_timeout_sec = {seconds}\n")

    def variables(self):
        return {}

    def arguments(self, prompt, resume):
        return ["exec", "--skip-git-repo-check", *["resume", "--last"] * resume, prompt]


class Gemini(Application):
    name, path, history, api = "gemini", ".gemini/settings.json", ".gemini/tmp", GenerateContent()
    program = ".bin/gemini"

    def set_up(self, server, project):
        settings = {
            "mcpServers": {"bank": {"command": server[0], "args": server[1:]}},
            "tools": {"allowed": ["mcp_bank_pay"]},
            "model": {"name": "gemini-2.5-pro"},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
        }
        write_json(self.file, settings)
        write_json(self.home / ".gemini/trustedFolders.json", {str(project): "TRUST_FOLDER"})

    def set_timeout(self, seconds):
        edit_json(self.file, lambda file: file["mcpServers"]["bank"].update(timeout=seconds * 1000))

    def variables(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.url, "GEMINI_API_KEY": KEY}

    def arguments(self, prompt, resume):
        return ["--prompt", prompt, *["--resume", "latest"] * resume]


class OpenCode(Application):
    name, path, api = "opencode", ".config/opencode/opencode.json", ChatCompletions()
    program = "opencode-linux-*/bin/opencode"
    history = ".local/share/opencode"

    def set_up(self, server, project):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": KEY},
            "models": {"script": {}},
        }
        settings = {
            "$schema": "https://opencode.ai/config.json",  # It adds this to a file that lacks it.
            "mcp": {"bank": {"type": "local", "command": server}},
            "permission": {"*": "deny", "bank_pay": "allow"},
            "model": "script/script",
            "provider": {"script": provider},
        }
        write_json(self.file, settings)

    def set_timeout(self, seconds):
        # An entry's own `timeout` would also limit its start.
        edit_json(self.file, lambda file: file.update(experimental={"mcp_timeout": seconds * 1000}))

    def variables(self):
        unwanted = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS"]
        return {"npm_config_offline": "true"} | {f"OPENCODE_DISABLE_{x}": "1" for x in unwanted}

    def arguments(self, prompt, resume):
        return ["run", prompt, *["--continue"] * resume]
