"""Runs in the sandbox, and does there what the test cannot do from outside.

Its standard input is a socket to the test. First it sends a listening socket over that, so that the
test can serve a model on the sandbox's loopback. Then it runs each command that it is sent, and
answers with the exit status.
"""

import json
import socket
import subprocess

test = socket.socket(fileno=0)
with socket.create_server(("127.0.0.1", 0)) as listener:
    socket.send_fds(test, [b"listening"], [listener.fileno()])

while order := test.recv(65536):
    command, variables = json.loads(order)
    # As in a terminal, a command has a process group that its children share unless they leave it.
    run = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, start_new_session=True)
    test.send(b"%d" % run.returncode)
