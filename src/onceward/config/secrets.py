"""Finds the values of a server's settings that could be secret, so that they can be masked."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from urllib.parse import unquote, unquote_plus

from onceward.core.text import masked

# Masking "1" or "true" wherever it stands would hide no secret and ruin every message.
SHORTEST = 6

_SECRET_NAME = (
    r"(?i)token|key|secret|passw|passphrase|pwd|credential|auth|bearer|cookie"
    r"|(?<![a-z])(pass|pat|pw)(?![a-z])"
)
_KNOWN_TOKEN = r"(sk|pk|rk)[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ|hf_|npm_"
# These look secret by name, but belong to a shell, a desktop, a client or Onceward. Many of them
# differ at each start.
_NO_CREDENTIAL = (
    r"(OLD)?PWD|SSH_AUTH_SOCK|\w*XAUTH\w*|ICEAUTHORITY|GIT_AUTHOR_\w+|\w*KEY(RING|MAP|BOARD)\w*"
    r"|(STARSHIP|ITERM|KITTY|VSCODE|CLAUDE_CODE|GEMINI_CLI|ONCEWARD)_\w+"
)
_PUBLIC_PARAMETERS = (
    r"client_id|user_code|redirect_uri|scope|response_\w+|resource|audience|state|nonce|tenant\w*"
    r"|login_hint|domain_hint|hd|prompt|access_type|code_challenge\w*"
)


def credentials_in(environment: Mapping[str, str]) -> dict[str, str]:
    """The inherited variables that may decide whose account a server acts on.

    A value that only looks random does not count: terminals and service managers set many such.
    """
    return {
        name: value
        for name, value in environment.items()
        if not re.fullmatch(_NO_CREDENTIAL, name)
        and (
            re.search(_SECRET_NAME, name)
            or (re.match(_KNOWN_TOKEN, value) and _looks_random(value))
            or re.search(r"://[^/?#@:]*:[^/?#@]+@", value)
        )
    }


def find_secrets(
    *, args: Sequence[str] = (), url: str | None = None, values: Iterable[str] = ()
) -> tuple[str, ...]:
    """Longest first, so that masking one never leaves the rest of another to be seen."""
    found = set(_in_url(url or ""))
    for value in (*values, *_in_args(args)):
        found.update([value, *_in_url(value)])
        found.update(line.strip() for line in value.splitlines())  # Logs are masked by the line.
        if token := re.fullmatch(r"(?i)(?:bearer|basic|token)\s+(\S+)", value):
            found.add(token[1])
    return tuple(sorted((s for s in found if len(s) >= SHORTEST), key=lambda s: (-len(s), s)))


def masked_but_for_sign_in(text: str, secrets: Sequence[str]) -> str:
    """For a person's eyes. An OAuth sign-in link needs its host, tenant and client id, which often
    come from `env`, and which the browser will show anyway. Its other parameters are masked."""
    pieces, start = [], 0
    for link in re.finditer(r"https?://[^\s/@]++/\S*+", text):
        if re.search(r"[?&](client_id|user_code)=", link[0]):
            address, *parameters = re.split(r"(?=[?&#])", link[0])
            pieces += [masked(text[start : link.start()], secrets), address]
            for each in parameters:
                is_public = re.match(f".({_PUBLIC_PARAMETERS})=", each)
                pieces.append(each if is_public else masked(each, secrets))
            start = link.end()
    return "".join([*pieces, masked(text[start:], secrets)])


def _in_args(args: Sequence[str]) -> Iterator[str]:
    for before, word in pairwise(["", *args]):
        yield from _in_url(word)
        follows_flag = re.fullmatch(r"-[\w-]+", before) and re.search(_SECRET_NAME, before)
        if (follows_flag and not word.startswith("--")) or _looks_random(word):
            yield word
        # `--token=x`, `API_KEY=x`, `--env=API_KEY=x` and `Authorization: Bearer x`.
        for name in re.finditer(r"(?<![\w-])([\w-]++)(?:=|:(?!//))\s*", word):
            rest = word[name.end() :]
            if re.search(_SECRET_NAME, name[1]) or _looks_random(rest):
                yield rest
                yield re.split(r"[\s;&]", rest)[0]
            elif before in ("-H", "--header"):
                yield rest
        # Some servers take their settings, or their headers, as one piece of JSON.
        for key, text in re.findall(r'"([\w-]++)"\s*+:\s*+"((?:[^"\\]|\\.)*+)"', word):
            if re.search(_SECRET_NAME, key) or _looks_random(text):
                yield text


def _in_url(text: str) -> Iterator[str]:
    found = re.search(r"://(?:([^/?#]*)@)?[^/?#]*([^?#]*)(?:\?([^#]*))?", text)
    if not found:
        return
    userinfo, path, query = found.groups("")
    parts = [userinfo, *userinfo.split(":", 1)]
    parts += [pair.split("=", 1)[-1] for pair in query.split("&")]
    parts += filter(_looks_random, path.split("/"))
    for part in parts:
        yield from (part, unquote(part), unquote_plus(part))


def _looks_random(word: str) -> bool:
    if not re.fullmatch(r"[\w.+=-]{16,}", word) or word.startswith("-"):
        return False
    if re.match(_KNOWN_TOKEN, word) or re.fullmatch(r"(?i)[0-9a-f-]{32,}", word):
        return True
    return any(re.search(r"\d", run) for run in re.findall(r"[A-Za-z0-9]{20,}", word))
