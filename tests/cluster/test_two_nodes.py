import os
import re
import shutil
import subprocess
import sys
import tempfile
from ipaddress import ip_address
from pathlib import Path

import pytest

from tests.cluster import PATIENT

# A network with nothing but loopback, and processes that all end with the first.
SEALED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def can_seal():
    return all(map(shutil.which, ["unshare", "ip", "strace"])) and subprocess.run([*SEALED, "true"]).returncode == 0


@pytest.mark.slow
def test_two_nodes_with_no_shared_folder_and_no_outside_address(tmp_path):
    if not can_seal():
        pytest.skip("needs Linux namespaces, ip and strace, to make sure that nothing leaves this machine")
    trace = tmp_path / "trace"
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", "connect,sendto,sendmsg,sendmmsg", "-o", trace]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        subprocess.run(
            [*traced, *SEALED, sys.executable, "-m", "tests.cluster.two_nodes", tmp_path],
            cwd=Path(__file__).parents[2],
            env={**os.environ, **PATIENT, "RAY_TMPDIR": short, "RAY_AUTH_MODE": "disabled"},
            check=True,
        )
    tried = re.findall(r'htons\((\d+)\).*?inet_(?:addr|pton)\([^"]*"([^"]+)"', trace.read_text())
    hosts = {ip_address(host.removeprefix("::ffff:")) for _, host in tried}
    assert {ip_address("127.0.0.1"), ip_address("127.0.0.2")} <= hosts
    assert all(host.is_loopback for host in hosts), hosts
    assert "53" not in dict(tried)  # A resolver on this machine would pass a question on.
