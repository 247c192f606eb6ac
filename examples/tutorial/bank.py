"""A bank, as an MCP server. It keeps its books in books.txt, and knows nothing of Onceward."""

import os
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

BOOKS, CRASH = Path("books.txt"), Path("crash")

server = MCPServer("bank", log_level="ERROR")


def note(line: str) -> None:
    with BOOKS.open("a") as books:
        print(line, file=books)


@server.tool()
def pay(invoice: str, amount: int) -> str:
    """Pays an invoice. If a file named `crash` exists, the bank dies before it can answer."""
    note(f"paid {invoice} {amount}")
    if CRASH.exists():
        CRASH.unlink()
        os._exit(1)
    return f"Paid {amount} for {invoice}"


@server.tool()
def refund(invoice: str) -> str:
    """Takes a payment back."""
    note(f"refunded {invoice}")
    return f"Refunded {invoice}"


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def is_paid(invoice: str) -> bool:
    """Whether an invoice has been paid."""
    return BOOKS.exists() and f"paid {invoice} " in BOOKS.read_text()


server.run()
