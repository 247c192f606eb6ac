"""Hands one message to one hook. No text here shows the hook's URL, which is a secret."""

import asyncio
import os
import subprocess

from onceward import system
from onceward.config.settings import Hook
from onceward.notify import messages
from onceward.notify.messages import Message
from onceward.protocol.rawjson import encode
from onceward.upstream.http_client import UnusableProxy, session_for

SEND_WITHIN = 15.0
SUMMARY_WORD = "{summary}"


class NotDelivered(Exception):
    pass


async def send(hook: Hook, message: Message, console: str | None, now: float) -> None:
    """Raises NotDelivered."""
    is_slack = hook.format == "slack"
    body = encode(
        messages.for_slack(message, hook.console or console) if is_slack else message.event
    )
    try:
        async with asyncio.timeout(SEND_WITHIN):
            if hook.url:
                await _post(hook.url, body, messages.signed(message.id, body, hook.secret, now))
            else:
                await _run(hook.command, body, message)
    except TimeoutError:
        raise NotDelivered(f"it did not answer in {SEND_WITHIN:.0f} s") from None


async def _post(url: str, body: bytes, headers: dict[str, str]) -> None:
    import aiohttp

    headers = {"Content-Type": "application/json", **headers}
    try:
        async with (
            session_for(url, aiohttp.ClientTimeout()) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False) as response,
        ):
            if not 200 <= response.status < 300:
                moved = ", and a redirect is not followed" if response.status < 400 else ""
                raise NotDelivered(f"it answered HTTP {response.status}{moved}")
    except UnusableProxy as fault:
        raise NotDelivered(str(fault)) from None
    except aiohttp.ClientSSLError:
        raise NotDelivered("its certificate is not trusted") from None
    except aiohttp.ClientConnectorError:
        raise NotDelivered("no connection could be made") from None
    except (aiohttp.ClientError, OSError, ValueError) as fault:
        raise NotDelivered(f"the connection broke ({type(fault).__name__})") from None


async def _run(command: tuple[str, ...], body: bytes, message: Message) -> None:
    """Only a whole word is replaced, so that the summary cannot become part of a shell's script."""
    program = system.find_program(command[0], os.environ.get("PATH", ""), None) or command[0]
    words = [message.summary if word == SUMMARY_WORD else word for word in command[1:]]
    try:
        tree = await asyncio.to_thread(
            system.ProcessTree, [program, *words], dict(os.environ), None
        )
    except (OSError, ValueError) as fault:
        raise NotDelivered(
            f"it could not be started: {getattr(fault, 'strerror', fault)}"
        ) from None
    try:
        await asyncio.to_thread(tree.process.communicate, body + b"\n", SEND_WITHIN)
        if status := tree.process.returncode:
            raise NotDelivered(f"it exited with {status}")
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    finally:
        await asyncio.to_thread(tree.kill)
