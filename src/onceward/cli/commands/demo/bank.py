"""A slow bank, as an MCP server on stdio. It is run as a script, and knows nothing of Onceward.

Its one argument is the file in which it writes down each payment.
"""

import json
import sys
import threading
import time
from pathlib import Path
from typing import Any

CONFIRMS_AFTER = 1.2
PAY = {"name": "pay", "description": "Sends money.", "inputSchema": {"type": "object"}}

_lock = threading.Lock()


def answer(request: dict[str, Any], **body: Any) -> None:
    with _lock:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)


def pay(request: dict[str, Any], books: Path) -> None:
    """The money moves at once. Only the confirmation is slow."""
    payment = request["params"]["arguments"]
    with _lock, books.open("a+") as file:
        file.write(json.dumps(payment) + "\n")
        file.seek(0)
        number = len(file.readlines())
    time.sleep(CONFIRMS_AFTER)
    text = f"Paid ${payment['amount']} to {payment['to']}, receipt #{number}"
    answer(request, result={"content": [{"type": "text", "text": text}]})


def main() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        if "id" not in request:
            continue
        if request["method"] == "initialize":
            hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            answer(request, result={**hello, "serverInfo": {"name": "bank", "version": "1"}})
        elif request["method"] == "tools/list":
            answer(request, result={"tools": [PAY]})
        elif request["method"] == "tools/call":
            threading.Thread(target=pay, args=(request, Path(sys.argv[1])), daemon=True).start()
        else:
            answer(request, error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    main()
