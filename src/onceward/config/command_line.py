"""What a command line says about its server, also when `onceward wrap` stands in front of it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from onceward.config.secrets import find_secrets

# Programs that run another on this machine, and those that run one elsewhere.
_LAUNCHERS = (
    r"(python|pypy)[\d.]*w?|py|uvx?|pipx|poetry|pdm|npx|npm|pnpm|pnpx|yarn|bunx?|node|deno|tsx"
    r"|ruby|java|dotnet|go|env|cmd|(ba|z)?sh"
)
_CONTAINERS = ("docker", "podman")
_VERBS = ("run", "exec", "dlx", "x", "tool", "/c")
# Launcher options that take no value. After any other, the next word is skipped: it may be a
# secret, and must not become the server's name.
_NO_VALUE = r"-[yqiutdBEIOSsm]+|-jar|--(yes|quiet|silent|rm|init|interactive|isolated|frozen|no-.*)"
_GENERIC_NAMES = (
    "index",
    "main",
    "__main__",
    "server",
    "cli",
    "app",
    "dist",
    "build",
    "src",
    "bin",
)


def is_url(target: Sequence[str]) -> bool:
    return bool(target and re.match(r"(?i)[a-z][a-z0-9+.-]+://", target[0]))


def derive_name(target: Sequence[str]) -> str:
    """A short name for the ledger, the same on every start."""
    if is_url(target):
        return urlsplit(target[0]).hostname or "server"
    if (own := own_words(target))[:1] == ["server"] and own[1:2] and own[1].isalpha():
        return own[1]
    secrets = find_secrets(args=target)
    for word in (_started_by(target), target[0]):
        if is_url([word]) or any(secret in word for secret in secrets):
            continue
        *folders, file = re.split(r"[/\\]", word.rstrip("/\\"))
        names = [_program(file)]
        if names[0] in _GENERIC_NAMES:
            names[:0] = [name for name in reversed(folders) if name not in _GENERIC_NAMES]
        for name in names:
            if re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
                return name
    return "server"


def own_command(argv: Sequence[Any]) -> list[str] | None:
    """The words from `wrap` or `serve` on, if this command line starts a gateway."""
    words = own_words(argv)
    return words if words[:1] in (["wrap"], ["serve"]) else None


def own_words(argv: Sequence[Any]) -> list[str]:
    """The words from `wrap`, `serve` or `server` on. Empty if this does not start Onceward."""
    if not argv or not all(isinstance(word, str) for word in argv):
        return []
    reach = len(argv) if re.fullmatch(_LAUNCHERS, _program(argv[0]).lower()) else 1
    for position, word in enumerate(argv[:reach]):
        rest = list(argv[position + 1 :])
        if _program(word).lower() == "onceward" and rest[:1] in (["wrap"], ["serve"], ["server"]):
            return rest
    return []


def _program(word: str) -> str:
    """A file, package or image, without its folder, version and extension."""
    name = re.split(r"[/\\]", word)[-1]
    name = re.sub(r"(?s)(@|:|\[|[=<>~]=).*", "", name)
    return re.sub(r"(?i)\.(py|[cm]?[jt]s|rb|jar|dll|exe|cmd|bat|sh)$", "", name)


def _started_by(argv: Sequence[str]) -> str:
    words = iter(argv)
    for word in words:
        if word in ("-c", "--eval"):
            break
        if word.startswith("-"):
            if word != "--" and "=" not in word and not re.fullmatch(_NO_VALUE, word):
                next(words, None)
        elif not (
            re.fullmatch(_LAUNCHERS, _program(word).lower())
            or _program(word) in _CONTAINERS
            or word in _VERBS
            or re.match(r"\w+=(?!=)", word)
        ):
            return word
    return argv[0]


_WITH_VALUE = (
    *("--name", "--config", "--ledger", "--http", "--answer-within", "--deadline"),
    *("--guard", "--preset", "--client-timeout"),
)


class Wrapping(Struct, frozen=True):
    options: Mapping[str, str]  # Those that have a value, such as `--name`.
    target: Sequence[str]  # A command line, or one URL. It is empty if none is given.
    headers: Mapping[str, str]
    is_remote: bool
    variables: Sequence[str]  # Those that it names as `@VARIABLE`.


def variable_in(word: str) -> str | None:
    """A header or a URL may be given as `@VARIABLE`, because anyone can read a command line."""
    return word[1:] if re.fullmatch(r"@[A-Za-z_]\w*", word, re.ASCII) else None


def read_wrapping(words: Sequence[str], env: Mapping[str, str]) -> Wrapping:
    """`words` are those after `wrap`."""
    options, headers, variables = {}, {}, []
    target: list[str] = []
    is_remote = False

    def resolve(word: str) -> str:
        if name := variable_in(word):
            variables.append(name)
            return env.get(name, f"${{{name}}}")
        return word

    rest = iter(words)
    for word in rest:
        option, has_value, value = word.partition("=")
        if option in _WITH_VALUE:
            options[option] = value if has_value else next(rest, "")
        elif option == "--header":
            name, colon, text = resolve(value if has_value else next(rest, "")).partition(":")
            headers[name.strip() if colon else ""] = text.strip()
        elif is_url([word]) or variable_in(word):
            target, is_remote = [resolve(word)], True
        elif word == "--" or not word.startswith("-"):
            target = [*rest] if word == "--" else [word, *rest]
            is_remote = is_url(target)
    return Wrapping(options, target, headers, is_remote, variables)
