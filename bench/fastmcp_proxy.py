"""fastmcp's proxy in front of one stdio server: `fastmcp_proxy.py PORT COMMAND…`."""

import sys

import uvloop
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

port, program, *arguments = sys.argv[1:]
proxy = create_proxy(StdioTransport(program, arguments))
uvloop.run(
    proxy.run_http_async(port=int(port), json_response=True, show_banner=False, log_level="error")
)
