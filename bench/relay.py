"""The least that a Python gateway can do and still write first: `relay.py PORT SERVER…`.

It stores each request before it sends it, and each answer before it gives it, with the syncs
grouped and off the event loop. It checks nothing, and knows no key, session, deadline or fault.
"""

import asyncio
import queue
import re
import sqlite3
import sys
import threading

import httptools
import uvloop

ID = re.compile(rb'"id": ?(\d+)')
HEAD = b"HTTP/1.1 %d OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
changes, callers = queue.SimpleQueue(), {}


def commit_for_ever(loop):
    database = sqlite3.connect("relay.db")
    database.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
           CREATE TABLE calls (id INTEGER PRIMARY KEY, request BLOB, answer BLOB)"""
    )
    while batch := [changes.get()]:
        batch += [changes.get() for _ in range(changes.qsize())]
        with database:
            for statement, values, _ in batch:
                database.execute(statement, values)
        loop.call_soon_threadsafe(go_on, batch)


def go_on(batch):
    for _, values, then in batch:
        then(*values)


class Server(asyncio.SubprocessProtocol):
    rest = b""

    def connection_made(self, transport):
        self.input = transport.get_pipe_transport(0)

    def send(self, _, request):
        self.input.write(request + b"\n")

    def pipe_data_received(self, _, data):
        *answers, self.rest = (self.rest + data).split(b"\n")
        for answer in answers:
            number = int(ID.search(answer)[1])
            update = "UPDATE calls SET answer = ? WHERE id = ?"
            changes.put((update, (answer, number), callers.pop(number).answer))


class Caller(asyncio.Protocol):
    body = b""

    def __init__(self, server):
        self.server, self.data_received = server, httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport):
        self.transport = transport

    def on_body(self, piece):
        self.body += piece

    def on_message_complete(self):
        request, self.body = self.body, b""
        if found := ID.search(request):
            callers[number := int(found[1])] = self
            insert = "INSERT INTO calls VALUES (?, ?, NULL)"
            changes.put((insert, (number, request), self.server.send))
        else:
            self.transport.write(HEAD % (202, 0))

    def answer(self, answer, _):
        if not self.transport.is_closing():
            self.transport.write(HEAD % (200, len(answer)) + answer)


async def main(port, *command):
    loop = asyncio.get_running_loop()
    threading.Thread(target=commit_for_ever, args=[loop], daemon=True).start()
    _, server = await loop.subprocess_exec(Server, *command)
    await (await loop.create_server(lambda: Caller(server), "127.0.0.1", port)).serve_forever()


sys.setswitchinterval(0.0001)
uvloop.run(main(*sys.argv[1:]))
