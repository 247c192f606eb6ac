"""Logs in to a remote server, through the official SDK's OAuth client and a browser."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable

import httpx2
from aiohttp import web
from mcp.client.auth import OAuthClientProvider, OAuthFlowError, OAuthRegistrationError
from mcp.client.auth.oauth2 import OAuthContext
from mcp.client.auth.utils import extract_scope_from_www_auth, get_client_metadata_scopes
from mcp.shared.auth import (
    AuthorizationCodeResult,
    OAuthClientInformationFull,
    OAuthClientMetadata,
    OAuthToken,
)
from msgspec import Struct
from yarl import URL

from onceward.config import ServerSettings
from onceward.core.hosts import is_loopback
from onceward.core.text import masked, one_line, seconds
from onceward.protocol import mcp
from onceward.upstream.http_client import httpx_options
from onceward.upstream.logins import (
    ISSUER_TIMEOUT,
    Grant,
    Login,
    LoginError,
    Registration,
    joined_scopes,
    stored_login,
)
from onceward.upstream.web import MAX_REDIRECTS

CONSENT_TIMEOUT = 300.0


class LoginOptions(Struct, frozen=True, kw_only=True):
    """What the user may have to choose, because the issuer cannot."""

    scope: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    client_metadata: str | None = None  # The URL of a Client ID Metadata Document.
    port: int = 0


async def authorize(
    server: ServerSettings, options: LoginOptions, visit: Callable[[str], None]
) -> Login:
    """Raises LoginError. `visit` sends a person to the issuer's page."""
    url = server.url or ""
    logging.getLogger("mcp.client.auth").setLevel(logging.CRITICAL)  # It logs what it raises.
    _check_private(url, url)

    async def redirect(page: str) -> None:
        _check_private(page, url)
        _choose_auth_method(provider.context)
        callback.state = URL(page).query.getall("state")[-1]
        visit(page)

    async with _listening(options.port) as callback:
        ours = {"client_name": "Onceward", "redirect_uris": [callback.url]}
        metadata = OAuthClientMetadata.model_validate(ours)
        provider = OAuthClientProvider(
            url,
            metadata,
            _NoStorage(options),
            redirect,
            callback.wait,
            client_metadata_url=options.client_metadata,
        )
        try:
            await _drive(provider, server, options.scope)
            return _login_from(provider.context)
        except (OAuthFlowError, httpx2.HTTPError, httpx2.InvalidURL, ValueError) as fault:
            # Pydantic goes on to quote what it was given, which may be a token.
            cause = str(fault).partition("[type=")[0] or type(fault).__name__
            hidden = [*server.secrets, *filter(None, [options.client_secret])]
            raise LoginError(one_line(masked(cause, hidden), 300)) from None


async def _drive(provider: OAuthClientProvider, server: ServerSettings, scope: str | None) -> None:
    """Sends the SDK's requests for it. The server's own headers go to the server alone."""
    url = server.url or ""
    accept = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": mcp.OLD}
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    ping_request = httpx2.Request("POST", url, headers={**server.headers, **accept}, json=ping)
    earlier = stored_login(server)
    async with contextlib.aclosing(provider.async_auth_flow(ping_request)) as flow:
        answer = await _ping(await anext(flow))
        # Some servers ask for a login only at a tool call, so the SDK is always shown a 401.
        challenge = answer.headers.get("WWW-Authenticate", "Bearer")
        response = refusal = httpx2.Response(
            401, headers={"WWW-Authenticate": challenge}, request=ping_request
        )
        try:
            while True:
                if scope:  # The SDK reads it from the 401, once it has the server's metadata.
                    wanted = joined_scopes(_scope_of(earlier, answer, provider.context), scope)
                    refusal.headers["WWW-Authenticate"] = f'Bearer scope="{wanted}", {challenge}'
                if (request := await flow.asend(response)) is ping_request:
                    return
                _check_private(str(request.url), url)
                request.headers.setdefault("Accept", "application/json")
                async with _client_for(request) as http:
                    response = await http.send(request)
        except OAuthRegistrationError as fault:
            if provider.context.oauth_metadata is None:
                said = f"it answered HTTP {answer.status_code}, and names no OAuth issuer"
                raise LoginError(f"{said}. If it takes a key, put that in its headers") from None
            said = f"its issuer did not register Onceward ({one_line(str(fault), 200)})"
            raise LoginError(f"{said}. Register a client there, and give --client-id") from None


def _client_for(request: httpx2.Request) -> httpx2.AsyncClient:
    """One for each request, since the server and its issuer may need different proxies."""
    request.extensions["timeout"] = httpx2.Timeout(ISSUER_TIMEOUT).as_dict()
    return httpx2.AsyncClient(**httpx_options(str(request.url)))


async def _ping(request: httpx2.Request) -> httpx2.Response:
    """The head of the server's answer, after any redirects within its origin."""
    origin = URL(str(request.url)).origin()
    async with _client_for(request) as http:
        for _ in range(1 + MAX_REDIRECTS):
            answer = await http.send(request, stream=True)
            await answer.aclose()
            if not answer.next_request or URL(str(answer.next_request.url)).origin() != origin:
                break
            request = answer.next_request
    return answer


def _scope_of(login: Login | None, answer: httpx2.Response, context: OAuthContext) -> str | None:
    """A login that does not say is taken to have the scopes that the server names."""
    if login is None or login.scope is not None:
        return login.scope if login else None
    named = extract_scope_from_www_auth(answer)
    return get_client_metadata_scopes(named, context.protected_resource_metadata)


def _check_private(url: str, server_url: str) -> None:
    """Requires https, unless both the server and this address are on loopback."""
    is_local = all(is_loopback(URL(each).host or "") for each in (url, server_url))
    if URL(url).scheme != "https" and not is_local:
        raise LoginError(f"{URL(url).origin()} is not https, so others could read the tokens")


def _choose_auth_method(context: OAuthContext) -> None:
    """For a client that was registered by hand. Basic is the default of RFC 8414."""
    client, issuer = context.client_info, context.oauth_metadata
    if client and client.client_secret and client.token_endpoint_auth_method is None:
        offered = (issuer and issuer.token_endpoint_auth_methods_supported) or ()
        in_form = "client_secret_post" in offered
        client.token_endpoint_auth_method = f"client_secret_{'post' if in_form else 'basic'}"


def _login_from(context: OAuthContext) -> Login:
    client, tokens, issuer = context.client_info, context.current_tokens, context.oauth_metadata
    assert client and tokens
    usual_endpoint = URL(context.server_url).origin() / "token"
    revocation = str(issuer.revocation_endpoint) if issuer and issuer.revocation_endpoint else None
    if revocation:
        _check_private(revocation, context.server_url)
    names_resource = context.should_include_resource_param(context.protocol_version)
    registration = Registration(
        client_id=client.client_id,
        client_secret=client.client_secret,
        auth_method=client.token_endpoint_auth_method,
        token_endpoint=str(issuer.token_endpoint if issuer else usual_endpoint),
        revocation_endpoint=revocation,
        resource=context.get_resource_url() if names_resource else None,
    )
    grant = Grant(tokens.access_token, tokens.refresh_token, tokens.expires_in)
    scope = joined_scopes(context.client_metadata.scope, tokens.scope)
    return Login(registration=registration, grant=grant, granted_at=time.time(), scope=scope)


class _NoStorage:
    """The SDK's storage. It keeps nothing, so a login that fails leaves the last one as it was."""

    def __init__(self, options: LoginOptions) -> None:
        self._options = options

    async def get_client_info(self) -> OAuthClientInformationFull | None:
        client_id, secret = self._options.client_id, self._options.client_secret
        if client_id is None:
            return None
        return OAuthClientInformationFull(client_id=client_id, client_secret=secret)

    async def get_tokens(self) -> None: ...

    async def set_tokens(self, tokens: OAuthToken) -> None: ...

    async def set_client_info(self, client_info: OAuthClientInformationFull) -> None: ...


class _Callback:
    """Where the issuer sends the browser back to."""

    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}/callback"
        self.state = secrets.token_hex()  # Until the SDK has chosen one, nothing matches.
        self._answers: asyncio.Queue[dict[str, str]] = asyncio.Queue()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        state = request.query.get("state", "").encode(errors="replace")
        if not secrets.compare_digest(state, self.state.encode()):
            return web.Response(status=400, text="This is not the login that Onceward waits for.")
        self._answers.put_nowait(dict(request.query))
        return web.Response(text="Onceward has the answer. Close this tab, and see the terminal.")

    async def wait(self) -> AuthorizationCodeResult:
        try:
            answer = await asyncio.wait_for(self._answers.get(), CONSENT_TIMEOUT)
        except TimeoutError:
            raise LoginError(f"no browser came back in {seconds(CONSENT_TIMEOUT)}") from None
        if "error" in answer:
            said = f"{answer['error']} {answer.get('error_description', '')}"
            raise LoginError(f"the issuer refused: {one_line(said, 300)}")
        code, issuer = answer.get("code", ""), answer.get("iss")
        return AuthorizationCodeResult(code=code, state=answer["state"], iss=issuer)


@contextlib.asynccontextmanager
async def _listening(port: int) -> AsyncIterator[_Callback]:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as fault:
        raise LoginError(f"port {port} cannot be listened on: {fault.strerror}") from None
    callback = _Callback(listener.getsockname()[1])
    runner = web.ServerRunner(web.Server(callback.handle, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield callback
    finally:
        await runner.cleanup()
