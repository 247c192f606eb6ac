"""A remote server behind an HTTP proxy, which may refuse to open a tunnel to it."""

import ssl

import pytest
import trustme
from broken import Handler, Site, proxy
from rig import NEW, code, operation, words


class Tunnel(Handler):
    """Ends the tunnel itself, so the server's name is never looked up. Each has one request."""

    def do_CONNECT(self):
        self.send_response(self.server.status)
        self.end_headers()
        if self.server.status == 200:
            with self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
                Handler(inner, self.client_address, self.server)


@pytest.fixture
def tunnels(rig):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(rig.home / "authority.pem")
    with Site(proxy(rig.remote("--revisions", NEW))) as site:
        site.RequestHandlerClass, site.status = Tunnel, 200
        site.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("bank.test").configure_cert(site.tls)
        rig.env["HTTPS_PROXY"] = f"http://127.0.0.1:{site.port}"
        rig.env["SSL_CERT_FILE"] = str(rig.home / "authority.pem")
        yield site


@pytest.mark.parametrize("status", [407, 502])
def test_a_write_whose_tunnel_was_refused_was_not_sent(rig, tunnels, status):
    client = rig.stdio(args=("wrap", "https://bank.test/mcp"))
    assert words(client.call("pay", {"ref": "gas"})) == "paid gas"
    tunnels.status = status
    refused = client.call("pay", {"ref": "rent"})
    assert (operation(refused)["state"], code(refused)) == ("aborted", "SERVER_UNAVAILABLE")
    assert f"its proxy answered HTTP {status}" in words(refused)
    tunnels.status = 200
    assert words(client.call("pay", {"ref": "rent"})) == "paid rent"
    assert rig.effects() == ["gas", "rent"]
