"""A reload is all or nothing: every part first checks the new settings, then all take them."""

from collections.abc import Callable

from onceward.config import Settings

# Changes nothing, and may raise ConfigError. What it gives makes the change, and cannot fail.
Prepare = Callable[[Settings], Callable[[], None]]
