"""The command line, which says what this witness speaks and how it misbehaves."""

import argparse
from pathlib import Path

NEW = "2026-07-28"

parser = argparse.ArgumentParser(prog="witness")
parser.add_argument("home", type=Path, help="where the record, gates and marks are kept")
parser.add_argument("--name", default="bank")
parser.add_argument("--over", choices=["stdio", "http", "sse"], default="stdio")
parser.add_argument("--revisions", type=lambda text: text.split(","), default=["2025-11-25"])
parser.add_argument("--page", type=int, default=1000, help="items on a page of a list")
parser.add_argument("--extra-tool", action="append", default=[], help="another name for echo")
parser.add_argument("--tasks", action="store_true", help="offer tools that run as tasks")
parser.add_argument("--json", action="store_true", help="answer in plain JSON, not SSE")
parser.add_argument("--resumable", action="store_true", help="honour Last-Event-ID")

faults = parser.add_argument_group("faults")
faults.add_argument("--noisy", action="store_true", help="print banners and logs on stdout")
faults.add_argument("--stubborn", action="store_true", help="outlast SIGTERM and end of input")
faults.add_argument("--serial", action="store_true", help="read nothing while a call runs")
faults.add_argument("--crash", metavar="TEXT", help="print this and exit with 47, until repaired")
faults.add_argument("--start-gate", metavar="GATE", help="say nothing until this gate opens")
faults.add_argument(
    "--on-cancel", choices=["silence", "answer", "error", "exit"], default="silence"
)
faults.add_argument("--first-list", choices=["hang", "change", "fail"], help="of its tools")
faults.add_argument("--endless", action="store_true", help="never reach the last page")
faults.add_argument("--overlap", action="store_true", help="repeat an event when resuming")
faults.add_argument("--forgotten", type=int, default=404, help="the status for a dead session")

OPTIONS = parser.parse_args()
OLD_REVISIONS = sorted(revision for revision in OPTIONS.revisions if revision != NEW)
