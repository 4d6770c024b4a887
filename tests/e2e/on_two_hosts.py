"""Runs shell commands, such as benchmarks, on one of two hosts that are the nodes of a Ray cluster.

python -m tests.e2e.on_two_hosts [--delay SECONDS] COMMAND [COMMAND ...]

The cluster's address is in $ADDRESS. Each node has one core.
"""

import argparse
import contextlib
import subprocess
import sys

from tests.e2e.live import clean_environment
from tests.e2e.two_hosts import ADDRESS, FAR, NEAR, TwoHosts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay", type=float, metavar="SECONDS", help="For each packet, each way.")
    parser.add_argument("commands", nargs="+", metavar="COMMAND")
    args = parser.parse_args()
    with TwoHosts() as hosts:
        if hosts.unavailable:
            sys.exit(f"No network namespaces can be made: {hosts.unavailable}")
        for node in [hosts.start_node(NEAR, is_head=True), hosts.start_node(FAR)]:
            node.wait()
        environment = clean_environment(hosts.environment | {"ADDRESS": ADDRESS})
        with hosts.delayed(args.delay) if args.delay else contextlib.nullcontext():
            for command in args.commands:
                if status := subprocess.run([*hosts.enter[NEAR], "sh", "-c", command], env=environment).returncode:
                    sys.exit(status)


if __name__ == "__main__":
    main()
