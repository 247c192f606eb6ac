"""The tools as a client sees them, and their answers."""

from mcp import types
from pydantic import BaseModel, ValidationError

from onceward.servers.shell import shapes
from onceward.servers.shell.launch import Launcher


def definitions(launcher: Launcher) -> list[types.Tool]:
    reads = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
    # Not idempotent: that holds only with a `request_id`, which is optional.
    writes = types.ToolAnnotations(
        read_only_hint=False,
        destructive_hint=True,
        idempotent_hint=False,
        open_world_hint=launcher.sandbox is None,
    )
    tools: list[tuple[str, str, type[BaseModel], type[BaseModel]]] = [
        ("run", _about_run(launcher), shapes.Run, shapes.Ran),
        (
            "read_output",
            "Read a page of the output that `run` left out.",
            shapes.ReadOutput,
            shapes.OutputPage,
        ),
        (
            "list_commands",
            "List or search the commands that can be run.",
            shapes.ListCommands,
            shapes.CommandPage,
        ),
        (
            "describe_command",
            "Show where a command is, and its manual page. The command is not run: "
            "if it has no manual, try `run` with `--help`.",
            shapes.DescribeCommand,
            shapes.Description,
        ),
    ]
    return [
        types.Tool(
            name=name,
            description=description,
            input_schema=takes.model_json_schema(),
            output_schema=gives.model_json_schema(),
            annotations=writes if name == "run" else reads,
        )
        for name, description, takes, gives in tools
    ]


def _about_run(launcher: Launcher) -> str:
    parts = ["Run a command and wait for it. It has no terminal, and shares no state with others."]
    if launcher.allowed:
        parts.append(f"Give `argv`, and no `env`. Allowed: {', '.join(launcher.allowed)}.")
    else:
        parts.append(f"Give `argv`, or `command` for {launcher.shell}.")
    if launcher.sandbox:
        parts.append("It has no network, and its writes last only under the root.")
    parts.append("Long output keeps its start and its end, and `read_output` gives the rest.")
    return shapes.printable(" ".join(parts))


def answer(value: BaseModel) -> types.CallToolResult:
    """A command that failed is an error, so that whatever depends on it does not go ahead."""
    return types.CallToolResult(
        content=[types.TextContent(text=value.model_dump_json(exclude_none=True))],
        structured_content=value.model_dump(),
        is_error=isinstance(value, shapes.Ran) and value.exit_code != 0,
    )


def refusal(fault: Exception) -> types.CallToolResult:
    reason = str(fault)
    if isinstance(fault, ValidationError):
        reason = "; ".join(
            ": ".join([*map(str, error["loc"]), error["msg"].removeprefix("Value error, ")])
            for error in fault.errors()
        )
    text = types.TextContent(text=f"Refused: {shapes.printable(reason)}")
    return types.CallToolResult(content=[text], is_error=True)
