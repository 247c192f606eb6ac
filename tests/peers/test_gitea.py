"""A real Gitea, through its own Swagger document. It has no network, only a socket file."""

import contextlib
import json
import socket
import socketserver
import subprocess
import tempfile
import threading

import installed
import pytest
from rig import code, operation
from waiting import until

SETTINGS = """
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {home}
[server]
PROTOCOL = http+unix
HTTP_ADDR = {socket}
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
"""
CONFIGURATION = """
[servers.gitea]
openapi = "{url}/swagger.v1.json"
url = "{url}/api/v1"
headers = {{ Authorization = "token {token}" }}
allow = ["createCurrentUserRepo", "issueCreateIssue", "issueListIssues"]

[servers.gitea.tools.issueCreateIssue.reconcile]
tool = "issueListIssues"
arguments = {{ owner = "{{{{ args.owner }}}}", repo = "{{{{ args.repo }}}}" }}
done = "result.structuredContent.result.exists(it, it.title == args.body.title)"
result = "result.structuredContent.result.filter(it, it.title == args.body.title)[0]"
settle = "10s"
"""


class Wire(socketserver.BaseRequestHandler):
    """Leads a port to the socket file, and cuts the connection at the answer to a new issue."""

    def handle(self):
        is_doomed = threading.Event()

        def forward():
            with contextlib.suppress(OSError):
                while data := self.request.recv(65536):
                    if data.startswith(b"POST /api/v1/repos/"):
                        is_doomed.set()
                    gitea.sendall(data)
                gitea.shutdown(socket.SHUT_WR)

        with socket.socket(socket.AF_UNIX) as gitea, contextlib.suppress(OSError):
            gitea.connect(self.server.socket_file)
            threading.Thread(target=forward, daemon=True).start()
            while (data := gitea.recv(65536)) and not is_doomed.is_set():
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def gitea(rig):
    folder = installed.PEERS / "gitea" / "bin"
    program = [
        *installed.offline(),
        "env",
        "-i",
        f"HOME={rig.home}",
        f"PATH={folder}:/usr/bin:/bin",
    ]
    program += [installed.need(folder / "gitea"), "--config", str(rig.home / "app.ini")]
    with (
        tempfile.TemporaryDirectory() as short,  # A socket's path has a low limit.
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Wire) as wire,
    ):
        wire.socket_file, wire.daemon_threads = f"{short}/gitea.sock", True
        (rig.home / "app.ini").write_text(SETTINGS.format(home=rig.home, socket=wire.socket_file))
        user = "admin user create --username tester --email tester@example.com --random-password"
        user += " --must-change-password=false --access-token --access-token-scopes all"
        subprocess.run([*program, "migrate"], check=True, capture_output=True)
        said = subprocess.check_output([*program, *user.split()], text=True)
        rig.launch([*program, "web"], stdout=subprocess.DEVNULL)
        until(lambda: socket.socket(socket.AF_UNIX).connect_ex(wire.socket_file) == 0, 60)
        threading.Thread(target=wire.serve_forever, daemon=True).start()
        token = said.partition("created... ")[2].split()[0]
        url = f"http://127.0.0.1:{wire.server_address[1]}"
        rig.config.write_text(CONFIGURATION.format(url=url, token=token))
        yield rig.stdio()
        wire.shutdown()


def test_an_issue_that_is_created_through_a_cut_connection_exists_once(rig, gitea):
    assert code(gitea.call("gitea__createCurrentUserRepo", {"body": {"name": "shop"}})) is None
    place = {"owner": "tester", "repo": "shop"}
    created = gitea.call("gitea__issueCreateIssue", {**place, "body": {"title": "No tea"}})
    assert created["structuredContent"]["number"] == 1
    assert "issueListIssues shows that it happened" in json.dumps(
        rig.show(operation(created)["id"])
    )
    issues = gitea.call("gitea__issueListIssues", place)["structuredContent"]["result"]
    assert [issue["title"] for issue in issues] == ["No tea"]
