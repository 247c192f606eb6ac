"""`login` and `logout`, and the refreshing of tokens, against an issuer on loopback."""

import asyncio
import json
import stat
import sys
from unittest.mock import Mock

import httpx2
import pytest
from clients import in_background
from issuer import Issuer
from mcp.shared.auth import OAuthClientInformationFull
from rig import NEW, OLD, code, free_port, operation, words
from waiting import until

from onceward.cli.ui import output
from onceward.config import ServerSettings
from onceward.upstream.authorization import LoginOptions, authorize
from onceward.upstream.logins import LoginError, LoginFile

BROWSER = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"


@pytest.fixture
def issuer(rig, monkeypatch, request):
    monkeypatch.setenv("HOME", str(rig.home))
    witness = rig.remote("--json", "--revisions", f"{OLD},{NEW}")
    issuer = Issuer(witness, **getattr(request, "param", {}))
    rig.config.write_text(f'[servers.bank]\nurl = "{issuer.url}"\nprefix = ""\n')
    yield issuer
    issuer.close()


def browse(page):
    return httpx2.get(page, follow_redirects=True, trust_env=False)


def log_in(url, visit=browse, **wishes):
    """What the command does, without the seconds that it takes to load the SDK."""
    server = ServerSettings(name="bank", prefix="", url=url)
    login = asyncio.run(
        authorize(server, LoginOptions(**wishes), lambda p: in_background(visit, p))
    )
    LoginFile(url).save(login)


def age(issuer, seconds):
    path = LoginFile(issuer.url).path
    login = json.loads(path.read_text())
    path.write_text(json.dumps({**login, "granted_at": login["granted_at"] - seconds}))


def pay(client, ref):
    return words(client.call("pay", {"ref": ref}))


def test_a_running_gateway_asks_for_a_login_and_follows_login_and_logout(rig, quick_cli, issuer):
    client = rig.stdio(args=("serve", "--trace"))
    assert f"it needs a login. Run `onceward login {issuer.url}`" in pay(client, "early")

    rig.env["BROWSER"] = f"{sys.executable} -c '{BROWSER}' %s"
    done = rig.cli("login", "bank")
    assert (done.returncode, done.stdout) == (0, "Logged in to bank.\n")
    assert issuer.asked[0].resource == issuer.url
    path, tokens = LoginFile(issuer.url).path, [*issuer.access, *issuer.refresh]
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    until(lambda: pay(client, "rent") == "paid rent")

    assert quick_cli("logout", issuer.url).stdout == "Logged out of 127.0.0.1.\n"
    assert not path.exists() and not issuer.refresh
    assert "onceward login" in pay(client, "late")
    assert rig.effects() == ["rent"]
    assert "Authorization: [redacted]" in rig.stderr()
    seen = [rig.stderr(), done.stderr, *(str(file.read_bytes()) for file in rig.ledger_files())]
    assert not [token for token in tokens if token in "".join(seen)]


def test_five_nodes_share_one_refresh(rig, issuer):
    log_in(issuer.url)
    nodes = [rig.stdio(era) for era in (OLD, NEW, OLD, NEW, OLD)]
    assert all(node.tools() for node in nodes)
    issuer.access.clear()
    issuer.may_refresh.clear()
    before = issuer.refusals
    calls = [node.start("pay", {"ref": f"a{n}"}) for n, node in enumerate(nodes)]
    until(lambda: issuer.refusals == before + 5)  # All five now want a new token.
    issuer.may_refresh.set()
    assert not any(code(node.finish(call)) for node, call in zip(nodes, calls, strict=True))
    assert issuer.refreshes == 1

    age(issuer, 3590)  # Near its end, it is refreshed before any server has to refuse it.
    calls = [node.start("pay", {"ref": f"b{n}"}) for n, node in enumerate(nodes)]
    assert not any(code(node.finish(call)) for node, call in zip(nodes, calls, strict=True))
    assert (issuer.refreshes, issuer.refusals) == (2, before + 5)
    assert sorted(rig.effects()) == [f"{batch}{n}" for batch in "ab" for n in range(5)]


def test_a_write_that_may_have_passed_a_401_is_not_sent_again(rig, issuer):
    rig.config.write_text(rig.config.read_text() + "trust_refusals = false\n")
    log_in(issuer.url)
    client = rig.stdio()
    assert client.tools()
    issuer.access.clear()
    issuer.forwards_refused = True
    assert code(client.call("pay", {"ref": "rent"})) == "OUTCOME_UNKNOWN"
    assert pay(client, "gas") == "paid gas"
    assert rig.effects() == ["rent", "gas"] and issuer.refreshes == 1


@pytest.mark.parametrize("is_refused_first", [False, True])
def test_a_write_that_was_given_up_during_a_refresh_is_never_sent(rig, issuer, is_refused_first):
    log_in(issuer.url)
    client = rig.stdio()
    assert client.tools()
    if is_refused_first:
        issuer.access.clear()
    else:
        age(issuer, 3600)
    issuer.may_refresh.clear()
    late = client.call("pay", {"ref": "late"}, meta={"onceward/deadlineMs": 1000})
    assert (operation(late)["state"], code(late)) == ("aborted", "DEADLINE_EXCEEDED")
    issuer.may_refresh.set()
    assert pay(client, "gas") == "paid gas"
    assert rig.effects() == ["gas"] and issuer.refreshes == 1


def test_a_failing_issuer_keeps_the_login_and_a_refusing_one_ends_it(rig, issuer):
    log_in(issuer.url)
    client = rig.stdio()
    issuer.is_down = True
    age(issuer, 3590)
    assert pay(client, "rent") == "paid rent"
    age(issuer, 10)
    expired = client.call("pay", {"ref": "gas"})
    assert operation(expired)["state"] == "aborted"
    assert "issuer of its login answered HTTP 500" in words(expired)
    issuer.is_down = False
    assert pay(client, "gas") == "paid gas"

    issuer.access.clear()
    issuer.refresh.clear()
    before = issuer.refreshes
    for ref in ("tax", "fee"):
        assert "its login has ended" in (said := pay(client, ref)) and "onceward login" in said
    assert issuer.refreshes == before + 1 and rig.effects() == ["rent", "gas"]

    LoginFile(issuer.url).path.write_text('{"format": 2}')
    assert "is damaged, or from a newer Onceward" in pay(client, "tax")


def test_a_missing_scope_is_named_and_can_be_asked_for(rig, quick_cli, issuer, monkeypatch):
    log_in(issuer.url)
    client = rig.stdio()
    assert client.tools()
    issuer.needed = "admin"
    assert f"onceward login {issuer.url} --scope 'bank admin'" in pay(client, "rent")
    monkeypatch.setattr("webbrowser.open", opened := Mock())
    monkeypatch.setattr(output, "remark", lambda said: in_background(browse, said.split()[-1]))
    assert quick_cli("login", issuer.url, "--scope", "bank admin", "--no-browser").returncode == 0
    assert not opened.called
    assert pay(client, "rent") == "paid rent"


def test_a_step_up_keeps_the_earlier_scopes(issuer):
    log_in(issuer.url)
    log_in(issuer.url, scope="admin")
    assert [asked.scopes for asked in issuer.asked] == [["bank"], ["bank", "admin"]]


def test_install_logs_in_to_a_hosted_server_and_wraps_it(rig, quick_cli, issuer, monkeypatch):
    file = rig.home / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"bank": {"url": issuer.url}}}))
    left = quick_cli("install", "--yes", "--file", str(file))
    assert "install --login" in left.stdout and "wrap" not in file.read_text()
    monkeypatch.setattr("webbrowser.open", lambda page: in_background(browse, page) or True)
    assert quick_cli("install", "--yes", "--login", "--file", str(file)).returncode == 0
    args = json.loads(file.read_text())["mcpServers"]["bank"]["args"]
    assert pay(rig.stdio(args=args[args.index("wrap") :]), "rent") == "paid rent"


def test_a_denied_login_leaves_the_last_one(issuer):
    issuer.is_open = True  # A server that asks only later can be logged in to as well.
    log_in(issuer.url)
    before = LoginFile(issuer.url).read()
    issuer.denies = True
    with pytest.raises(LoginError, match="the issuer refused: access_denied"):
        log_in(issuer.url)
    assert before and LoginFile(issuer.url).read() == before


def test_a_stray_request_does_not_end_a_login(issuer):
    port, statuses = free_port(), []

    def visit(page):
        statuses.append(browse(f"http://127.0.0.1:{port}/callback?error=x&state=é").status_code)
        browse(page)

    log_in(issuer.url, visit, port=port)
    assert statuses == [400] and LoginFile(issuer.url).read()


@pytest.mark.parametrize("issuer", [{"registers": False}], indirect=True)
def test_an_issuer_that_registers_nobody_takes_a_client_id(issuer):
    with pytest.raises(LoginError, match="give --client-id"):
        log_in(issuer.url)
    port = free_port()
    issuer.clients["mine"] = OAuthClientInformationFull(
        client_id="mine",
        client_secret="s3cret",
        scope="bank",
        token_endpoint_auth_method="client_secret_post",
        redirect_uris=[f"http://127.0.0.1:{port}/callback"],
    )
    log_in(issuer.url, client_id="mine", client_secret="s3cret", port=port)
    file = LoginFile(issuer.url)
    assert file.refresh(file.read()).grant.access_token in issuer.access


@pytest.mark.parametrize("issuer", [{"reads_documents": True}], indirect=True)
def test_a_metadata_document_takes_the_place_of_registering(issuer):
    url, port = "https://team.example/onceward.json", free_port()
    issuer.clients[url] = OAuthClientInformationFull(  # As if the issuer had fetched it.
        client_id=url,
        scope="bank",
        token_endpoint_auth_method="none",
        redirect_uris=[f"http://127.0.0.1:{port}/callback"],
    )
    log_in(issuer.url, client_metadata=url, port=port)
    file = LoginFile(issuer.url)
    assert file.refresh(file.read()).grant.access_token in issuer.access
    assert list(issuer.clients) == [url]


def test_what_has_no_login_is_refused_with_the_cause(rig, quick_cli, issuer):
    with pytest.raises(LoginError, match="names no OAuth issuer"):
        log_in(rig.remote("--name", "plain"))
    with pytest.raises(LoginError, match="is not https"):
        log_in(issuer.url.replace("127.0.0.1", "127.1"))  # The issuer, spelled like a far host.
    keyed = f'[servers.keyed]\nurl = "{issuer.url}"\nheaders = {{ authorization = "Bearer k" }}\n'
    rig.configure(keyed)
    causes = {
        "bank": "is a command",
        "bnak": "nearest is `bank`",
        "keyed": "credentials of its own",
    }
    for name, cause in causes.items():
        refusal = quick_cli("login", name)
        assert refusal.returncode == 2 and cause in refusal.stderr


def test_a_server_that_a_client_wraps_is_known_by_its_name(rig, quick_cli, issuer, monkeypatch):
    """Its URL may hold a secret, and then its error gives only the name."""
    args = ["wrap", "--name", "web", "@ONCEWARD_URL"]
    entry = {"command": "onceward", "args": args, "env": {"ONCEWARD_URL": issuer.url}}
    (rig.home / ".claude.json").write_text(json.dumps({"mcpServers": {"web": entry}}))
    rig.config.write_text("[servers.web]\nretries = 1\n")
    monkeypatch.setattr("webbrowser.open", browse)
    assert quick_cli("login", "web").stdout == "Logged in to web.\n"
    assert LoginFile(issuer.url).read().grant.access_token in issuer.access
    assert quick_cli("logout", "web").stdout == "Logged out of web.\n"
    assert LoginFile(issuer.url).read() is None
