"""One node of a cluster on loopback. It prints the cluster's address when it is up, and runs until its input closes.

With no arguments it is the head, which has no CPU to give. With the head's address and a folder, it is a node that
has one CPU, a pretended GPU, and an empty folder of its own in that one's place.
"""

import subprocess
import sys

from sb3_axiom.zoo.search.guard import loopback_only

HEAD, FAR = "127.0.0.1", "127.0.0.2"


def main(address=None, hidden=None):
    options = {"node_ip_address": HEAD, "num_cpus": 0, "num_gpus": 0}
    if address:
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", hidden], check=True)
        options = {"node_ip_address": FAR, "num_cpus": 1, "num_gpus": 1, "gcs_address": address}
    with loopback_only():
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0}
        settings = RayParams(object_store_memory=10**8, include_dashboard=False, **ports, **options)
        print(Node(settings, head=not address).gcs_address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
