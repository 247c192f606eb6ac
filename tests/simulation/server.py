"""A bank that keeps its own record of effects, behind a network that loses, delays and repeats."""

import asyncio
import json
from dataclasses import dataclass, field

from onceward import system
from onceward.protocol.jsonrpc import serialize
from onceward.upstream.exchange import Exchange, MaybeSent, NotSent, Unavailable
from onceward.upstream.handshake import Dialer
from onceward.upstream.transport import Transport
from simulation.loop import HOST, Host

SETTLE = 0.35  # No request takes longer than this to land.
READS = ("peek", "receipt")
PAYMENTS = ("pay", "pay_checked", "pay_by_id")
WRITES = (*PAYMENTS, "put", "click")  # The first of these two is idempotent, the other a session's.
TOOLS = [
    {
        "name": name,
        "inputSchema": {},
        "annotations": {"readOnlyHint": name in READS, "idempotentHint": name == "put"},
    }
    for name in READS + WRITES
]


@dataclass
class Write:
    """One write that left a gateway."""

    operation: str
    tool: str
    arguments: dict
    sent_at: float
    request: int | None  # For a first attempt, its place among the history's requests.
    landed_at: float | None = None
    is_pending: bool = True
    error: str | None = None  # The kind that it was answered with.
    heard_by: Host | None = field(default=None, repr=False)  # If it still awaited the answer.


@dataclass
class Process:
    has_ended: bool = False


@dataclass
class Job:
    """A request at the server, and the stream that its answer goes to."""

    request: int
    transport: "Wire"
    exchange: Exchange
    write: Write | None = None
    answer: bytes | None = None
    is_cancelled: bool = False
    listeners: list = field(default_factory=list)


class Bank:
    def __init__(self, loop, dice, disk, log, *, is_remote):
        self.loop, self.dice, self.disk, self.log = loop, dice, disk, log
        self.is_remote, self.fault_rate = is_remote, 0.0
        self.has_settle = is_remote  # Whether its reconcile rule has one.
        self.writes, self.processes, self.jobs = [], {}, {}
        self.wires = []
        self.unsynced_sends, self.sends_after_removal = [], []

    def strikes(self):
        return self.dice.random() < self.fault_rate

    def effects(self, ref):
        return [w for w in self.writes if w.landed_at is not None and w.arguments["ref"] == ref]

    def dialer(self, settings, max_message):
        dialer = Dialer(settings, max_message)
        dialer.transport = lambda way, bookmark=None: Wire(self, settings, max_message)
        return dialer

    def host_died(self, host):
        for wire in self.wires:
            if wire.host is host and not self.is_remote:  # Its watchdog takes a moment.
                self.loop.after(self.dice.uniform(0, 0.3), wire.end_process)

    def accept(self, job, params):
        name, arguments = params["name"], params["arguments"]
        write = None
        if name in WRITES:
            operation = params["_meta"]["onceward/operationId"]
            _, attempts = self.disk.synced.get(operation, (None, 0))
            request = params["_meta"].get("number") if attempts == 1 else None
            job.write = write = Write(operation, name, arguments, self.loop.now, request)
            self.writes.append(write)
            sends = sum(other.operation == write.operation for other in self.writes)
            if attempts < sends:
                self.unsynced_sends.append(write)
        self.log("sent", name, arguments)
        delay = self.dice.uniform(0, SETTLE - 0.01 if self.strikes() else 0.02)
        self.loop.after(delay, self._run, job, name, arguments, write, self.strikes())

    def _run(self, job, name, arguments, write, is_lost):
        if write:
            write.is_pending = False
        honours_cancel = job.is_cancelled and self.dice.random() < 0.5
        if is_lost or honours_cancel or job.transport.process.has_ended:
            return
        body = self._carry_out(job, name, arguments, write)
        if job.is_cancelled and self.dice.random() < 0.5:
            body = {"error": {"code": 0, "message": "Request cancelled"}}
        job.answer = json.dumps({"jsonrpc": "2.0", "id": job.request, **body}).encode()
        for listener in job.listeners:
            listener.deliver(job.answer)

    def _carry_out(self, job, name, arguments, write):
        result = {"content": [{"type": "text", "text": f"done {arguments['ref']}"}]}
        if name == "receipt":
            result["structuredContent"] = {"found": bool(self.effects(arguments["ref"]))}
        elif write:
            self._land(write)
        return {"result": result}

    def _land(self, write):
        if not any(other.landed_at is not None for other in self._taken_for(write)):
            write.landed_at = self.loop.now
            self.log("effect", write.arguments["ref"])

    def _taken_for(self, write):
        """The other attempts that have one effect between them and this one."""
        others = [w for w in self.writes if w is not write and w.tool == write.tool]
        if write.tool == "pay_by_id":
            return [w for w in others if w.arguments["request_id"] == write.arguments["request_id"]]
        return [w for w in others if write.tool == "put" and w.operation == write.operation]


class Wire(Transport):
    """To a child process, or to a remote server that outlives its connections."""

    def __init__(self, bank, settings, max_message):
        super().__init__(settings, max_message)
        self.bank, self.host, self.process = bank, HOST.get(), Process()
        self.mark = system.REMOTE if bank.is_remote else f"process-{len(bank.wires)}"
        self._jobs = {}
        bank.wires.append(self)
        if not bank.is_remote:
            bank.processes[self.mark] = self.process

    async def open(self, receiver):
        self._receiver = receiver
        if self.bank.strikes():
            raise Unavailable("it would not start")
        if self.bank.strikes():
            await asyncio.sleep(self.bank.dice.uniform(0, 0.2))

    async def close(self, *, at_once):
        self.end_process()

    def end_process(self):
        self.process.has_ended = not self.bank.is_remote

    def break_down(self):
        """The process dies, or the session ends."""
        self.end_process()
        self._later(0.002, self._receiver.lose, "it died")

    def _later(self, within, callback, *args):
        self.bank.loop.after(self.bank.dice.uniform(0, within), callback, *args, host=self.host)

    def deliver(self, data):
        bank = self.bank
        for _ in range(bank.dice.choice([0, 2]) if bank.strikes() else 1):
            self._later(1.0 if bank.strikes() else 0.005, self._arrive, data)

    def _arrive(self, data):
        for job in self._jobs.values():
            is_awaited = job.exchange.outcome is None and job.exchange.cancelled_at is None
            if job.answer is data and job.write and is_awaited:
                job.write.heard_by = self.host
        self._receiver.receive(data, None)

    def _reply(self, request, **body):
        data = json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}).encode()
        self._later(0.002, self._receiver.receive, data, None)

    def send(self, message, exchange):
        request = json.loads(serialize(message))
        match request.get("method"):
            case "initialize":
                self._reply(request, result={"protocolVersion": "2025-11-25", "capabilities": {}})
            case "tools/list":
                self._reply(request, result={"tools": TOOLS})
            case "tools/call":
                self._hand_over(request, exchange)
            case "notifications/cancelled" if job := self._jobs.get(request["params"]["requestId"]):
                job.is_cancelled = True

    def _hand_over(self, request, exchange):
        """Now, or as a connection that is slow to open would: perhaps after the call has ended."""
        if self.host.lacks_server and request["params"]["name"] in WRITES:
            self.bank.sends_after_removal.append(request)
        if not self.bank.strikes():
            return self._call(request, exchange)
        exchange.is_held = True
        return self._later(1.0, self._release, request, exchange)

    def _release(self, request, exchange):
        if self._receiver.release(exchange):
            self._call(request, exchange)

    def _call(self, request, exchange):
        bank, end = self.bank, self._receiver.end
        if bank.is_remote and bank.strikes():
            is_stale = bank.dice.random() < 0.5
            if is_stale:
                self._receiver.retire("its session has ended")
            self._later(0.005, end, exchange, NotSent("it refused", stale=is_stale))
            return
        job = self._jobs[request["id"]] = Job(request["id"], self, exchange, listeners=[self])
        bank.accept(job, request["params"])
        if token := request["params"].get("_meta", {}).get("progressToken"):
            params = {"progressToken": token, "progress": 1}
            progress = {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}
            self.deliver(json.dumps(progress).encode())
        if bank.is_remote:
            cursor = f"cursor-{len(bank.jobs)}"
            bank.jobs[cursor] = job
            self._later(0.002, self._bookmark, exchange, cursor)
        if bank.strikes() and bank.is_remote:
            self._later(0.03, end, exchange, MaybeSent("its stream was cut"))
        elif bank.strikes():
            bank.loop.after(bank.dice.uniform(0, 0.03), self.break_down)

    def _bookmark(self, exchange, cursor):
        if exchange.on_bookmark and exchange.outcome is None:
            exchange.on_bookmark({"session": "s", "request": exchange.id, "cursor": cursor})

    def resume(self, exchange, cursor):
        job = self.bank.jobs[cursor]
        self.bank.log("resumed", cursor)
        if self.bank.dice.random() < 0.3:
            self._later(0.005, self._receiver.end, exchange, MaybeSent("its cursor has expired"))
        elif job.answer:
            self.deliver(job.answer)
        else:
            job.listeners.append(self)
