"""An OAuth issuer made of the official SDK's routes, and a door that guards a witness with it.

Refresh tokens work once. Using one again ends the whole login, as strict issuers do.
"""

import asyncio
import secrets
import socket
import threading
import time

import httpx2
import uvicorn
from mcp.server.auth import provider, routes
from mcp.server.auth.settings import ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken
from pydantic import AnyHttpUrl
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from waiting import until


class Issuer:
    def __init__(self, behind, registers=True, reads_documents=False):
        self.behind, self.clients, self.codes = behind, {}, {}
        self.access, self.refresh, self.spent = {}, {}, set()
        self.life, self.needed, self.is_open, self.denies = 3600, "bank", False, False
        self.refreshes, self.refusals, self.asked = 0, 0, []
        self.forwards_refused = self.is_down = False
        self.may_refresh = threading.Event()
        self.may_refresh.set()
        listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url, origin = f"{self.origin}/mcp", AnyHttpUrl(self.origin)
        options = ClientRegistrationOptions(enabled=registers), RevocationOptions(enabled=True)
        metadata = routes.build_metadata(origin, None, *options)
        metadata.client_id_metadata_document_supported = reads_documents
        described = Response(metadata.model_dump_json(exclude_none=True))
        app = Starlette(
            routes=[
                Route("/.well-known/oauth-authorization-server", lambda _: described),
                *routes.create_auth_routes(self, origin, None, *options),
                *routes.create_protected_resource_routes(AnyHttpUrl(self.url), [origin], ["bank"]),
                Route("/mcp", self.door, methods=["POST"]),
            ]
        )
        self.server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        threading.Thread(target=self.server.run, args=[[listener]], daemon=True).start()
        until(lambda: self.server.started)

    def close(self):
        self.may_refresh.set()
        self.server.should_exit = True

    async def door(self, request):
        token = self.access.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if token is None and not self.is_open:
            self.refusals += 1
            if self.forwards_refused:
                await self.forward(request)
            metadata = f"{self.origin}/.well-known/oauth-protected-resource/mcp"
            return Response(
                None, 401, {"WWW-Authenticate": f'Bearer resource_metadata="{metadata}"'}
            )
        if token and self.needed not in token.scopes:
            challenge = f'Bearer error="insufficient_scope", scope="bank {self.needed}"'
            return Response(None, 403, {"WWW-Authenticate": challenge})
        return await self.forward(request)

    async def forward(self, request):
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
            body = await request.body()
            answer = await http.post(self.behind, content=body, headers=request.headers.raw)
        return Response(answer.content, answer.status_code, answer.headers)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        client.scope = "bank admin"
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        self.asked.append(params)
        back = str(params.redirect_uri)
        if self.denies:
            return provider.construct_redirect_uri(back, error="access_denied", state=params.state)
        code = secrets.token_hex()
        self.codes[code] = provider.AuthorizationCode(
            code=code,
            expires_at=time.time() + 600,
            client_id=client.client_id,
            **params.model_dump(exclude={"state"}),
        )
        return provider.construct_redirect_uri(back, code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self.issue(client, code.scopes)

    async def load_refresh_token(self, client, token):
        self.refreshes += 1
        if self.is_down:
            raise ConnectionError("its database is away")
        if token in self.spent:
            await self.revoke_token(token)
        self.spent.add(token)
        return self.refresh.pop(token, None)

    async def exchange_refresh_token(self, client, token, scopes):
        await asyncio.to_thread(self.may_refresh.wait)
        return self.issue(client, scopes)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.access.clear()
        self.refresh.clear()

    def issue(self, client, scopes):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        owner = {"client_id": client.client_id, "scopes": scopes}
        self.access = {access: provider.AccessToken(token=access, **owner)}
        self.refresh = {refresh: provider.RefreshToken(token=refresh, **owner)}
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.life)
