"""Machines for tests of a real cluster: this one under several homes, or a rack of namespaces."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from support.needs import ROOT, require, tool

SHOAL = (sys.executable, "-m", "shoal")
# The first process of a machine. When its input closes it ends, and the kernel ends all the others.
INIT = """
import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(flush=True)
sys.stdin.read()
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


class Host:
    """This machine, as a user who has a home of their own."""

    def __init__(self, folder):
        self.home, self.scratch = folder / "home", folder / "tmp"
        self.scratch.mkdir(parents=True, exist_ok=True)
        # The test process may be in an embedded Ray, whose token is in its environment.
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self.environment |= {
            "SHOAL_HOME": str(self.home),
            "TMPDIR": str(self.scratch),
            "PYTHONPATH": str(ROOT / "tests"),
        }
        self.prefix = []

    def start(self, *command, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*self.prefix, *map(str, command)]
        return subprocess.Popen(command, env=self.environment, text=True, **streams)

    def run(self, *command, input="", status=0):
        """What it printed, on both streams."""
        with self.start(*command, stdin=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            output, _ = process.communicate(input)
        assert process.returncode == status, output
        return output

    def shoal(self, *arguments, **options):
        return self.run(*SHOAL, *arguments, **options)

    def python(self, script, *arguments):
        return self.run(sys.executable, "-c", script, *arguments)

    def boards(self, *options):
        report = json.loads(self.shoal("cluster", "status", "--json", *options))
        return {board["name"]: board for board in report["boards"]}

    def carry_token(self, head):
        self.home.mkdir(exist_ok=True)
        (self.home / "token").write_bytes((head.home / "token").read_bytes())

    def processes(self):
        """The folders in /proc of a board's processes, which all work in its home."""
        folders = Path("/proc").glob("[0-9]*")
        return [path for path in folders if target(path / "cwd") == str(self.home)]

    def megabytes(self):
        rollups = (read(path / "smaps_rollup") for path in self.processes())
        return sum(int(r.partition(b"Pss:")[2].split()[0]) for r in rollups if r) / 1024


class Sandbox:
    """Namespaces that have no names, and last as long as this process holds them."""

    def __init__(self):
        kinds = ("--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen(["unshare", *kinds, sys.executable, "-Sc", INIT], **pipes)
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.in_network = ["nsenter", "--target", str(self.pid), "--net"]
        self.prefix = [*self.in_network, "-m", "-u", f"--pid=/proc/{self.pid}/ns/pid_for_children"]

    def shell(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)

    def close(self):
        self._holder.communicate()


class Machine(Host):
    """Its own network, processes and host name. Of the rack's `inputs`, only the desk sees any."""

    def __init__(self, rack, name, number):
        super().__init__(rack.folder / name)
        self.name, self.ip = name, f"10.99.0.{number}"
        self._rack, self._number, self._sandbox = rack, number, None
        self.power_on()

    def power_on(self):
        self._sandbox = Sandbox()
        self.prefix = self._sandbox.prefix
        self._port = f"port{self._sandbox.pid}"
        link = f"{self._port} up master switch type veth peer eth0 netns {self._sandbox.pid}"
        subprocess.run(
            [*self._rack.switch.in_network, "ip", "link", "add", *link.split()], check=True
        )
        self._sandbox.shell(
            f"ip link set lo up; ip link set eth0 address 02:00:00:00:00:{self._number:02x} up; "
            f"ip address add {self.ip}/24 dev eth0; hostname {self.name}"
        )
        if self.name != "desk":
            self._sandbox.shell(f"mount -t tmpfs none {self._rack.inputs}")

    def power_off(self):
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None

    def cut(self):
        """Its link stays up, and its packets go nowhere."""
        self._rack.switch.shell(f"ip link set {self._port} nomaster")

    def heal(self):
        self._rack.switch.shell(f"ip link set {self._port} master switch")

    def signal(self, name, pid):
        self._sandbox.shell(f"kill -{name} {pid}")

    def receive(self, path):
        """A copy of one of the desk's files."""
        return shutil.copy(path, self.scratch)

    def maps_files_in(self, folder):
        return any(bytes(folder) in read(path / "maps") for path in self.processes())

    def has_process(self, pid):
        return Path(f"/proc/{self._sandbox.pid}/root/proc/{pid}").exists()

    def processes(self):
        """The folder of each but the namespace's first."""
        folders = Path(f"/proc/{self._sandbox.pid}/root/proc").glob("[0-9]*")
        return [folder for folder in folders if folder.name != "1"]


class Rack(ExitStack):
    """Machines on one switch, with no route to anywhere else."""

    def __enter__(self):
        for name in ("ip", "unshare", "nsenter"):
            tool(name)
        trial = subprocess.run(["unshare", "-nmupf", "--mount-proc", "true"], capture_output=True)
        require(trial.returncode == 0, "namespaces cannot be made: that needs root")
        # pytest's own folders are too deep for the path of a socket.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rack-")))
        self.inputs = self.folder / "inputs"
        self.inputs.mkdir()
        self.switch = Sandbox()
        self.callback(self.switch.close)
        self.switch.shell("ip link add switch up type bridge")
        self.machines = {}
        return self

    def add(self, name):
        machine = self.machines[name] = Machine(self, name, len(self.machines) + 1)
        self.callback(machine.power_off)
        return machine


def target(link):
    """Nothing, if its process has gone or is another user's."""
    try:
        return str(link.readlink())
    except OSError:
        return ""


def read(path):
    """Nothing, if its process has gone."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
