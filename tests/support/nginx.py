"""A real nginx on loopback, with the configuration of deploy/. Only the addresses differ."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from rig import free_port, listening
from waiting import until

CONFIGURATION = Path(__file__).parents[2] / "deploy" / "nginx.conf"
PROGRAM = shutil.which("nginx", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
MAIN = """
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    {site}
}}
"""


def with_addresses(site, port, replicas):
    servers = r"( +server )replica1:8080(.*\n) +server replica2:8080\2"
    site, found = re.subn(
        servers, lambda line: "".join(f"{line[1]}127.0.0.1:{r}{line[2]}" for r in replicas), site
    )
    assert found == 1 and site.count("listen 8080;") == 1
    return site.replace("listen 8080;", f"listen 127.0.0.1:{port};")


@contextlib.contextmanager
def balancing(home, replicas, edit=lambda site: site, **options):
    """Gives its process and its port. `replicas` are ports, and `options` are Popen's."""
    port, folder = free_port(), home / "nginx"
    folder.mkdir(exist_ok=True)
    site = edit(with_addresses(CONFIGURATION.read_text(), port, replicas))
    (folder / "nginx.conf").write_text(MAIN.format(site=site))
    command = [PROGRAM, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command, **options) as process:
        try:
            until(lambda: process.poll() is not None or listening(port))
            assert process.poll() is None, (folder / "error.log").read_text()
            yield process, port
        finally:
            process.kill()
