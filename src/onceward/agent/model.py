"""Asks a model for one turn, and tries again if the endpoint is busy or its answer breaks off."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

import anthropic
import openai
from pydantic_ai import direct, exceptions, models
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from onceward.agent import messages
from onceward.agent.options import Options, secrets_of
from onceward.core.agent_run import Turn
from onceward.core.text import masked, one_line, seconds
from onceward.library.errors import OncewardError
from onceward.library.prompt import BYTES_PER_TOKEN, Prompt, size_of
from onceward.protocol.rawjson import encode
from onceward.upstream.http_client import UnusableProxy, httpx_options
from onceward.world import World

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # Before each further try, unless the endpoint says.
LONGEST_PAUSE = 120.0  # If it asks for more, the run pauses instead.

_TRANSIENT = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelConnectionError,
    exceptions.ModelEmptyResponseError,
    exceptions.ModelInvalidResponseError,
)


class Model:
    def __init__(
        self, model: models.Model, options: Options, key: str, remark: Callable[[str], None]
    ) -> None:
        self._model, self._options, self._remark = model, options, remark
        self._secrets = secrets_of(key)

    async def ask(self, prompt: Prompt) -> Turn:
        pauses = iter(PAUSES)
        while True:
            try:
                return await self._ask_once(prompt)
            except OncewardError:
                raise
            except Exception as fault:  # The clients raise many kinds, and any may quote the key.
                cause = f"The model's request failed: {one_line(self._masked(_describe(fault)))}"
                if (pause := _pause_after(fault, next(pauses, None))) is None:
                    raise OncewardError(cause) from None
            self._remark(f"{cause}. Trying again in {seconds(pause)}")
            await asyncio.sleep(pause)

    async def _ask_once(self, prompt: Prompt) -> Turn:
        response = await direct.model_request(
            self._model,
            list(messages.of_prompt(prompt)),
            model_settings={"max_tokens": self._options.max_output},
            model_request_parameters=messages.parameters(prompt),
            instrument=False,
        )
        turn = messages.as_turn(response)
        if not turn.calls:  # It would finish the run, so it must be a whole answer.
            if response.finish_reason == "length":
                raise OncewardError("The model's answer was cut off at its limit (--max-output)")
            if response.finish_reason == "content_filter":
                raise OncewardError("The model or its provider refused to answer")
            if not turn.text.strip() or response.finish_reason in ("error", "tool_call"):
                raise exceptions.ModelEmptyResponseError(self._options.model, "It gave no answer")
        # Without a count from the endpoint, the limit on tokens would never be reached.
        tokens = turn.tokens or (size_of(prompt) + len(encode(turn))) // BYTES_PER_TOKEN
        return replace(turn, tokens=tokens)

    def _masked(self, text: str) -> str:
        return masked(text, self._secrets)


def _describe(fault: Exception) -> str:
    if isinstance(fault, exceptions.ModelHTTPError):
        return f"HTTP {fault.status_code}, {fault.body}"
    return str(fault).removesuffix(".") or type(fault).__name__


def _pause_after(fault: Exception, backoff: float | None) -> float | None:
    """None if there is to be no further try."""
    if backoff is None or not isinstance(fault, exceptions.ModelAPIError):
        return None
    is_half_json = isinstance(fault.__cause__, json.JSONDecodeError | UnicodeDecodeError)
    if not (is_half_json or isinstance(fault, _TRANSIENT)):
        return None
    if fault.retry_after is None:
        return World().jitter(backoff)
    return fault.retry_after if fault.retry_after <= LONGEST_PAUSE else None


@contextlib.asynccontextmanager
async def connect(
    options: Options, key: str, remark: Callable[[str], None]
) -> AsyncIterator[Model]:
    """The clients' own retries are off: they are silent, and miss an answer that is half JSON."""
    model: models.Model
    client: anthropic.AsyncAnthropic | openai.AsyncOpenAI
    try:
        network = httpx_options(options.base_url)
    except UnusableProxy as fault:
        raise OncewardError(f"The model cannot be reached: {fault}") from None
    if options.provider == "anthropic":
        client = anthropic.AsyncAnthropic(
            base_url=options.base_url,
            api_key=key,
            max_retries=0,
            http_client=anthropic.DefaultAsyncHttpxClient(**network),
        )
        model = AnthropicModel(options.model, provider=AnthropicProvider(anthropic_client=client))
    else:
        client = openai.AsyncOpenAI(
            base_url=options.base_url,
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(**network),
        )
        model = OpenAIChatModel(options.model, provider=OpenAIProvider(openai_client=client))
    async with client:
        yield Model(model, options, key, remark)
