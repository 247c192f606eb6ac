"""`onceward agent` and its flags. Each command loads its own code only when it is run."""

from typing import Annotated, Any

import typer

from onceward.cli import serving
from onceward.cli.flags import Config, Json, Location
from onceward.config import units

app = typer.Typer(rich_markup_mode=None, help="Let a model work towards a goal with the tools.")


def _duration(text: str) -> float:
    if not (parsed := units.duration(text)):
        raise typer.BadParameter("it must be a time such as 90s or 2h")
    return parsed


def _count(flag: str, help_text: str) -> Any:
    return typer.Option(flag, metavar="N", min=1, max=10**12, help=help_text)


_MODEL = typer.Option("--model", metavar="NAME", help="openai:NAME or anthropic:NAME.")
_RUN = typer.Argument(metavar="RUN", help="A run's key, or a unique start or end of its id.")

BaseUrl = Annotated[
    str | None, typer.Option("--base-url", metavar="URL", help="The endpoint of the model.")
]
MaxTurns = Annotated[int | None, _count("--max-turns", "Model turns in all. Default 50.")]
MaxTokens = Annotated[int | None, _count("--max-tokens", "Tokens in all. Default 2000000.")]
MaxOutput = Annotated[int | None, _count("--max-output", "Tokens in one answer. Default 8192.")]
Budget = Annotated[int | None, _count("--context", "Tokens in one request. Default 60000.")]
MaxTime = Annotated[
    float | None,
    typer.Option("--max-time", metavar="TIME", parser=_duration, help="Time at work. Default 1h."),
]


@app.command()
def run(
    goal: Annotated[str, typer.Argument(metavar="GOAL", help="What the model is to achieve.")],
    model: Annotated[str, _MODEL],
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="The same key resumes the run.")
    ] = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    max_tokens: MaxTokens = None,
    max_time: MaxTime = None,
    max_output: MaxOutput = None,
    context: Budget = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Start a run, and print the model's final answer."""
    from onceward.cli import agent_running

    given = _given(locals())
    raise typer.Exit(serving.run(agent_running.run(config, ledger, goal, key, given, as_json)))


@app.command()
def resume(
    run: Annotated[str, _RUN],
    model: Annotated[str | None, _MODEL] = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    max_tokens: MaxTokens = None,
    max_time: MaxTime = None,
    max_output: MaxOutput = None,
    context: Budget = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Go on with a run that was stopped or paused. Flags that are left out stay as they were."""
    from onceward.cli import agent_running

    given = _given(locals())
    raise typer.Exit(serving.run(agent_running.resume(config, ledger, run, given, as_json)))


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    from onceward.agent.options import Options

    return {name: flags[name] for name in Options.__struct_fields__ if name in flags}


@app.command()
def show(
    run: Annotated[str | None, _RUN] = None, ledger: Location = None, as_json: Json = False
) -> None:
    """Show a run, each call beside its purpose and result. With no RUN, list the latest."""
    from onceward.cli import agent_showing

    raise typer.Exit(serving.run(agent_showing.show(ledger, run, as_json)))
