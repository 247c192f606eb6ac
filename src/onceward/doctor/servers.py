"""Starts one server, shakes hands with it and lists its tools."""

from collections.abc import Mapping

from onceward.concurrency import Background
from onceward.doctor import local, remote, tools
from onceward.doctor.findings import Finding, Level, fault, ok
from onceward.doctor.launches import Launch
from onceward.engine.servers import Backend
from onceward.protocol.jsonrpc import RpcError
from onceward.protocol.rawjson import Fields
from onceward.upstream.catalog import Catalog, read_pages
from onceward.upstream.exchange import Unavailable
from onceward.upstream.handshake import Dialer
from onceward.upstream.link import Link
from onceward.upstream.server import HOUSEKEEPER, Server
from onceward.upstream.subscribers import Subscribers
from onceward.upstream.transport import Transport


class _Dialer(Dialer):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.server, launch.max_message)
        self._launch = launch
        self.recorded: local.RecordingStdio | None = None  # None for a server with a URL.

    def transport(self, way: str, bookmark: Fields | None = None) -> Transport:
        if self._launch.server.is_remote:
            return super().transport(way, bookmark)
        self.recorded = local.RecordingStdio(self._launch)
        return self.recorded


async def examine(launch: Launch) -> list[Finding]:
    server, dialer = launch.server, _Dialer(launch)
    if server.command:
        path = local.search_path(launch)
        if found := local.cannot_start(server.command, path, server.cwd, launch.starter):
            return [found]
    try:
        link = await dialer.dial(HOUSEKEEPER.client, Subscribers(Background(), lambda: None))
    except (Unavailable, TimeoutError) as failure:
        if server.openapi:
            return [fault("openapi", str(failure), "Correct `openapi` or `url`")]
        if dialer.recorded is None:
            return [await remote.explain(launch, failure)]
        return _found(
            local.explain(launch, failure, dialer.recorded), local.noise(launch, dialer.recorded)
        )
    try:
        findings = await _list_tools(launch, dialer, link)
        if dialer.api:
            return findings + _skipped((await dialer.api.read()).skipped)
        if dialer.recorded is None:
            return findings + _found(remote.mismatch(launch, link), await remote.buffering(link))
        return findings + _found(local.noise(launch, dialer.recorded))
    finally:
        await link.close()


async def _list_tools(launch: Launch, dialer: Dialer, link: Link) -> list[Finding]:
    try:
        pages = await read_pages(link, "tools/list", {}) if link.greeting.offers("tools") else {}
    except (Unavailable, RpcError) as failure:
        said = failure.answer.error_message if isinstance(failure, RpcError) else failure
        return [fault("tool_list", f"Its tools cannot be listed: {said}", "See the server's log")]
    listed = Catalog(pages).tools
    backend = Backend(Server(launch.server, dialer, lambda _: None), b"")
    count = f"{len(listed)} tool{'s' * (len(listed) != 1)}"
    speech = "packets" if launch.server.protocol == "packet" else f"revision {link.revision}"
    works = ok("server", f"It answers, with {speech} and {count}")
    if launch.server.openapi:
        works = ok("server", f"Its document describes {count}. The API itself was not called")
    return [works, *tools.judge(launch, backend, listed)]


def _skipped(reasons: Mapping[str, str]) -> list[Finding]:
    names = tuple(f"{name} ({reason})" for name, reason in reasons.items())
    cause = "These operations cannot be expressed as tools, and are left out"
    return [Finding(Level.NOTE, "skipped_operations", cause, None, names)] if names else []


def _found(*findings: Finding | None) -> list[Finding]:
    return [finding for finding in findings if finding]
