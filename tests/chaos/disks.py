"""Two ways to fill the disk that holds the ledger."""

import contextlib
import errno
import os
import resource
import subprocess

PRIVATELY = ["unshare", "--map-root-user", "--mount"]


def can_mount(folder):
    """Whether a process may have a tmpfs in a mount namespace of its own."""
    with contextlib.suppress(FileNotFoundError):
        probe = [*PRIVATELY, "mount", "-t", "tmpfs", "chaos", folder]
        return subprocess.run(probe, capture_output=True).returncode == 0
    return False


class Tmpfs:
    name = "a tmpfs in a private mount namespace"

    def __init__(self, folder, size):
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "chaos", folder], check=True)
        self._folder, self._ballast = folder, folder / "ballast"

    def fill(self, pids):
        """Takes all the room there is. Calling it again takes what has been freed since."""
        with self._ballast.open("ab") as ballast:
            room = os.statvfs(self._folder)
            try:
                if free := room.f_bavail * room.f_frsize:
                    os.posix_fallocate(ballast.fileno(), ballast.tell(), free)
            except OSError as fault:
                if fault.errno != errno.ENOSPC:  # A gateway took some of it first.
                    raise

    def empty(self, pids):
        self._ballast.unlink()

    def close(self):
        subprocess.run(["umount", "--lazy", self._folder], check=True)


class FileSizeLimit:
    name = "RLIMIT_FSIZE through prlimit"

    def __init__(self):
        self._usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(self, pids):
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, self._usual[1]))

    def empty(self, pids):
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, self._usual)

    def close(self):
        pass
