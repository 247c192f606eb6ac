"""Shows a run's steps as they go."""

import contextlib
import itertools
from types import TracebackType

from rich.console import Group
from rich.live import Live
from rich.text import Text

from onceward.cli import output, plan_showing, screen, wording
from onceward.plans import RunReport, RunState, StepReport, StepState

_PAST = (StepState.SUCCEEDED, StepState.SKIPPED)


class Board:
    """On a terminal, a table that is redrawn. Elsewhere, a line for each wait or fault."""

    def __init__(self, *, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        self._steps: dict[str, StepReport] = {}
        self._live: Live | None = None
        if screen.console.is_interactive and not is_quiet:
            self._live = Live(console=screen.console, get_renderable=self._draw, transient=True)

    def __enter__(self) -> "Board":
        if self._live:
            self._live.start()
            screen.console.show_cursor()  # Or it would stay hidden after a kill.
        return self

    def __exit__(
        self, kind: type | None, fault: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._live:
            self._live.stop()

    def note(self, step: StepReport) -> None:
        earlier, self._steps[step.id] = self._steps.get(step.id), step
        is_news = not earlier or (earlier.state, earlier.detail) != (step.state, step.detail)
        # That a step waits, perhaps for a person, must be seen even beside JSON.
        if is_news and not self._live and step.detail and step.state not in _PAST:
            output.remark(wording.with_short_ids(f"{step.id}: {step.state}: {step.detail}"))

    def close(self, report: RunReport) -> None:
        """Leaves the steps on the screen as they ended."""
        if self._live:
            self._live.stop()
        if not self._is_quiet:
            with contextlib.suppress(output.ReaderLeft):  # The exit status must still tell.
                plan_showing.draw_steps(report.steps)
                if report.state in (RunState.SUCCEEDED, RunState.CANCELLED):
                    screen.draw(plan_showing.title(report))

    def _draw(self) -> Group:
        """As many steps as fit, from just before the first that is not over. Runs on a thread."""
        steps, room = list(self._steps.values()), max(screen.console.height - 2, 1)
        busy = (n for n, step in enumerate(steps) if step.state is StepState.UNDOING)
        ahead = (n for n, step in enumerate(steps) if step.state not in _PAST)
        first = next(itertools.chain(busy, ahead), len(steps))
        start = max(min(first - 2, len(steps) - room), 0)
        count = Text(f"{sum(step.state in _PAST for step in steps)} of {len(steps)} steps", "dim")
        return Group(*plan_showing.rows(steps[start : start + room]), count)
