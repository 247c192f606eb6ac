"""What differs between operating systems: processes, file locks, the event loop and the clock.

posix.py and windows.py offer the same names, and this file picks one of them.

A failure to look proves nothing. So whatever looks here either raises OSError when it cannot, or
gives the answer that is safe to be wrong about.
"""

import sys

from onceward.system.clock import boot_name
from onceward.system.files import Claims, give_to_owner, hold_file, is_claimed, is_locked
from onceward.system.launchers import REMOTE, launches_elsewhere

if sys.platform == "win32":
    from onceward.system import windows as _native
else:
    from onceward.system import posix as _native

IS_WINDOWS = sys.platform == "win32"

ProcessTree = _native.ProcessTree
environment = _native.environment
find_program = _native.find_program
has_ended = _native.has_ended
has_open = _native.has_open
has_terminal = _native.has_terminal
is_dying = _native.is_dying
is_foreign = _native.is_foreign
is_open_anywhere = _native.is_open_anywhere
local_path = _native.local_path
on_stop_signal = _native.on_stop_signal
run_loop = _native.run_loop

__all__ = [
    "REMOTE",
    "Claims",
    "boot_name",
    "give_to_owner",
    "hold_file",
    "is_claimed",
    "is_locked",
    "launches_elsewhere",
]
