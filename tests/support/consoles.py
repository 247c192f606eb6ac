"""Starts the console as a user would, and asks it what its page would."""

import asyncio
import contextlib
import http.client
import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import uvicorn
from planning import step, undoable
from waiting import PATIENCE

import onceward
from onceward.console.app import Console
from onceward.console.jobs import Jobs
from onceward.ledger import open_ledger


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
        if action in ("done", "not_done"):
            action, more = "resolve", {"outcome": action, **more}
        body = {"version": call.get("version"), **more}
        return self.ask(f"v1/operations/{call['id']}/{action}", body)


async def _create(location):
    await (await open_ledger(location)).aclose()


def start(rig, *flags):
    with ThreadPoolExecutor() as pool:  # The browser's driver has a loop running in this thread.
        pool.submit(asyncio.run, _create(rig.ledger)).result()  # The console makes no ledger.
    rig.env["LOGNAME"] = "dana"
    process = rig.spawn("console", *flags, stdout=subprocess.PIPE, text=True)
    address, _, token = process.stdout.readline().strip().partition("#token=")
    assert token, rig.stderr()
    return Visitor(address, token)


@contextlib.contextmanager
def mounted(rig, prefix, viewers):
    """Serves the application under a prefix, and gives a visitor for each viewer's token."""

    async def authorize(token):
        return viewers[token]

    async def serve():
        async with contextlib.aclosing(await open_ledger(rig.ledger)) as ledger:
            server.config.app = Console(ledger, authorize, Jobs(None), prefix=prefix)
            await server.serve([listener])

    server = uvicorn.Server(uvicorn.Config(None, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}/"
        thread = threading.Thread(target=asyncio.run, args=[serve()])
        thread.start()
        try:
            yield [Visitor(address, token) for token in viewers]
        finally:
            server.should_exit = True
            thread.join()


def run_a_plan_and_an_agent(rig, words="hello"):
    """The plan's last step fails, and its first is undone. `words` pass through both runs."""
    steps = [
        {**undoable("first"), "needs": []},
        {"id": "second", "tool": "echo", "arguments": {"text": words}, "needs": []},
        {**step("last", fault="error"), "needs": ["first", "second"]},
    ]
    call = onceward.ToolCall("1", "echo", json.dumps({"text": words, "onceward_purpose": words}))

    async def run():
        async with onceward.Gateway(rig.config, ledger=rig.ledger) as gateway:
            with pytest.raises(onceward.PlanFailed):
                await gateway.run_plan({"name": "bills", "steps": steps})
            async with gateway.context(words) as context:
                for turn in [onceward.Turn(words, (call,)), onceward.Turn("All done")]:
                    await context.prompt()
                    await context.record(turn)

    asyncio.run(run())
