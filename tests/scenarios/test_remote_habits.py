"""Onceward reaches a remote server as the client that it replaced did."""

import ssl
from urllib.parse import urlsplit

import pytest
import trustme
from broken import Site, proxy
from rig import OLD, code, words

from onceward.upstream.http_client import proxy_for


@pytest.fixture
def passing_on(rig):
    return proxy(rig.remote("--json", "--revisions", OLD))


def pay(rig, *target):
    return rig.stdio(args=("wrap", *target)).call("pay", {"ref": "rent"})


def without_streams(respond):
    return lambda request, body: (
        (405, {}, b"") if request.command == "GET" else respond(request, body)
    )


@pytest.mark.parametrize("header", [None, "Bearer main"])
def test_no_password_from_netrc_is_sent(rig, passing_on, header):
    def as_proxy(request, body):
        seen.append((request.headers["Authorization"], request.headers["Proxy-Authorization"]))
        request.path = urlsplit(request.path).path
        return passing_on(request, body)

    seen = []
    (rig.home / ".netrc").touch(0o600)
    (rig.home / ".netrc").write_text("default login ann password made-up\n")
    with Site(without_streams(as_proxy)) as site:
        rig.env["HTTP_PROXY"] = f"http://127.0.0.1:{site.port}"
        flags = ["--header", f"Authorization: {header}"] if header else []
        assert words(pay(rig, *flags, "http://bank.test/mcp")) == "paid rent"
    assert set(seen) == {(header, None)}


def test_a_cookie_goes_back_to_an_ip_address_and_nothing_asks_for_compression(rig, passing_on):
    def balancer(request, body):
        assert request.headers["Accept-Encoding"] == "identity"
        if b'"initialize"' not in body and request.headers["Cookie"] != "node=a/b":
            return 404, {}, b""
        status, headers, text = passing_on(request, body)
        return status, {**headers, "Set-Cookie": "node=a/b; Path=/"}, text

    with Site(without_streams(balancer)) as site:
        assert words(pay(rig, site.url)) == "paid rent"


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_handshake_follows_a_redirect_within_its_origin(rig, passing_on, era, status):
    def moving(request, body):
        return (
            passing_on(request, body)
            if request.path == "/mcp"
            else (status, {"Location": "/mcp"}, b"")
        )

    with Site(without_streams(moving)) as site:
        client = rig.stdio(era, args=("wrap", site.url.replace("/mcp", "/old")))
        assert words(client.call("pay", {"ref": "rent"})) == "paid rent"
    assert rig.effects() == ["rent"]


def test_a_redirect_to_another_origin_gets_nothing(rig):
    elsewhere = rig.remote()
    with Site(lambda request, body: (307, {"Location": elsewhere}, b"")) as site:
        assert code(pay(rig, site.url)) == "SERVER_UNAVAILABLE"
    assert rig.events("initialize", "call") == []


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "NEITHER"])
def test_an_authority_that_the_client_trusted_is_trusted(rig, passing_on, variable):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.cert_pem.write_to_path(rig.home / "authority.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    rig.env[variable] = str(rig.home / "authority.pem")
    with Site(without_streams(passing_on), tls=tls) as site:
        pay(rig, site.url)
    assert rig.effects() == ([] if variable == "NEITHER" else ["rent"])


def test_a_server_that_is_said_to_speak_sse_gets_no_other_request(rig):
    url = rig.remote("--revisions", "2024-11-05", over="sse")
    client = rig.stdio(args=("wrap", "--trace", "--transport", "sse", url))
    assert words(client.call("pay", {"ref": "rent"})) == "paid rent"
    assert f"GET {url}" in rig.stderr() and f"POST {url}" not in rig.stderr()


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_proxied"),
    [
        ("https://bank.test/mcp", "", True),
        ("https://localhost/mcp", "", False),
        ("https://api.bank.test/mcp", "other.test, *.bank.test", False),
        ("https://sandbank.test/mcp", "bank.test", True),
        ("https://bank.test:8443/mcp", "bank.test:443", True),
        ("https://192.0.2.7/mcp", "192.0.2.0/24", False),
    ],
)
def test_no_proxy_is_read_as_clients_read_it(monkeypatch, url, no_proxy, is_proxied):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(url) == ("http://proxy.test:3128" if is_proxied else None)
