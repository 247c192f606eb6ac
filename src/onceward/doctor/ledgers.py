"""Whether a ledger can be used, and whether everyone uses the same one."""

import contextlib
import os
import re
from pathlib import Path

import psutil

from onceward.core.operation import State
from onceward.doctor.findings import Finding, fault, ok, warning
from onceward.ledger import LedgerError, open_ledger
from onceward.ledger.reports import reports

_NETWORK = (
    r"nfs\d?|cifs|smb\w*|afpfs|afs|webdav|davfs|9p|drvfs|ceph|glusterfs|lustre|vboxsf|virtiofs"
    r"|fuse\.(sshfs|rclone|s3fs|gcsfuse|glusterfs|ceph\S*|gvfsd-fuse|juicefs|vmhgfs-fuse)"
)
_SYNCED = r"Dropbox( \(.*\))?|OneDrive( - .*)?|Google Drive|Mobile Documents|CloudStorage"
_MOVE = "Keep it on a local disk, with --ledger. To share one between machines, use PostgreSQL"


def shown(location: str) -> str:
    """Of a URL, only the scheme, the host and the database. The rest may hold a password."""
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return location
    address, _, query = rest.partition("?")
    return f"{scheme}://{'…' if '@' in query else address.rpartition('@')[2]}"


async def examine(location: str) -> list[Finding]:
    """A file that is not there is not made, and one on a network drive is not opened."""
    if "://" in location:
        return await _try_out(location)
    path = Path(location)
    if kind := _network_kind(path):
        cause = f"It is on a network drive ({kind}), where SQLite's locks and log do not hold"
        return [fault("network_drive", cause, _MOVE)]
    findings = await _try_out(location) if os.path.lexists(path) else [_could_be_made(path)]
    if folder := next((part for part in path.parts if re.fullmatch(_SYNCED, part)), None):
        cause = f"It is under {folder}, and a program that syncs it can corrupt it"
        findings.append(warning("synced_folder", cause, _MOVE))
    return findings


async def _try_out(location: str) -> list[Finding]:
    try:
        async with contextlib.aclosing(await open_ledger(location)) as ledger:
            # Through `commit`, to prove that the write lock can be taken.
            counts = await ledger.commit(reports.counts, durable=True)
    except LedgerError as error:
        fix = "Put that right, or give another --ledger. A new one knows of no earlier call"
        return [fault("ledger", str(error), fix)]
    findings = [ok("ledger", "It opens, and takes a transaction")]
    if unknown := counts.get(State.UNKNOWN):
        cause = f"Writes whose outcome is unknown: {unknown}"
        findings.append(
            warning("unknown_outcomes", cause, "See `onceward status`, and settle them")
        )
    return findings


def _could_be_made(path: Path) -> Finding:
    parent = next(folder for folder in path.parents if os.path.lexists(folder))
    if parent.is_dir() and os.access(parent, os.W_OK | os.X_OK):
        return ok("ledger", "It will be made at the first call")
    cause = f"It cannot be made, since {parent} is no folder that you may write to"
    return fault("ledger", cause, "Make it one, or give another --ledger")


def _network_kind(path: Path) -> str | None:
    if path.drive.startswith("\\\\"):
        return "a Windows share"
    around = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two mounts in one place, the later hides the earlier.
    mount = max(reversed(around), key=lambda each: len(each.mountpoint), default=None)
    if mount and (re.fullmatch(_NETWORK, mount.fstype) or "remote" in mount.opts.split(",")):
        return mount.fstype
    return None


def split(theirs: str, ours: str, *, is_named: bool) -> Finding:
    """Two ledgers are in use: a warning if the entry names its own, and otherwise a fault."""
    cause = f"It records in {shown(theirs)}, but commands in this shell use {shown(ours)}"
    harm = "A repeat or a lock in one is not seen in the other"
    fix = "Give both the same, with --ledger. A shell's variables may not reach a client's servers"
    return (warning if is_named else fault)("two_ledgers", f"{cause}. {harm}", fix)
