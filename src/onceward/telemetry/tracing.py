"""Decides from the standard OTEL_* variables whether calls get spans.

An editor hands its own variables to every server that it starts. So what cannot be honoured is a
warning, and never stops the gateway.
"""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from onceward.engine.engine import Observer

if TYPE_CHECKING:
    from onceward.telemetry.spans import Spans
from onceward.core.text import needs_extra

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def exporting_spans() -> AsyncIterator[list[Observer]]:
    """Gives what an engine must add to its observers, which may be nothing."""
    if _is_asked_for() and (spans := _start()):
        with contextlib.closing(spans):
            yield [spans]
    else:
        yield []


def _is_asked_for() -> bool:
    if _variable("OTEL_SDK_DISABLED") == "true":
        return False
    if exporter := _variable("OTEL_TRACES_EXPORTER"):
        return exporter != "none"
    return bool(_otlp("ENDPOINT"))


def _start() -> "Spans | None":
    exporters = (_variable("OTEL_TRACES_EXPORTER") or "otlp").replace(",", " ").split()
    if "otlp" not in exporters:
        cause = "OTEL_TRACES_EXPORTER must be otlp"
    elif _otlp("PROTOCOL") not in ("", "http/protobuf"):
        cause = "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf"
    else:
        try:
            from onceward.telemetry.spans import Spans

            return Spans()
        except ImportError:
            cause = needs_extra("Tracing", "otel")
        except (ValueError, OSError) as fault:
            cause = f"An OTEL_ variable is wrong: {fault}"
    log.warning("No spans are exported. %s", cause)
    return None


def _otlp(setting: str) -> str:
    own = _variable(f"OTEL_EXPORTER_OTLP_TRACES_{setting}")
    return own or _variable(f"OTEL_EXPORTER_OTLP_{setting}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
