"""Starts the console as a user would, and asks it what its page would."""

import http.client
import json
import subprocess
from urllib.parse import urlsplit

from waiting import PATIENCE


class Visitor:
    def __init__(self, address, token):
        self.address, self.token = address, token
        self.link = f"{address}#token={token}"

    def fetch(self, path, body=None, **headers):
        """The status, the headers and the body. A header that is None is left out."""
        url = urlsplit(self.address)
        headers = {"authorization": f"Bearer {self.token}", **headers}
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection = http.client.HTTPConnection(url.netloc, timeout=PATIENCE)
        connection.request("GET" if body is None else "POST", url.path + path, body, headers)
        response = connection.getresponse()
        answer = response.status, response.headers, response.read().decode()
        connection.close()
        return answer

    def ask(self, path, body=None, **headers):
        status, _, text = self.fetch(f"api/{path}", body, **headers)
        return status, json.loads(text)

    def get(self, path):
        status, answer = self.ask(path)
        assert status == 200, answer
        return answer

    def decide(self, call, action, **more):
        return self.ask(
            f"calls/{call['id']}", {"action": action, "version": call["version"], **more}
        )


def start(rig, *flags):
    rig.env["LOGNAME"] = "dana"
    process = rig.spawn("console", *flags, stdout=subprocess.PIPE, text=True)
    address, _, token = process.stdout.readline().strip().partition("#token=")
    assert token, rig.stderr()
    return Visitor(address, token)
