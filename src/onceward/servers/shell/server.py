"""Joins the tools and the resources to the SDK."""

import signal
import warnings
from typing import Any

import anyio
from anyio.to_thread import run_sync
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPDeprecationWarning
from pydantic import BaseModel, ValidationError

from onceward import __version__
from onceward.servers.root import Root
from onceward.servers.shell import commands, shapes, tools
from onceward.servers.shell.launch import Launcher
from onceward.servers.shell.live import Live
from onceward.servers.shell.resources import Resources
from onceward.servers.shell.runner import Runner
from onceward.servers.shell.subscriptions import Subscriptions

Context = ServerRequestContext[Any]


class ShellServer:
    def __init__(self, root: Root, launcher: Launcher, runner: Runner) -> None:
        self._root, self._launcher, self._runner = root, launcher, runner
        self._resources = Resources(root)
        self._wants_output = True

    async def serve(self) -> None:
        # Log messages are deprecated, but nothing has taken their place for live output.
        warnings.simplefilter("ignore", MCPDeprecationWarning)
        # The SDK's reader cannot be interrupted, and the keepers clean up after us.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        async with stdio_server() as (reading, writing), anyio.create_task_group() as tasks:
            tasks.start_soon(run_sync, self._runner.prune)
            subscriptions = Subscriptions(self._resources, tasks)
            server: Server[Any] = Server(
                "onceward-shell",
                version=__version__,
                instructions=f"Commands start in {shapes.printable(str(self._root.path))}.",
                on_list_tools=self._list_tools,
                on_call_tool=self._call_tool,
                on_list_resources=self._list_resources,
                on_list_resource_templates=self._list_templates,
                on_read_resource=self._read_resource,
                on_subscribe_resource=subscriptions.subscribe,
                on_unsubscribe_resource=subscriptions.unsubscribe,
                on_subscriptions_listen=subscriptions.listen,
                on_set_logging_level=self._set_level,
            )
            await server.run(reading, writing, server.create_initialization_options())
            tasks.cancel_scope.cancel()

    async def _list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools.definitions(self._launcher))

    async def _call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            return tools.answer(await self._dispatch(context, params.name, params.arguments or {}))
        except (shapes.Refusal, ValidationError) as fault:
            return tools.refusal(fault)

    async def _dispatch(self, context: Context, name: str, arguments: dict[str, Any]) -> BaseModel:
        available = self._launcher.available
        match name:
            case "run":
                return await self._run(context, shapes.Run.model_validate(arguments))
            case "read_output":
                page = shapes.ReadOutput.model_validate(arguments)
                return await run_sync(self._runner.outputs.page, page)
            case "list_commands":
                search = shapes.ListCommands.model_validate(arguments)
                return await run_sync(lambda: commands.search(available(), search))
            case "describe_command":
                wanted = shapes.DescribeCommand.model_validate(arguments)
                return await run_sync(lambda: commands.describe(available(), wanted))
        raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {name}")

    async def _run(self, context: Context, request: shapes.Run) -> shapes.Ran:
        async def log(stream: shapes.Stream, text: str) -> None:
            if self._wants_output:
                await context.session.send_log_message("info", text, stream, context.request_id)

        async def progress(seconds: float, message: str) -> None:
            await context.session.report_progress(seconds, None, message)

        live = Live(log, progress)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(live.report)
                ran = await self._runner.run(request, live)
                live.end()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return ran

    async def _set_level(
        self, context: Context, params: types.SetLevelRequestParams
    ) -> types.EmptyResult:
        self._wants_output = params.level in ("debug", "info")
        return types.EmptyResult()

    async def _list_resources(
        self, context: Context, params: types.PaginatedRequestParams | None
    ) -> types.ListResourcesResult:
        return await run_sync(self._resources.listing, params.cursor if params else None)

    async def _list_templates(
        self, context: Context, params: object
    ) -> types.ListResourceTemplatesResult:
        return self._resources.templates()

    async def _read_resource(
        self, context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        return types.ReadResourceResult(contents=[await run_sync(self._resources.read, params.uri)])
