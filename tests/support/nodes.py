"""Two nodes on one machine. Each has its own network and its own disk, and one cable joins them."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ADDRESSES = ("192.0.2.1", "192.0.2.2")
CABLE = "cable0"


class Nodes:
    def __init__(self, holders, folder):
        self._holders, self.folder = holders, folder
        self.disk = folder / "disk"  # the same path on both nodes, with different contents

    def disk_of(self, node):
        return self.folder / f"disk{node}"

    def run(self, node, *command):
        subprocess.run(["nsenter", "-t", str(self._holders[node].pid), "-n", "-m", *command], check=True)

    def enter(self, node):
        """Move this process, which must have no threads yet, to a node."""
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("net", "mnt"):
            with open(f"/proc/{self._holders[node].pid}/ns/{kind}") as namespace:
                assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
        os.chdir(self.disk)
        os.environ["GLOO_SOCKET_IFNAME"] = CABLE


def bytes_sent():
    """Over the cable, by the node that this process is on."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith(CABLE))


@contextlib.contextmanager
def two_nodes(folder):
    if missing := [tool for tool in ("ip", "unshare", "nsenter", "mount") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    # A namespace lasts as long as a process in it: here a `cat`, which ends when its input does.
    hold = ["unshare", "--net", "--mount", "sh", "-c", "echo ready; exec cat"]
    with contextlib.ExitStack() as stack:
        holders = [subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in ADDRESSES]
        for holder in holders:
            stack.enter_context(holder)
            stack.callback(holder.kill)
        if not all(holder.stdout.readline() for holder in holders):
            pytest.skip("cannot make namespaces here")
        nodes = Nodes(holders, folder)
        try:
            _connect(nodes, holders[1].pid)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot set up namespaces here: {error}")
        yield nodes


def _connect(nodes, second):
    nodes.disk.mkdir()
    nodes.run(0, "ip", "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", str(second))
    for node, address in enumerate(ADDRESSES):
        nodes.disk_of(node).mkdir()
        nodes.run(node, "mount", "--bind", nodes.disk_of(node), nodes.disk)
        nodes.run(node, "ip", "address", "add", f"{address}/24", "dev", CABLE)
        for device in ("lo", CABLE):
            nodes.run(node, "ip", "link", "set", device, "up")
