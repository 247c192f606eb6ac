"""Static tokens and OAuth tokens: which get in, and what the others are told."""

import asyncio
import contextlib
import json
import re
import shlex
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
from callers import PUBLIC_URL, STATIC, Bearer, Issuer, grant
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from rig import OLD, ONCEWARD, free_port, operation, words

from onceward import config
from onceward.config import token_file
from onceward.front.auth import issuer as checking
from onceward.front.auth import keys
from onceward.front.http.authenticator import METADATA, Authenticator
from onceward.front.http.exchange import HttpError

PAGE = (Path(__file__).parents[2] / "docs" / "callers.md").read_text()


@pytest.fixture
def issuer():
    with contextlib.closing(Issuer()) as issuer:
        yield issuer


def load(rig, text):
    rig.config.write_text(text)
    return config.load(rig.config)


def asker(rig, settings):
    """Gives a function from a token to its caller, or to the status that refuses it."""
    authenticator = Authenticator(load(rig, settings))

    async def ask(token, resource="/mcp"):
        try:
            return await authenticator.caller({"authorization": f"Bearer {token}"}, resource)
        except HttpError as refusal:
            return refusal.status

    return ask


def test_the_documented_commands_make_list_and_revoke_tokens(rig):
    rig.configure(top=STATIC)
    (script,) = re.findall(r"(?s)```sh\n(.*?)```", PAGE)
    *creating, listing, revoking = (shlex.split(line)[1:] for line in script.splitlines())
    anns, olgas = (rig.cli(*command).stdout.strip() for command in creating)
    file = rig.home / "tokens.json"
    assert anns not in file.read_text() and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert re.search(r"ann +caller +never +pay\n\w+ +olga +operator +20", rig.cli(*listing).stdout)

    (rig.home / "elsewhere").mkdir()  # The file is found from the configuration's folder.
    port = free_port()
    command = [*ONCEWARD, "serve", "--http", str(port), "--config", "../onceward.toml"]
    gateway = rig.launch(command, cwd=rig.home / "elsewhere"), port
    rig.await_port(*gateway)
    ann, olga = Bearer(gateway, anns), Bearer(gateway, olgas)
    assert ann.knock().status == 200
    assert rig.cli(*revoking).returncode == 0
    assert (ann.knock().status, olga.knock().status) == (401, 200)

    expired = Bearer(gateway, grant(rig, "eve", expires_at=datetime.now(UTC))).knock()
    assert expired.status == 401 and "has expired" in expired.getheader("WWW-Authenticate")
    assert ann.open("GET", f"{METADATA}/mcp").response().status == 404  # There is no issuer.
    whole = file.read_text()
    file.write_text(whole[:-9])
    assert olga.knock().status == 503
    file.write_text(whole)
    assert olga.knock().status == 200


def test_a_wrong_token_command_changes_nothing(rig):
    grant(rig, "ann")
    before = (rig.home / "tokens.json").read_bytes()
    for arguments, status, cause in [
        (["create", "bob"], 2, "[auth]"),
        (["create", "local", "--file", "tokens.json"], 2, 'other than "local"'),
        (["revoke", "bob", "--file", "tokens.json"], 1, "No token has that id"),
    ]:
        run = rig.cli("token", *arguments)
        assert (run.returncode, run.stdout) == (status, "") and cause in run.stderr
    assert [path.read_bytes() for path in rig.home.glob("tokens*")] == [before]


def test_tokens_made_at_the_same_time_are_all_kept(rig):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda n: grant(rig, f"p{n}"), range(8)))
    kept = {token.sha256 for token in token_file.read(rig.home / "tokens.json")}
    assert kept == set(map(token_file.digest, made))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no file of tokens"),
        ('{"version": 2}', "its format is 2"),
        ('{"version": 1, "tokens": [{"sha256": "x", "principal": "a"}]}', r"tokens\[0\].sha256"),
    ],
)
def test_a_broken_file_of_tokens_is_explained(tmp_path, text, cause):
    (tmp_path / "tokens.json").write_text(text)
    with pytest.raises(config.ConfigError, match=cause):
        token_file.read(tmp_path / "tokens.json")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("", "needs `tokens`, `issuer` or both"),
        ('issuer = "https://login.example"', "needs `public_url`"),
        ('issuer = "http://login.example"', "expected an https:// URL"),
        ('tokens = "t"\npublic_url = "https://mcp.example/mcp"', "with no path"),
        ('tokens = "t"\naudience = "a"', "need an `issuer`"),
        ('tokens = "t"\nrequired_scopes = "read write"', "one scope"),
    ],
)
def test_settings_that_would_not_protect_are_refused(rig, settings, cause):
    with pytest.raises(config.ConfigError, match=cause):
        load(rig, f"[auth]\n{settings}")


def test_the_documented_settings_load(rig):
    examples = [load(rig, text) for text in re.findall(r"(?s)```toml\n(.*?)```", PAGE)]
    assert [bool(each.auth or each.tls or each.caller_rate) for each in examples] == [True] * 4


def test_a_bad_token_gets_401_and_a_challenge(rig, issuer):
    rig.configure(top=issuer.settings())
    gateway, sign = rig.gateway("serve"), issuer.sign
    stranger = ec.generate_private_key(ec.SECP256R1())
    for token, cause in [
        (None, 'realm="onceward", resource_metadata'),
        ("opaque", "not a JWT"),
        ("é.é.é", "not a JWT"),
        (sign(exp=time.time() - 1), "has expired"),
        (sign(exp=time.time() - 3600), "has expired"),
        (sign(exp=None), "must have the claims"),
        (sign(exp="9999999999"), "malformed"),
        (sign(nbf=time.time() + 3600), "not valid yet"),
        (sign(algorithm="none"), "public-key algorithm"),
        (sign(algorithm="HS256", key="k" * 32), "public-key algorithm"),
        (sign(key=stranger), "not signed by a key of the issuer"),
        (sign(kid="other", key=stranger), "not signed by a key of the issuer"),
        (sign(algorithm="RS256", key=rsa.generate_private_key(65537, 2048)), "not signed by a key"),
        (sign(aud="https://other.example/mcp"), "another audience"),
        (sign(aud=f"{PUBLIC_URL}/servers/bank/mcp"), "another audience"),
        (sign(aud=None), "must have the claims"),
        (sign(iss=issuer.url[:-1]), "another issuer"),
        (sign(sub=None), "no principal"),
        (sign(sub="local"), "no principal"),
    ]:
        client = Bearer(gateway, token)
        response = client.start("pay", {"ref": "refused"}).response()
        challenge = response.getheader("WWW-Authenticate")
        assert response.status == 401 and cause in challenge, (cause, challenge)
        assert f'resource_metadata="{PUBLIC_URL}{METADATA}/mcp"' in challenge
    big = Bearer(gateway, None).start("pay", {"ref": "x" * 5_000_000})
    assert big.response().status == 401  # And not a broken pipe.

    Bearer(gateway, sign()).call("pay", {"ref": "whole"})
    narrow = sign(aud=["other", f"{PUBLIC_URL}/servers/bank/mcp"])
    Bearer(gateway, narrow, path="/servers/bank/mcp").call("pay", {"ref": "narrow"})
    assert rig.effects() == ["whole", "narrow"]
    for resource in ("", "/mcp", "/servers/bank/mcp", "/sse"):
        response = client.open(
            "GET", METADATA + resource, headers={"Host": "mcp.example"}
        ).response()
        document = json.loads(response.read())
        assert document["resource"] == PUBLIC_URL + resource
        assert document["authorization_servers"] == [issuer.url]
    assert client.open("GET", f"{METADATA}/servers/absent/mcp").response().status == 404


def test_a_token_for_one_server_finds_no_work_on_another(rig, issuer):
    rig.configure(top=issuer.settings() + rig.table("shop"))
    gateway, path = rig.gateway("serve"), "/servers/bank/mcp"
    whole = Bearer(gateway, issuer.sign(), OLD)
    narrow = Bearer(gateway, issuer.sign(aud=PUBLIC_URL + path), OLD, path=path)
    calls = ({"name": name, "task": {}} for name in ("echo", "shop__echo"))
    here, there = (whole.request("tools/call", call)["task"]["taskId"] for call in calls)
    assert operation(narrow.manage("wait", here))["id"] == here
    assert "No operation's id" in words(narrow.manage("wait", there))
    assert "No task has" in narrow.error("tasks/result", {"taskId": there})["message"]
    assert [task["taskId"] for task in narrow.request("tasks/list")["tasks"]] == [here]
    assert len(whole.request("tasks/list")["tasks"]) == 2


def test_the_official_client_finds_the_issuer_and_gets_in(rig, issuer):
    import httpx2
    from mcp import Client
    from mcp.client.auth.extensions.client_credentials import ClientCredentialsOAuthProvider
    from mcp.client.streamable_http import streamable_http_client

    class Forgetful:
        async def get_tokens(self, *_):
            return None

        get_client_info = set_tokens = set_client_info = get_tokens

    port = free_port()
    url, scopes = f"http://127.0.0.1:{port}", 'required_scopes = "mcp"\nscopes = "pay"'
    rig.configure('allow = { scope = "pay" }', top=issuer.settings(url) + scopes)
    gateway = rig.spawn("serve", "--http", str(port)), port
    rig.await_port(*gateway)

    async def pay():
        login = ClientCredentialsOAuthProvider(
            f"{url}/mcp", Forgetful(), "robot", "secret", issuer=issuer.url
        )
        async with (
            httpx2.AsyncClient(auth=login, trust_env=False, timeout=15) as http,
            Client(streamable_http_client(f"{url}/mcp", http_client=http)) as client,
        ):
            await client.call_tool("pay", {"ref": "a"})

    asyncio.run(pay())
    assert rig.effects() == ["a"] and rig.operations()[0]["principal"] == "robot"
    short = Bearer(gateway, issuer.sign(aud=url, scope="pay")).knock()
    assert short.status == 403
    assert re.search('"insufficient_scope".*scope="mcp pay"', short.getheader("WWW-Authenticate"))


def test_claims_make_the_caller(rig, issuer):
    issuer.keys["rsa"] = rsa.generate_private_key(65537, 2048)
    static = grant(rig, "robot")
    more = 'principal_claim = "email"\noperator_scope = "ops"\naudience = "api://x"\n'
    more += f'tokens = "{rig.home}/tokens.json"'
    ask = asker(rig, issuer.settings() + more)

    async def scenario():
        ann = await ask(issuer.sign(email="ann@example.com", scope="a b", aud="api://x"))
        assert (ann.principal, ann.scopes, ann.is_operator) == (
            "ann@example.com",
            {"a", "b"},
            False,
        )
        olga = await ask(issuer.sign("rsa", algorithm="RS256", email="olga", scp=["ops"]))
        assert olga.is_operator and (await ask(static)).principal == "robot"

    asyncio.run(scenario())


def test_a_token_that_was_seen_is_not_verified_again_but_still_expires(rig, issuer, monkeypatch):
    ask, token = asker(rig, issuer.settings()), issuer.sign()

    async def scenario():
        first = await ask(token)
        monkeypatch.delattr(checking.jwt, "decode")
        assert await ask(token) is first and first.principal == "ann"
        later = time.time() + 601
        monkeypatch.setattr(time, "time", lambda: later)
        assert await ask(token) == 401

    asyncio.run(scenario())


def test_keys_rotate_and_outlast_an_outage(rig, issuer, monkeypatch):
    ask, old = asker(rig, issuer.settings()), issuer.sign()
    monkeypatch.setattr(checking, "REMEMBER_FOR", 0)

    async def scenario():
        issuer.is_down = True
        assert await ask(old) == 503
        issuer.is_down = False
        monkeypatch.setattr(keys, "PAUSE", 0)
        assert {each.principal for each in await asyncio.gather(ask(old), ask(old))} == {"ann"}
        assert issuer.asked.count("/realm/keys") == 1

        issuer.keys = {"second": ec.generate_private_key(ec.SECP256R1())}
        new, issuer.is_down = issuer.sign("second"), True
        assert (await ask(new), (await ask(old)).principal) == (503, "ann")
        issuer.is_down = False
        assert ((await ask(new)).principal, await ask(old)) == ("ann", 401)

        monkeypatch.setattr(keys, "PAUSE", 600)
        issuer.asked.clear()
        assert [await ask(old) for _ in range(5)] == [401] * 5 and issuer.asked == []

    asyncio.run(scenario())
