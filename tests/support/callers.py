"""Clients that carry a token, the tokens that they carry, and an issuer on loopback."""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import jwt
import trustme
from clients import NEW, Http
from cryptography.hazmat.primitives.asymmetric import ec

from onceward.config import token_file

STATIC = '[auth]\ntokens = "tokens.json"\n'
PUBLIC_URL = "https://mcp.example"


def grant(rig, principal, *scopes, **more):
    """A new static token."""
    secret = token_file.new_secret()
    with token_file.editing(rig.home / "tokens.json") as tokens:
        digest = token_file.digest(secret)
        tokens.append(token_file.Token(sha256=digest, principal=principal, scopes=scopes, **more))
    return secret


def certify(folder):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    authority.private_key_pem.write_to_path(folder / "other.pem")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


class Bearer(Http):
    """`gateway` is a process and its port."""

    def __init__(self, gateway, token, era=NEW, **options):
        self.token = token
        super().__init__(*gateway, era, **options)

    def open(self, verb, path, body=None, headers=None):
        own = {"Authorization": self.token and f"Bearer {self.token}"}
        return super().open(verb, path, body, own | (headers or {}))

    def knock(self):
        """The HTTP response to a request that does nothing."""
        return self.send(self.message("tools/list", {})).response()


class Issuer(ThreadingHTTPServer):
    """Publishes its keys as OpenID Connect does, and gives a client's credentials a token."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _IssuerHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/realm"
        self.keys = {"first": ec.generate_private_key(ec.SECP256R1())}
        self.asked, self.is_down = [], False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def settings(self, public_url=PUBLIC_URL):
        return f'[auth]\nissuer = "{self.url}"\npublic_url = "{public_url}"\n'

    def sign(self, kid="first", key=None, algorithm="ES256", **changes):
        claims = {"iss": self.url, "aud": f"{PUBLIC_URL}/mcp", "sub": "ann"}
        claims |= {"exp": time.time() + 600, **changes}
        claims = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else key or self.keys[kid]
        return jwt.encode(claims, key, algorithm, {"kid": kid})

    def documents(self):
        keys = [{"kty": "unheard-of"}]
        for kid, key in self.keys.items():
            kind = "ES256" if isinstance(key, ec.EllipticCurvePrivateKey) else "RS256"
            public = jwt.get_algorithm_by_name(kind).to_jwk(key.public_key(), as_dict=True)
            keys.append({**public, "kid": kid})
        metadata = {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/keys",
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "response_types_supported": ["code"],
        }
        return {"/realm/.well-known/openid-configuration": metadata, "/realm/keys": {"keys": keys}}

    def close(self):
        self.shutdown()
        self.server_close()


class _IssuerHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.answer(None if self.server.is_down else self.server.documents().get(self.path))

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        token = self.server.sign(sub="robot", aud=form["resource"], scope=form.get("scope"))
        self.answer({"access_token": token, "token_type": "Bearer", "expires_in": 600})

    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200 if document else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
