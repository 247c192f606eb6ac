"""Which errors leave it open whether a write happened, by the words that libraries really use."""

import time

import pytest

from onceward.core.error_wording import is_forwarding_failure, leaves_doubt

POOL = "HTTPConnectionPool(host='bank', port=80): "
DOUBTFUL = {
    "mcp sdks": [
        "request terminated without response",
        "MCP session with server terminated",
        "Did not observe any item or terminal signal within 20000ms in 'source(MonoCreate)'",
        "The server shut down unexpectedly.",
        "Streamable HTTP POST response completed without a reply to request with ID: 3",
        "Transport channel closed",
        "request timeout after PT60S",
        "Error POSTing to endpoint (HTTP 502): ",
        "Error calling tool 'pay': ",
    ],
    "requests": [
        POOL + "Read timed out. (read timeout=0.3)",
        "('Connection aborted.', RemoteDisconnected('Remote end closed connection without resp",
        "('Connection aborted.', ConnectionResetError(104, 'Connection reset by peer'))",
        "('Connection broken: IncompleteRead(2 bytes read, 48 more expected)'",
        "Response ended prematurely",
        "504 Server Error:  for url: http://bank/pay",
        POOL + "Max retries exceeded (Caused by ResponseError('too many 503 error responses'))",
    ],
    "urllib": ["<urlopen error timed out>", "HTTP Error 504: ", "IncompleteRead(2 bytes read)"],
    "httpx": [
        "timed out",
        "ReadTimeout('')",
        "httpx.ReadError",
        "Server disconnected without sending a response.",
        "peer closed connection without sending complete message body (incomplete chunked read)",
        "Server error '504 ' for url 'http://bank/pay'",
        "Error executing tool pay: ",
        "<StreamReset stream_id:1, error_code:2, remote_reset:True>",
        "[WinError 10060] the connected party did not properly respond after a period of time",
    ],
    "aiohttp": [
        "Timeout on reading data from socket",
        "Server disconnected",
        "Cannot write to closing transport",
        "[Errno None] Can not write request body for http://bank/pay",
        "Not enough data to satisfy transfer length header.",
        "Response payload is not completed: <ContentLengthError: 400, message='Not enough data",
        "504, message='', url='http://bank/pay'",
    ],
    "fetch": [
        "fetch failed",
        "terminated",
        "TypeError: terminated",
        "The operation was aborted due to timeout",
        "This operation was aborted",
        "SocketError: other side closed",
        "Headers Timeout Error",
        "UND_ERR_BODY_TIMEOUT",
        "Response body length does not match content-length header",
        'HTTP/2: "GOAWAY" frame received with code 0',
    ],
    "axios": [
        "timeout of 300ms exceeded",
        "timeout 300 of ms exceeded",
        "canceled",
        "Error: aborted",
        "socket hang up",
        "read ECONNRESET",
        "write EPIPE",
        "stream has been aborted",
        "Network Error",
        "Request failed with status code 502",
    ],
    "java": [
        "java.net.http.HttpTimeoutException: request timed out",
        "java.io.IOException: HTTP/1.1 header parser received no bytes",
        "java.io.IOException: fixed content-length: 50, bytes received: 2",
        "java.io.IOException: chunked transfer encoding, state: READING_LENGTH",
    ],
    "curl": [
        "curl: (52) Empty reply from server",
        "curl: (18) transfer closed with 48 bytes remaining to read",
        "curl: (22) The requested URL returned error: 502",
    ],
    "go": [
        'Post "http://bank/pay": context deadline exceeded',
        'Post "http://bank/pay": EOF',
        "read tcp 127.0.0.1:4000->127.0.0.1:80: i/o timeout",
        "unexpected EOF",
        "rpc error: code = Unavailable desc = transport is closing",
        "POST https://api.example/repos/a/b/issues: 502  []",
    ],
    "databases": [
        "server closed the connection unexpectedly",
        "Connection terminated unexpectedly",
        "(2013, 'Lost connection to MySQL server during query')",
        "(2006, 'MySQL server has gone away')",
    ],
    "apis": [
        "Connection error.",
        "Error code: 503 - {'error': 'overloaded'}",
        "An error occurred (ServiceUnavailable) when calling the PutObject operation",
        "4 DEADLINE_EXCEEDED",
        '{"statusCode":504,"body":""}',
        '{"error": "timeout"}',
        "<title>504 Gateway Time-out</title>",
        "Response status code does not indicate success: 502 (Bad Gateway).",
    ],
    "prose": [
        "The bank did not respond within 30 seconds",
        "No response from the payment provider",
        "The connection to the bank was lost",
        "The connection was cut off",
        "The connection to the bank failed midway",
        "The bank didn't get back to us in time",
        "The call exceeded its time limit",
        "The request took too long",
        "Upstream returned 503",
        "Payment API error (502)",
        "Got a 504 from the bank",
        "HTTP 503 while paying",
        "503",
        "503: try again later",
        "timeout_ms=500 exceeded",
        "Unknown outcome after timeout",
        "First try: read timeout. Second try: connection refused",
    ],
}
PLAIN = {
    "refused": [
        POOL + "Max retries exceeded with url: /pay (Caused by NewConnectionError('Failed to "
        "establish a new connection: [Errno 111] Connection refused'))",
        "All connection attempts failed",
        "Cannot connect to host bank:80 ssl:default [Connect call failed ('127.0.0.1', 503)]",
        "TypeError: fetch failed\n  [cause]: Error: connect ECONNREFUSED 127.0.0.1:504",
        "java.net.ConnectException",
        'connection to server at "db" failed: Connection refused',
        'Post "http://bank/pay": dial tcp 127.0.0.1:80: connect: connection refused',
        "    sock = connect(address, timeout)\nConnectionRefusedError: [Errno 111]",
    ],
    "no such name": [
        "ConnectionError: NameResolutionError(\"Failed to resolve 'bank' ([Errno -2])\")",
        "[Errno -3] Temporary failure in name resolution",
        "fetch failed: getaddrinfo ENOTFOUND bank",
        "curl: (6) Could not resolve host: bank",
    ],
    "numbers": [
        "The amount 503 is over the limit",
        "503 is more than the balance",
        "Insufficient funds: $503.00",
        "Error: 502.50 is over the limit",
        "Expected at most 500, got 504",
        "Invoice 502 not found",
        "The query returned 503 rows",
        "SyntaxError at line 504",
        "Order #503 error: already shipped",
        '{"amount": 503, "status": 402}',
        "Error 5031",
    ],
    "settings": [
        "timeout must be a positive number",
        "Invalid timeout: -1",
        "pay() got an unexpected keyword argument 'timeout'",
        "ReferenceError: setTimeout is not defined",
        "    post(url, timeout=timeout)\nValueError: no such account",
        'No such job: {"timeout": 30}',
    ],
    "refusals": [
        "",
        "declined a",
        "Error executing tool pay: no such account",
        "Request failed with status code 404",
        "HTTP Error 429: Too Many Requests",
        "The account was closed",
        "The contract was terminated",
        "The order was canceled",
        "Transaction aborted: insufficient funds",
        "The form has no answer field",
        "Failed to fetch the user: not found",
        "date/time out of range",
        "Unreadable runtime output",
        "SyntaxError: unexpected EOF while parsing",
        "The sender no-reply@bank.example is not allowed",
    ],
}


def cases(corpus):
    return [pytest.param(text, id=kind) for kind, texts in corpus.items() for text in texts]


@pytest.mark.parametrize("text", cases(DOUBTFUL))
def test_a_timeout_a_lost_connection_or_a_gateways_status_leaves_doubt(text):
    assert leaves_doubt(text)


@pytest.mark.parametrize("text", cases(PLAIN))
def test_other_errors_leave_none(text):
    assert not leaves_doubt(text)


def test_a_cause_is_found_before_and_after_long_output():
    output = "ok\n" * 1_000_000
    assert leaves_doubt("socket hang up\n" + output) and leaves_doubt(output + "socket hang up")
    assert not leaves_doubt(output)


@pytest.mark.parametrize(
    "piece", ["a", " ", "5", "connection to ", "post /", "error: ", "lost ", "mcp error -1: "]
)
def test_a_large_text_that_almost_matches_is_judged_quickly(piece):
    text = piece * (10_000_000 // len(piece)) + "."
    began = time.process_time()
    assert not leaves_doubt(text) and not is_forwarding_failure(-32001, text)
    assert time.process_time() - began < 1


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (-32001, "Request timed out"),
        (-32001, "MCP error -32001: MCP error -32001: Request timed out"),
        (-32001, "MCP error -32001: Maximum total timeout exceeded"),
        (-32001, "MCP error -32001: AbortError: This operation was aborted"),
        (-32001, "Request 'tools/call' timed out"),
        (-32001, "Timed out after 5.0s waiting for 'tools/call'"),
        (408, "Timed out while waiting for response to ClientRequest. Waited 5.0 seconds."),
        (-32000, "Connection closed"),
        (-32000, "SSE stream ended without a response"),
        (-32000, "HTTP request failed: ReadTimeout"),
        (-32603, "MCP error -32000: Connection closed"),
        (None, "MCP error -32001: Request timed out"),
        (None, "McpError: MCP error -32000: Connection closed"),
    ],
)
def test_an_sdks_own_timeout_or_closed_connection_is_a_forwarding_failure(code, message):
    assert is_forwarding_failure(code, message)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (-32001, "Session not found"),
        (-32001, "3 tests timed out"),
        (-32000, "Bad Request: Server not initialized"),
        (-32000, "timeout waiting for selector"),
        (-32000, "HTTP request failed: ConnectError"),
        (-32603, "Request timed out"),
        (None, "Connection closed"),
        (None, "No match for this edit: MCP error -32001: Request timed out"),
    ],
)
def test_the_code_alone_or_the_words_alone_are_not(code, message):
    assert not is_forwarding_failure(code, message)
