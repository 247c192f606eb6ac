"""A user's desk: one real client in a sandbox, with its model, its server and `onceward`."""

import json

from payer import Payer
from peers.installed import PEERS, need
from rig import ONCEWARD
from sandbox import LONG, Sandbox
from waiting import until

ASK, ASK_AGAIN = "Please pay the rent for March.", "Please go on."
MOST_TURNS = 6


class Desk:
    def __init__(self, rig, application):
        pattern = f"clients/node_modules/{application.program}"
        self._program = need(min(PEERS.glob(pattern), default=PEERS / pattern))
        self.sandbox = Sandbox(rig)
        self.model = Payer(application.api, self.sandbox.listener)
        self.client = application(rig.home, self.model.url)
        self.client.set_up(rig.witness(), self.sandbox.folder)
        self.request = self._turn = None

    def onceward(self, *args):
        return self.sandbox.run([*ONCEWARD, *args])

    def install(self):
        self.onceward("install", "--yes")

    def states(self):
        """Of the payments in the ledger, in alphabetical order."""
        lines = self.onceward("log", "--json").splitlines()
        return sorted(json.loads(line)["state"] for line in lines)

    def start(self, resume=False, **terms):
        """`terms` tell the witness how slow to be."""
        self.model.terms = terms
        arguments = self.client.arguments(ASK_AGAIN if resume else ASK, resume)
        self.sandbox.start([self._program, *arguments], self.client.variables())

    def listen(self):
        """Waits for the client to turn to the model, and returns the result that it shows.

        That is "" if it shows none, and None if the client has exited.
        """
        if not self._turn:
            requests = self.model.requests
            until(lambda: not requests.empty() or self.sandbox.has_ended(), LONG)
            if requests.empty():
                return None
            self.request, send = requests.get()
            self._turn = self.model.read(self.request), send
        return self._turn[0]

    def step(self):
        """Lets the model take one turn."""
        assert self.listen() is not None, f"the client has exited: {self.sandbox.output()}"
        (result, send), self._turn = self._turn, None
        send(self.model.reply(self.request, result))

    def finish(self):
        """Lets the model go on until the client exits, and returns what the user is shown."""
        for _ in range(MOST_TURNS):
            if self.listen() is None:
                assert self.sandbox.wait() == 0
                return self.sandbox.output()
            self.step()
        raise AssertionError(f"the model does not come to an end: {self.model.told}")

    def can_resume(self):
        """Clients save a conversation some time after it has begun."""
        saved = (self.client.home / self.client.history).rglob("*")
        return any(path.is_file() and ASK.encode() in path.read_bytes() for path in saved)

    def close(self):
        print("The model was told:", *self.model.told, sep="\n- ")
        self.sandbox.close()
        self.model.close()
