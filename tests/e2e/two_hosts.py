"""Two hosts joined by a veth pair, each a network namespace within one private user namespace, and Ray's nodes on them.

The hosts have no route to anywhere else. The far one also has its own mounts, so that its files can differ.
Run as a script on the near host, this is a slow line between the two: it holds each packet back for some seconds.
"""

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import httpx

from tests.e2e.live import PATIENCE, LiveServer, clean_environment, is_running, wait_until
from tests.e2e.namespace import Namespace

NEAR, FAR = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{NEAR}:6379"
_OTHER = {NEAR: FAR, FAR: NEAR}
_SET_INTERFACE, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
_NODE = ["--object-store-memory", "100000000", "--disable-usage-stats", "--block"]
# Ray's actors would otherwise give way to all else on a busy machine.
_NODE_VARIABLES = {"PYTHONUNBUFFERED": "1", "RAY_worker_niceness": "0"}


class TwoHosts:
    """`unavailable` says why there are none. `enter` has the words that run a command on each, by its address."""

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self.near = cleanup.enter_context(Namespace())
            self.unavailable = self.near.unavailable
            self._cleanup = cleanup
            if not self.unavailable:
                try:
                    self._join_far_host()
                except (OSError, subprocess.CalledProcessError) as error:
                    self.unavailable = f"{error} {getattr(error, 'stderr', '')}"
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def environment(self):
        """What a process needs to reach the cluster."""
        return {"RAY_TMPDIR": self.near.folder, "RAY_AUTH_TOKEN": "only-for-this-test"}

    def run(self, host, *command):
        return subprocess.run(
            [*self.enter[host], *map(str, command)], check=True, capture_output=True, text=True
        ).stdout

    def start_node(self, host, is_head=False, has_gpu=False, env=None):
        """Starts a Ray node with one core, and a made-up GPU if it is to have one. `RayNode.wait` waits for it."""
        role = ["--head", "--include-dashboard=false"] if is_head else ["--address", ADDRESS]
        ray = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--node-ip-address", host, "--num-cpus", "1"]
        environment = clean_environment(self.environment | _NODE_VARIABLES | (env or {}))
        if has_gpu:
            ray += ["--num-gpus", "1"]
            environment["CUDA_VISIBLE_DEVICES"] = "7"  # Ray counts no more than this lists, and `make test` empties it
        node = RayNode([*self.enter[host], *ray, *role, *_NODE], environment)
        self._cleanup.callback(node.kill)
        return node

    def bytes_received(self, host):
        """All that has reached the host over the veth pair."""
        rows = map(str.split, self.run(host, "cat", "/proc/net/dev").splitlines())
        return next(int(row[1]) for row in rows if row[0] == "wire:")

    @contextlib.contextmanager
    def partitioned(self):
        """Drops every packet between the hosts, without a word to the sender: no packet fits the bucket."""
        ways = [(host, self.run(host, "ip", "route", "get", _OTHER[host]).split()[2]) for host in (NEAR, FAR)]
        for host, device in ways:
            bucket = ["tbf", "rate", "8bit", "burst", "10", "limit", "1"]
            self.run(host, "tc", "qdisc", "add", "dev", device, "root", *bucket)
        try:
            yield
        finally:
            for host, device in ways:
                self.run(host, "tc", "qdisc", "delete", "dev", device, "root")

    @contextlib.contextmanager
    def delayed(self, seconds):
        """Sends every packet over a line that takes so long each way. Not every kernel has netem."""
        command = [*self.enter[NEAR], sys.executable, "-m", __name__, str(seconds)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as line:
            assert line.stdout.readline(), "the slow line did not start"
            self.run(NEAR, "ip", "link", "set", "slow1", "netns", self._far_holder.pid)
            for host, device in (NEAR, "slow0"), (FAR, "slow1"):
                self.run(host, "sh", "-c", "echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
                self.run(host, "ip", "link", "set", device, "mtu", "65000", "up")
                self.run(host, "ip", "route", "add", _OTHER[host], "dev", device, "src", host)
            yield  # the devices, and their routes, go with the line's process

    @contextlib.contextmanager
    def on_far_host(self, path, replacement):
        """Has the far host alone see another file or folder at this path."""
        self.run(FAR, "mount", "--bind", replacement, path)
        try:
            yield
        finally:
            self.run(FAR, "umount", path)

    def _join_far_host(self):
        command = [*self.near.enter, "unshare", "--net", "--mount", "sh", "-c", "echo ready; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._far_holder = self._cleanup.enter_context(holder)
        if not holder.stdout.readline():
            raise OSError("unshare made no second network namespace.")
        entry = self.near.enter[4:]  # into the user namespace, if there is one
        self.enter = {NEAR: self.near.enter, FAR: ["nsenter", "-t", str(holder.pid), "-n", "-m", *entry]}
        self.run(NEAR, "ip", "link", "add", "name", "wire", "type", "veth", "peer", "name", "wire", "netns", holder.pid)
        for host in NEAR, FAR:
            self.run(host, "ip", "address", "add", f"{host}/24", "dev", "wire")
            self.run(host, "ip", "link", "set", "wire", "up")
            self.run(host, "ip", "link", "set", "lo", "up")


class RayNode:
    """One `ray start`, in a session of its own, by which all of its processes are known."""

    def __init__(self, command, environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._process = subprocess.Popen(command, env=environment, cwd="/", start_new_session=True, **pipes)

    def wait(self):
        lines = []
        for line in self._process.stdout:
            lines.append(line)
            if "Ray runtime started" in line:
                return self
        raise AssertionError(f"Ray did not start:\n{''.join(lines)}")

    def pids(self):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(int(folder.name)) == self._process.pid and is_running(folder.name):
                    found.append(int(folder.name))
        return found

    def kill(self):
        """Ends it as a power cut would."""
        if self._process.returncode is not None:
            return

        def all_have_ended():
            pids = self.pids()
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_until(all_have_ended, "the node's end")
        self._process.stdout.close()
        self._process.wait()


class LiveStages(LiveServer):
    """`octavo serve` on the near host, with its later stages on the cluster."""

    def __init__(self, hosts, model, flags, env=None):
        super().__init__(model, [*flags, "--ray-address", ADDRESS, "--port", 8000], hosts.environment | (env or {}))
        self._command = [*hosts.enter[NEAR], *self._command]
        self._socket_path = hosts.near.socket_path(8000)

    def __enter__(self):
        super().__enter__()
        transport = httpx.HTTPTransport(uds=self._socket_path)
        self.http = self._cleanup.enter_context(httpx.Client(base_url=self.url, timeout=PATIENCE, transport=transport))
        return self

    def stage_pids(self):
        """The process of each stage that was placed last. The first is the worker."""
        return list({event["stage"]: event["pid"] for event in self.events("stage_placed")}.values())


async def _be_slow_line(seconds):
    loop = asyncio.get_running_loop()
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]

    def deliver(target, packet):
        with contextlib.suppress(OSError):  # the device is not up yet
            os.write(target, packet)

    def hold_back(source, target):
        loop.call_later(seconds, deliver, target, os.read(source, 1 << 16))

    for number, end in enumerate(ends):
        fcntl.ioctl(end, _SET_INTERFACE, struct.pack("16sH22x", b"slow%d" % number, _TUN_WITHOUT_HEADERS))
        loop.add_reader(end, hold_back, end, ends[1 - number])
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_be_slow_line(float(sys.argv[1])))
