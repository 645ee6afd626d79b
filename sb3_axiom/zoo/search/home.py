"""The files of the command that started the jobs, as seen from nodes that may not share its disk."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_axiom.files import PathLike
from sb3_axiom.zoo.search.cluster import live_nodes, on_node
from sb3_axiom.zoo.search.guard import import_ray

if TYPE_CHECKING:  # The actor imports this module, and should not wait for torch.
    from sb3_axiom.zoo.config.experiment import Experiment


class Home:
    """Reaches some folders from any node, through an actor on one that shares them. Hand it to the jobs."""

    def __init__(self, folders: Iterable[PathLike]) -> None:
        self._sharing = _nodes_that_share(folders)
        self._actor = import_ray().remote(**on_node(self._sharing[0]))(_Caller).remote()

    @property
    def is_here(self) -> bool:
        """Whether the node that this job runs on shares the folders."""
        return import_ray().get_runtime_context().get_node_id() in self._sharing

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)``, where the folders are. The calls of all jobs take turns."""
        ray = import_ray()
        try:
            return ray.get(self._actor.call.remote(function, *args))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None


class _Caller:
    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def check_reach(experiments: Iterable["Experiment"], folders: Iterable[PathLike]) -> None:
    """Refuse what cannot travel: ``folders`` that no node shares, and inputs and TensorBoard logs that any node lacks."""
    _nodes_that_share(folders)
    experiments, nodes = list(experiments), live_nodes()
    for folder in {each.tensorboard_log for each in experiments if each.tensorboard_log}:
        if len(_nodes_that_share([folder])) < len(nodes):
            raise ValueError(f"not every node of the cluster shares {folder}; give -tb a folder that all do")
    settings: list[Any] = [[each.config, each.eval_env_kwargs, each.trained_agent] for each in experiments]
    for agent in (Path(each.trained_agent) for each in experiments if each.trained_agent):
        beside = agent if agent.is_dir() else agent.parent  # Without these it would train on, but differently.
        settings.append([str(beside / "replay_buffer.pkl"), str(beside / "vecnormalize.pkl")])
    for node, paths in zip(nodes, _missing(nodes, sorted(set(_paths_in(settings)))), strict=True):
        if paths:
            where = node["NodeManagerAddress"]
            raise ValueError(f"the node at {where} has no {paths[0]}; copy it to that path on every node, or share it")


def _paths_in(value: Any) -> Iterator[str]:
    """What a config names on this machine. Reading a config has made the paths of its demonstrations absolute."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and os.path.isabs(value) and os.path.exists(value):
        yield value


def _nodes_that_share(folders: Iterable[PathLike]) -> list[str]:
    """Their ids, the head's first. A new file tells a shared folder from another of the same name."""
    paths = {Path(folder).resolve() for folder in folders}
    existing = {next(each for each in (path, *path.parents) if each.is_dir()) for path in paths}
    with ExitStack() as stack:
        marks = [stack.enter_context(tempfile.NamedTemporaryFile(dir=each, prefix=".")).name for each in existing]
        nodes = live_nodes()
        sharing = [node["NodeID"] for node, lacks in zip(nodes, _missing(nodes, marks), strict=True) if not lacks]
    if not sharing:
        raise ValueError(f"no node of the cluster shares {min(paths)}; run this command on one of its nodes")
    return sharing


def _missing(nodes: list[dict[str, Any]], paths: list[str]) -> list[list[str]]:
    """For each node, those of the paths that it lacks."""
    ray = import_ray()
    task = ray.remote(lambda: [path for path in paths if not os.path.exists(path)])
    return ray.get([task.options(**on_node(node["NodeID"])).remote() for node in nodes])
