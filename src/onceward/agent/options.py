"""Which model a run asks, and its limits. These are stored with the run, and its key never is."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, structs

from onceward.core.agent_run import Turn
from onceward.library.errors import UsageError
from onceward.library.prompt import BUDGET

Provider = Literal["openai", "anthropic"]

KEY_VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}
_URL_VARIABLES = {"openai": "OPENAI_BASE_URL", "anthropic": "ANTHROPIC_BASE_URL"}
_DEFAULT_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


class Options(Struct, frozen=True):
    provider: Provider
    model: str
    base_url: str  # Always stored, so that a resumed run never strays to another endpoint.
    max_turns: int = 50
    max_tokens: int = 2_000_000
    max_time: float = 3600.0
    max_output: int = 8192
    context: int = BUDGET

    def as_json(self) -> str:
        return msgspec.json.encode(self).decode()


def from_json(stored: str | None) -> Options | None:
    return None if stored is None else msgspec.json.decode(stored, type=Options)


def choose(earlier: Options | None, given: Mapping[str, Any], env: Mapping[str, str]) -> Options:
    """What is `given` wins over what the run had. None in it stands for "not given"."""
    chosen = structs.asdict(earlier) if earlier else {}
    changes = {name: value for name, value in given.items() if value is not None}
    if "model" in changes:
        changes["provider"], changes["model"] = _split(changes["model"])
        if (provider := changes["provider"]) != chosen.get("provider"):
            chosen["base_url"] = env.get(_URL_VARIABLES[provider]) or _DEFAULT_URLS[provider]
    elif earlier is None:
        raise UsageError("This run has no model yet: give --model")
    options = Options(**(chosen | changes))
    _check_url(options, env.get(KEY_VARIABLES[options.provider], "").strip())
    return options


def _split(name: str) -> tuple[Provider, str]:
    """Other colons belong to the name, as in `qwen3:8b`."""
    provider: Provider = "anthropic" if name.startswith(("anthropic:", "claude")) else "openai"
    model = name.removeprefix(f"{provider}:")
    if not model.strip() or not model.isprintable():
        raise UsageError("--model needs a name, such as openai:NAME or anthropic:NAME")
    return provider, model


def _check_url(options: Options, key: str) -> None:
    url = options.base_url
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        raise UsageError("The model's base URL must be an http:// or https:// address")
    if "@" in parts.netloc or parts.query or any(secret in url for secret in secrets_of(key)):
        raise UsageError(
            "The model's base URL is stored, so it may hold no password, query or key. "
            f"Set {KEY_VARIABLES[options.provider]}"
        )


def api_key(options: Options, env: Mapping[str, str]) -> str:
    variable = KEY_VARIABLES[options.provider]
    key = env.get(variable, "").strip()
    if not key and options.base_url == _DEFAULT_URLS[options.provider]:
        raise UsageError(f"Set {variable}, or give --base-url for an endpoint of your own")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds characters that no key has")
    return key or "none"  # The clients insist on one, though a local server does not.


def secrets_of(key: str) -> tuple[str, ...]:
    """Local servers take words such as "ollama" for a key, and masking those would only harm."""
    return (key,) if len(key) >= 12 else ()


def limit_reached(options: Options, turns: Sequence[Turn]) -> str | None:
    """Why the model may not be asked again."""
    if len(turns) >= options.max_turns:
        return f"It has had {len(turns)} turns, which is its limit (--max-turns)"
    if (tokens := sum(turn.tokens for turn in turns)) >= options.max_tokens:
        return f"It has used {tokens} tokens, and its limit is {options.max_tokens} (--max-tokens)"
    return None
