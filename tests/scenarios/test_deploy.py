"""The files in deploy/, as far as they run without Docker's engine and systemd itself."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
from operator import methodcaller
from pathlib import Path
from types import SimpleNamespace

import nginx
import postgres
import pytest
import yaml
from callers import Bearer, certify
from clients import Exchange, Sse, in_background
from packeting import get, packet, post
from rig import NEW, OLD, ONCEWARD, Rig, free_port, operation, words
from waiting import PATIENCE, until
from websockets.sync.client import connect

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT = DEPLOY / "onceward@.service"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
BULK, LINES = "/v1/bank/pay/bulk", {"Content-Type": "application/x-ndjson"}

pytestmark = pytest.mark.skipif(not nginx.PROGRAM, reason="nginx is missing")


def instruction(name):
    """The last of that name in the Dockerfile, which must be in JSON form."""
    return json.loads(re.findall(rf"^{name} .*?(\[.*\])$", DOCKERFILE, re.MULTILINE)[-1])


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    """Two replicas with the shipped configuration and a server, behind the shipped nginx."""
    rig = Rig(tmp_path_factory.mktemp("site"), cluster.new_database())
    shipped = (DEPLOY / "config" / "onceward.toml").read_text()
    table = rig.table("bank", revision=NEW) + 'prefix = ""\n'
    rig.config.write_text(shipped.replace("/var/lib/onceward", str(rig.home)) + table)
    with contextlib.closing(rig):
        token = rig.cli("token", "create", "ann").stdout.strip()
        replicas = [rig.gateway("serve")[1] for _ in range(2)]
        with nginx.balancing(rig.home, replicas) as (_, port):
            yield SimpleNamespace(
                rig=rig,
                port=port,
                replicas=replicas,
                client=lambda era: Bearer((None, port), token, era),
                headers={"Authorization": f"Bearer {token}"},
            )
    cluster.drop_database(rig.url)


def test_nothing_is_served_without_a_token_and_metrics_not_at_all(site):
    for path in ["/mcp", "/v1/bank/pay", BULK, "/v1/ws"]:
        assert post(site.port, packet({"ref": "stranger"}), path).status == 401
    assert b"nginx" in get(site.port, "/metrics", site.headers).data
    assert get(site.port, "/readyz").status == 200
    assert not site.rig.effects("stranger")


def test_events_pass_while_the_call_runs_and_its_key_holds_on_each_replica(site, era):
    client, arguments = site.client(era), {"ref": era, "gate": era}
    call = client.watch(client.start("pay", arguments, key=era, meta={"progressToken": 1}))
    until(client.steps)
    site.rig.mark(era)
    assert words(client.finish(call)) == f"paid {era}"
    assert all(operation(client.call("pay", arguments, key=era))["replayed"] for _ in range(2))
    assert site.rig.effects(era) == 1


def test_a_cancel_reaches_its_call_through_the_other_replica(site):
    client = site.client(OLD)
    call = client.start("pay", {"ref": "cancelled", "gate": "never"}, key="cancelled")
    until(lambda: site.rig.effects("cancelled"))
    client.cancel(call)
    assert site.rig.reaches("unknown")["key"] == "cancelled"


def test_a_caller_without_a_key_who_hung_up_gets_the_answer_that_it_missed(site):
    client, arguments = site.client(NEW), {"ref": "missed", "gate": "missed", "steps": 1}
    call = client.start("pay", arguments)
    until(lambda: site.rig.effects("missed"))
    call.drop()
    sql = "SELECT 1 FROM onceward.operations WHERE delivery = 'missed' AND key IS NULL"
    until(lambda: postgres.query(site.rig.url, sql))
    site.rig.mark("missed")
    assert operation(client.call("pay", arguments))["replayed"]
    assert site.rig.effects("missed") == 1


def test_tls_takes_the_lines_in_the_docs(site, tmp_path):
    context, page = certify(tmp_path), (DEPLOY.parent / "docs" / "deploy.md").read_text()
    lines = re.findall(r"```nginx\n(.*?)```", page, re.DOTALL)[0]
    lines = lines.replace("/etc/ssl/onceward", str(tmp_path)).replace("fullchain", "chain")

    def secured(text):
        return re.sub(r"listen (\S+);", lambda plain: lines.replace("443", plain[1], 1), text)

    with nginx.balancing(tmp_path, site.replicas, secured) as (_, port):
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
        connection.request("GET", "/readyz")
        assert connection.getresponse().status == 200


def test_the_transport_of_2024_stays_on_one_replica(site, monkeypatch):
    def with_token(port, verb, path, body, headers):
        return Exchange(port, verb, path, body, headers | site.headers)

    monkeypatch.setattr("clients.Exchange", with_token)
    client = Sse(None, site.port)
    assert [words(client.call("echo", {"text": text})) for text in "abc"] == list("abc")


def test_a_websocket_passes(site):
    url, sent = f"ws://127.0.0.1:{site.port}/v1/ws", packet({"ref": "socket", "steps": 0})
    with connect(url, additional_headers=site.headers, proxy=None) as peer:
        peer.send(json.dumps({"type": "INIT", "endpoint": "bank/pay", "packet": sent}))
        until(lambda: json.loads(peer.recv(PATIENCE)).get("kind") == "answer")
    assert site.rig.effects("socket") == 1


def line(ref, **more):
    return json.dumps(packet({"ref": ref, "steps": 0, **more})).encode() + b"\n"


def head(path, headers):
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n".encode()


def test_a_batch_is_answered_while_it_is_still_being_sent(site):
    with socket.create_connection(("127.0.0.1", site.port), PATIENCE) as peer:
        peer.sendall(head(BULK, {"Transfer-Encoding": "chunked", **LINES, **site.headers}))
        for ref in ["early", "late"]:
            peer.sendall(b"%x\r\n%b\r\n" % (len(sent := line(ref)), sent))
            answers = b""
            while f"paid {ref}".encode() not in answers:
                more = peer.recv(65536)
                assert more, answers
                answers += more


def test_a_batch_that_fills_every_socket_buffer_does_not_stall(site):
    lines = [line(f"large{n}", size=200_000, padding="x" * 200_000) for n in range(100)]
    answer = post(site.port, iter(lines), BULK, LINES | site.headers)
    assert [json.loads(each)["metadata"]["line"] for each in answer.data.splitlines()] == [
        *range(1, 101)
    ]


@pytest.mark.parametrize("path", ["/v1/bank/pay", BULK])
def test_a_post_passes_a_replica_that_is_down_but_not_one_that_took_it(site, tmp_path, path):
    def send(port, ref):
        # In one piece: nginx keeps a body that it could resend only if it came with the head.
        body = line(f"{ref} {path}")
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **site.headers}
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer:
            peer.sendall(head(path, headers) + body)
            with http.client.HTTPResponse(peer) as answer:
                answer.begin()
                answer.read()
                return answer.status

    with nginx.balancing(tmp_path, [free_port(), site.replicas[0]]) as (_, port):
        assert [send(port, ref) for ref in "ab"] == [200, 200]
    # With the word that the file warns of, it is resent. So this test can tell.
    for ref, words_added, status in [("c", "", 502), ("d", " non_idempotent", 200)]:
        edit = methodcaller("replace", "error timeout", f"error timeout{words_added}")
        with (
            hanging_up() as first,
            nginx.balancing(tmp_path, [first, site.replicas[0]], edit) as (_, port),
        ):
            assert send(port, ref) == status
    assert [site.rig.effects(f"{ref} {path}") for ref in "abcd"] == [1, 1, 0, 1]


@contextlib.contextmanager
def hanging_up():
    """The port of a replica that dies once it has a request."""

    def take():
        with listener.accept()[0] as peer:
            peer.recv(65536)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_background(take)
        yield listener.getsockname()[1]


def test_the_images_health_check_tells_a_ready_replica_from_none(site):
    def check(port):
        _, *arguments = instruction("HEALTHCHECK")
        command = [sys.executable, *(each.replace("8080", str(port)) for each in arguments)]
        return site.rig.run(command).returncode

    assert (check(site.replicas[0]), check(free_port())) == (0, 1)


def test_the_image_does_not_listen_without_authentication(rig):
    refused = rig.cli(*instruction("CMD"))
    assert refused.returncode == 2 and "Set up [auth]" in refused.stderr


def compose(folder):
    for command in (["docker", "compose"], ["docker-compose"]):
        probe = shutil.which(command[0]) and subprocess.run(
            [*command, "version"], capture_output=True
        )
        if probe and probe.returncode == 0:
            return subprocess.run([*command, "config"], cwd=folder, capture_output=True, text=True)
    return pytest.skip("Docker Compose is missing")


def test_compose_needs_a_password_and_publishes_only_the_balancer_on_loopback(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy")
    (folder / ".env").write_text("")
    assert "Put a password in deploy/.env" in compose(folder).stderr
    (folder / ".env").write_text("PGPASSWORD=made-up\n")
    services = yaml.safe_load(compose(folder).stdout)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["nginx"]
    assert "127.0.0.1" in str(services["nginx"]["ports"])
    for name in re.findall(r"server (\w+):8080", nginx.CONFIGURATION.read_text()):
        assert services[name]["environment"]["PGPASSWORD"] == "made-up"
    assert services["postgres"]["environment"]["POSTGRES_PASSWORD"] == "made-up"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is missing")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/onceward/bin/onceward", ONCEWARD[0]))
    command = ["systemd-analyze", "verify", "--man=no", unit]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout + run.stderr) == (0, "")
