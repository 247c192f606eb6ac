"""Tells from an error's words that the server itself does not know whether the write happened.

A doubt that is missed can pay twice, and one that is imagined costs a call. So `leaves_doubt` is
generous. `is_forwarding_failure` can leave an `unknown` for a person, so it is strict.
"""

import re

# An error's cause stands at its start or its end. What lies between is quoted output.
_EDGE = 16_384

# The patterns are for text in lower case. Every repetition is bounded, so none can backtrack far.
# `re` compiles them at their first use, which keeps that out of a gateway's start.

# How the official SDKs begin when a request of their own got no answer, by error code.
_NO_ANSWER: dict[int | None, tuple[str, ...]] = {
    -32001: (
        r"request ('[\w/]{1,60}' )?(timed out|timeout)",
        r"timed out after \S{1,20} waiting for '",
        r"maximum total timeout exceeded",
        r"(abort|timeout)error:",
    ),
    -32000: (
        r"connection closed",
        r"sse stream (ended|failed)",
        r"http request failed: (read|write|remoteprotocol)",
        r"request was cancelled",
    ),
    408: (r"timed out while waiting for response to ",),  # Version 1 of the Python SDK.
}
# The TypeScript SDK puts the code before the message, again at each hop. It stays there when a
# forwarder answers with another code, or with a tool's error.
_CODE_IN_MESSAGE = r"(?:(?:mcp)?error: |mcp error (-?\d{1,6}): ){1,8}"

# The name of a setting, as in a traceback or a complaint about an argument.
_ONLY_A_NAME = (
    r"(set|clear)_?timeout",
    r"(invalid|unknown|missing|unexpected) ((value|for|keyword|required) ){0,2}"
    r"((argument|parameter|option|field|property):? )?['\"`]?timeout",
    r"timeout['\"`]? (must|should|is required|cannot|parameter|argument)",
    r"timeout(_?(ms|secs?|seconds)\b|=(timeout)?|['\"]: ?\d)(?!.{0,20}(exceeded|expired|reached))",
    r"timeouts?\.(py|js|ts)\b",
)
_TIMEOUT = (
    r"time[ds][ _-]?out(?!put|side)|time[ _-]out\b(?! of)",
    r"\wtimeout|timeout\w|(read|request|response|gateway) timeout",
    r"deadline[ _]?(was |has )?(exceeded|elapsed|expired)|execution expired",
    r"(took|taking) too long|gave up waiting",
    r"time limit (was )?exceeded|exceeded \w{1,4} time limit",
    r"(not|n't|never|failed to|stopped) (properly )?(respond|answer)|unresponsive",
    r"(did not|didn't|never) repl[yi]|nohttpresponse",
    r"(\bno[ _]?(http)?|without (an? )?)(response|answer|reply)\b(?! (field|body|key|text))",
    r"(not|n't) (complete|finish) within|(not|n't) ([a-z]{1,12} ){1,5}in time\b",
    r"did not observe any item or terminal signal",  # The Java SDK's timeout.
    r"aborterror|cancell?ederror|(operation|request) (was )?aborted|a task was canceled",
    # Python's asynchronous timeouts have no words, so the server's prefix is all that is left.
    r"error (executing|calling) tool \S{1,128}:\s{0,4}$",
)
_LOST_CONNECTION = (
    r"(connection|socket|stream|transport( channel)?|mcp session)[ _]?"
    r"((to|with) (\S{1,80} ){1,3})?"
    r"((was|is|got|has|been|unexpectedly|forcibly|abruptly) ){0,3}"
    r"(reset|abort|closed|closing|lost|broke|dropped|terminated|interrupted|ended|cut|severed)",
    r"(lost|closed|dropped|reset|broken|terminated|aborted) ([a-z]{1,12} ){0,2}connection",
    r"disconnected|reset by peer|broken ?pipe|(hang|hung) up|other side closed",
    r"econnreset|econnaborted|\bepipe|und_err_socket|err_empty_response",
    # Node's fetch, its http module and axios each have a message of one word.
    r"(^|error: )(terminated|aborted|canceled)\s{0,4}$",
    r"server (has gone away|shut down unexpectedly)|empty reply|transfer closed|lost contact",
    r"closing transport|can not write request body|goaway|stream error: stream id",
    r"not enough data to satisfy|response body length does not match|clientpayloaderror",
    r"incomplete ?(read|message)|chunkedencodingerror|remoteprotocolerror|\b(read|write)error",
    r"premature(ly)?[ _](close|end)|ended prematurely|payload is not completed",
    r"unexpected[ _]eof(?! while (pars|look))|eof (occurred|detected)|\": eof\b",
    r"end of file (reached|from)|unexpected end of stream",
    r"parser received no bytes|bytes received:|chunked transfer encoding,",
)
# A bare 503 may be an amount, a line or an id. It needs a word beside it that makes it a status.
_GATEWAY_STATUS = (
    r"bad[ _]?gateway|service[ _]?(is )?(temporarily |currently )?unavailable",
    r"(code = |statuscode\.|\b14 )unavailable|upstream connect error",  # gRPC and Envoy.
    r"(http(/[\d.]{1,3})?|status([ _]?code)?( of| was| is)?)[\W_]{0,4}50[234]\b",
    r"(error|exception|code|response|returned|said|(failed|responded|replied|answered)( with)?"
    r"|\b(api|server|upstream|backend|gateway|a)|\b(post|put|patch|delete) (https?:)?/\S{1,200})"
    r"[ :=(\[\"'>-]{1,4}50[234]\b(?![.,]\d| ?([$€£%]|usd|eur|[a-z]{3,20}s\b))",
    r"(?<![\w.,$€£#-])50[234] (server error|error|status|response)\b",
    r"(got|received) 50[234] from|50[234] from (the )?(server|upstream|backend|api|gateway)",
    r"^[\[(]?50[234](\s{0,4}$|[:\])]|, | [-{<])",
)
# Libraries say these of any failure of the network, and some then add the cause.
_VAGUE = (
    r"timeout|fetch failed|failed to fetch\W{0,4}$|link failure",
    r"(connection|network|socket) ?(error|exception|failure)",
    r"error (occurred while )?sending (the )?request|error communicating with",
    r"error occurred with (our|the) connection|connection (to|with) (\S{1,80} ){1,3}failed",
)
_CONFLICT = (
    r"(http(/[\d.]{1,3})?|status([ _]?code)?( of| was| is)?|error|code)[\W_]{0,4}409\b"
    r"|\b409[\W_]{0,4}(conflict|client error)|^[\[(]?409\b"
)
_NEVER_CONNECTED = (
    r"(connection[ _]?|econn|actively )refused|failed to establish",
    r"enotfound|eai_again|getaddrinfo|name ?resolution|no such host|dns error",
    r"name or service not known|(not|failed to) resolve (host|')",
    r"certificate[ _]verify[ _]failed",
)


def is_forwarding_failure(code: int | None, message: str) -> bool:
    """Whether an MCP SDK that passed the call on gave up on it, or lost its connection.

    Servers use these codes for errors of their own too, so the message has to be the SDK's.
    """
    words = message[:_EDGE].lower()
    if prefix := re.match(_CODE_IN_MESSAGE, words):
        code = int(prefix[1]) if prefix[1] else code
        words = words[prefix.end() :]
    return any(re.match(beginning, words) for beginning in _NO_ANSWER.get(code, ()))


def is_409(text: str) -> bool:
    """Whether an error passes on the HTTP status 409 of the service behind its server."""
    return re.search(_CONFLICT, text[:_EDGE].lower()) is not None


def leaves_doubt(text: str) -> bool:
    """Whether an error speaks of a timeout, a lost connection, or a 502, 503 or 504."""
    if len(text) > 2 * _EDGE:
        text = f"{text[:_EDGE]}\n{text[-_EDGE:]}"
    words = re.sub("|".join(_ONLY_A_NAME), " ", text.lower())

    def has(signs: tuple[str, ...]) -> bool:
        return any(re.search(sign, words) for sign in signs)

    if has(_TIMEOUT) or has(_LOST_CONNECTION) or has(_GATEWAY_STATUS):
        return True
    return has(_VAGUE) and not has(_NEVER_CONNECTED)
