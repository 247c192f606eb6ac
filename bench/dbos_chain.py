"""`dbos_chain.py STEPS SERVER…`: one DBOS workflow whose steps each call the stdio server.

It writes to the server's pipe itself, since an MCP client would only slow it down. DBOS keeps its
default settings for SQLite, with logging off.
"""

import json
import subprocess
import sys

from dbos import DBOS

steps, *command = sys.argv[1:]
server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
DBOS(config={"name": "chain", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})


@DBOS.step()
def write(ref, after):
    params = {"name": "write", "arguments": {"ref": ref, "after": after}}
    request = {"jsonrpc": "2.0", "id": ref, "method": "tools/call", "params": params}
    server.stdin.write(json.dumps(request).encode() + b"\n")
    server.stdin.flush()
    return json.loads(server.stdout.readline())["result"]


@DBOS.workflow()
def chain(length):
    after = ""
    for ref in range(length):
        after = write(ref, after)["content"][0]["text"]


DBOS.launch()
chain(int(steps))
DBOS.destroy()
server.communicate()
