"""No module of the package imports itself by any route. `lint-imports` checks the order of the packages."""

import graphlib

import pytest


def test_there_is_no_import_circle():
    """This counts imports inside functions, those for typing, and those of each package's `__init__`."""
    graph = pytest.importorskip("grimp").build_graph("narrowcast", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "narrowcast._backends.cuda.backend" in imports["narrowcast._backends.selection"], "inside a function"
    assert "narrowcast._api.blocks" in imports["narrowcast"], "for typing"
    # On a circle, this raises an error that lists its modules.
    graphlib.TopologicalSorter(imports).prepare()
