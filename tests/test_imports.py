from graphlib import TopologicalSorter
from importlib import import_module

import grimp
import pytest

from sb3_axiom import moved


def test_no_modules_import_one_another_in_a_circle():
    """Imports under ``TYPE_CHECKING`` count. The package's own names are the exception: it imports them at their first use."""
    graph = grimp.build_graph("sb3_axiom", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"sb3_axiom"}}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules)


@pytest.mark.parametrize(("old", "new"), moved.NAMES.items())
def test_a_moved_name_is_the_new_one(old, new):
    def find(path):
        module, _, name = path.rpartition(".")
        return getattr(import_module(f"sb3_axiom.{module}"), name)

    assert find(old) is find(new)


@pytest.mark.parametrize(("old", "new"), moved.MODULES.items())
def test_a_moved_module_has_the_new_ones_names(old, new):
    old, new = import_module(f"sb3_axiom.{old}"), import_module(f"sb3_axiom.{new}")
    own = [name for name, value in vars(new).items() if getattr(value, "__module__", None) == new.__name__]
    assert own and all(getattr(old, name) is getattr(new, name) for name in own)
