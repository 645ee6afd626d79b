"""Connecting to Ray, or starting it on this machine alone."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

LOCAL = "local"
# With clusters switched off, as on macOS and Windows, Ray binds to the loopback address. Otherwise it replaces even
# an explicit 127.0.0.1 by the outward one, which it finds with a socket aimed at a public DNS server.
_LOCAL_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise ImportError('this needs Ray: pip install "sb3-axiom[ray]"') from None
    return ray


@contextmanager
def cluster(address: str = LOCAL, num_cpus: int | None = None) -> Iterator[None]:
    """Be connected to Ray inside the block. A connection that is already there is used and left open.

    :param address: A running cluster's address, "auto", or "local" to start one on 127.0.0.1 that reports to no one.
    :param num_cpus: How many jobs a local cluster runs at once (default: one for each core).
    """
    if "ray" in sys.modules and import_ray().is_initialized():
        yield
        return
    with ExitStack() as stack:
        if address == LOCAL:
            stack.enter_context(mock.patch.dict(os.environ, _LOCAL_SETTINGS))
            ray = import_ray()
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Even with the dashboard and usage statistics off, this process would query the clouds' metadata addresses.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(LOCAL, num_cpus=num_cpus, include_dashboard=False, logging_level="error")
        else:
            ray = import_ray()
            ray.init(address, logging_level="error")
        stack.callback(ray.shutdown)
        yield


def cluster_for(needed: bool, address: str | None) -> AbstractContextManager[None]:
    """A connection to Ray if one is needed, by default to a local cluster."""
    if address and not needed:
        raise ValueError("this command uses --ray only with --vec-env ray; to spread runs over a cluster, use sweep")
    return cluster(address or LOCAL) if needed else nullcontext()
