"""What the tests of torch's compiler and of its export share."""

import io

import pytest

from tests.api.harness import BACKENDS, only

torch = pytest.importorskip("torch")
DEVICES = only("cpu-torch", "cuda")
HOST = BACKENDS["cpu-torch"]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compile_counting(function, **options):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    return torch.compile(function, fullgraph=True, backend=backend, **options), graphs


def export_for_any_rows(function, example, strict):
    """The program, as it is after saving and loading."""
    rows = {0: torch.export.Dim("rows", max=4096)}
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Module(function), (example,), dynamic_shapes=[rows], strict=strict), saved)
    return torch.export.load(saved).module()


def addresses(tree):
    leaves = torch.utils._pytree.tree_leaves(tree)
    return {leaf.data_ptr() for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_meta}


def watch_addresses(monkeypatch, owner, name):
    """The addresses of the tensors that the function `owner.name` is given from now on. Our own copies fail."""
    from narrowcast._arrays.torch import TorchLibrary

    seen, function = set(), getattr(owner, name)

    def watching(*arguments):
        seen.update(addresses(arguments))
        return function(*arguments)

    monkeypatch.setattr(owner, name, watching)
    monkeypatch.setattr(TorchLibrary, "copy", lambda *_: pytest.fail("a view was copied"))
    return seen
