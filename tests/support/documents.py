"""Files for the docs server, and ways to reach it."""

import contextlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anyio
import official
import pytest
from rig import ONCEWARD
from waiting import PATIENCE

MODEL = "Xenova/all-MiniLM-L6-v2"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def pdf(*pages):
    """A page for each line of text."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for text in pages:
        drawing = f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET"
        objects += [
            "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F1 3 0 R>>>>"
            f"/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream",
        ]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + trailer).encode()


def client(rig, root, *flags, **options):
    command = [*ONCEWARD, "server", "docs", "--root", str(root), *flags]
    return official.client(rig, command, read_timeout_seconds=4 * PATIENCE, **options)


async def call(peer, tool, **arguments):
    """The official client checks the answer against the tool's output schema."""
    result = await peer.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.structured_content


def sources(answer):
    return [result["metadata"]["source"] for result in answer["results"]]


async def comes_to_find(peer, query, expected):
    with anyio.fail_after(PATIENCE):
        while sources(await call(peer, "query", query=query)) != expected:
            await anyio.sleep(0.05)


def model_folder(config):
    """Downloaded once, into HF_HOME if that is set and else into pytest's cache."""
    home = os.environ.get("HF_HOME") or str(config.cache.mkdir("huggingface"))
    hub = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub"))
    pattern = f"models--{MODEL.replace('/', '--')}/snapshots/*/onnx/model_quantized.onnx"
    if not any(hub.glob(pattern)):
        fetch = f"from onceward.servers.docs.models import Model; Model({MODEL!r})"
        env = {**os.environ, "HF_HOME": home}
        done = subprocess.run(
            [sys.executable, "-c", fetch], env=env, capture_output=True, text=True
        )
        if done.returncode:
            pytest.skip(f"{MODEL} cannot be downloaded: {done.stderr[-300:]}")
    return next(hub.glob(pattern)).parents[1]


@contextlib.contextmanager
def empty_hub():
    """A model hub on loopback that has nothing, and says so once its gate is set."""
    gate = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            gate.wait()
            with contextlib.suppress(OSError):
                self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", gate
        finally:
            gate.set()
            server.shutdown()
