"""Hosts of the tests' own: each has its own network, processes and home, on one closed bridge."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BRIDGE_ADDRESS = "10.77.0.1"
_NAMESPACES = ["--net", "--pid", "--mount", "--uts"]


def is_sealed():
    """Whether this process is in a namespace made for it, with no route to anywhere."""
    return "DERMRAY_SEALED" in os.environ and Path("/proc/net/route").read_text().count("\n") <= 1


def make_bridge():
    _shell(
        "ip link set lo up && ip link add hub type bridge && "
        f"ip address add {BRIDGE_ADDRESS}/24 dev hub && ip link set hub up"
    )


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return found


class Host:
    """`home` is the same path on every host, but no two see the same files there."""

    def __init__(self, number, home, settings):
        self.address, self.home = f"10.77.0.{number}", home
        self._environment = settings | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(home),
            "TMPDIR": str(home),
            "LANG": "C.UTF-8",
        }
        # Ray takes a cluster with this file for its own, and asks no cloud about itself.
        start = (
            f"mount -t tmpfs home {home} && echo {{}} > {home}/ray_bootstrap_config.yaml && "
            f"hostname {self.address} && echo up && {{ sleep infinity & wait; }}"
        )
        self._keeper = psutil.Popen(
            ["unshare", *_NAMESPACES, "--kill-child", "--mount-proc", "bash", "-c", start],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self._keeper.stdout.readline() == b"up\n"
        (self._first,) = self._keeper.children()
        self._started = []
        _shell(
            f"ip link add host{number} type veth peer name eth0 netns {self._first.pid} && "
            f"ip link set host{number} master hub up"
        )
        self.shell(
            f"ip link set lo up && ip address add {self.address}/24 dev eth0 && ip link set eth0 up"
        )

    def outside(self, path):
        """The name by which the tests reach one of this host's files."""
        return Path(f"/proc/{self._first.pid}/root{path}")

    def start(self, *command, log=subprocess.DEVNULL):
        enter = ["nsenter", f"--target={self._first.pid}", *_NAMESPACES, f"--wdns={ROOT}"]
        process = psutil.Popen(
            [*enter, *map(str, command)],
            env=self._environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def run(self, *command, succeeds=True):
        """What the command printed."""
        process = self.start(*command, log=subprocess.PIPE)
        output, _ = process.communicate(timeout=600)
        assert (process.returncode == 0) == succeeds, output
        return output

    def shell(self, script):
        return self.run("sh", "-c", script)

    def processes(self):
        roots = [self._first, *(each for each in self._started if each.poll() is None)]
        return [process for root in roots for process in root.children(recursive=True)]

    def kill(self):
        """As when the power goes: with its first process, all that it runs ends at once."""
        self._first.kill()
        for process in [*self._started, self._keeper]:
            process.wait()


def _shell(script):
    subprocess.run(script, shell=True, check=True)
