"""Knows the commands whose end does not show that their server has ended."""

import re
from collections.abc import Sequence

REMOTE = "remote"  # Stands for a process that nobody here can see.

# Commands that have the work done by a process that is not their descendant.
_LAUNCHERS = re.compile(
    r"(docker|podman)(-compose|-remote)?|nerdctl|ctr|crictl|finch|container|lxc|lxc-attach|incus"
    r"|ssh|autossh|sshpass|plink|mosh|tsh|kubectl|oc|k3s|microk8s|minikube|wsl|lima|limactl|colima"
    r"|orb|multipass|vagrant|devcontainer|distrobox(-enter|-host-exec)?|toolbox|flatpak-spawn"
    r"|systemd-run|run0|machinectl|gcloud|aws|az|fly|flyctl|adb|socat|nc|ncat|netcat"
)
_BRIDGES = re.compile(r"(mcp-remote|mcp-proxy|supergateway)(@.*)?")  # Often behind npx or uvx.
# Commands that run another one, which stands somewhere among their arguments.
_WRAPPERS = re.compile(
    r"sudo|doas|su|runuser|sg|gosu|pkexec|setpriv|env|nice|ionice|nohup|setsid|stdbuf|time|timeout"
    r"|flock|xargs|arch|caffeinate|direnv|busybox|(a|ba|da|k|z|c|tc|fi)?sh|cmd|powershell|pwsh"
)


def launches_elsewhere(argv: Sequence[str]) -> bool:
    """Whether a command only starts or reaches a server that can outlive it."""
    names = [_program_name(argument) for argument in argv]
    # As in `op run -- docker run`, what follows `--` is often a command of its own.
    for start in [0, *(at + 1 for at, argument in enumerate(argv) if argument == "--")]:
        programs = names[start : start + 1]
        if any(map(_WRAPPERS.fullmatch, programs)):
            words = re.split(r"""[\s;&|()<>`'"=]+""", " ".join(argv[start:]))
            programs = [_program_name(word) for word in words]
            names += programs
        if any(map(_LAUNCHERS.fullmatch, programs)):
            return True
    return any(map(_BRIDGES.fullmatch, names))


def _program_name(word: str) -> str:
    return re.sub(r"(?s)^.*[/\\]|\.(exe|cmd|bat)$", "", word.lower())
