"""The public Python interface of whichever narrowcast is imported, as data that JSON can hold."""

import importlib
import inspect

import narrowcast as nc
from tests.promises import samples


def _public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def signature(function):
    """A parameter that can be given by position is described with its position."""
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = parameter.kind.description
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            kind += f" {position}"
        if parameter.default is not parameter.empty:
            kind += f", default {parameter.default!r}"
        parameters[parameter.name] = kind
    return parameters


def _kernel_and_traced_value():
    seen = []

    @nc.kernel
    def identity(x):
        seen.append(x)
        return x

    identity(samples.VALUES)
    return identity, seen[0]


def signatures():
    functions = {name: getattr(nc, name) for name in nc.__all__ if callable(getattr(nc, name))}
    # These take whatever Python's own exceptions do, and have no signature.
    del functions["BackendError"], functions["CheckpointError"]
    kernel, traced = _kernel_and_traced_value()
    functions |= {f"kernel.{name}": getattr(kernel, name) for name in ("ir", "source")}
    functions |= {f"traced.{name}": getattr(traced, name) for name in ("to", "view", "select", "minimum", "maximum")}
    return {name: signature(function) for name, function in functions.items()}


def classes():
    """For an instance of each class: its attributes, and the public and built-in classes that it is an instance of."""
    instances = {
        "FloatFormat": nc.get_format("e4m3"),
        "IntFormat": nc.get_format("int4"),
        "Format": nc.get_format("e8m0"),
        "Scheme": nc.get_scheme("nvfp4"),
        "Quantized": nc.quantize(samples.VALUES, "nvfp4"),
        "Stochastic": samples.stochastic(nc),
    } | {type(error).__name__: error for error in samples.errors()}
    bases = {name: getattr(nc, name) for name in instances} | {"ValueError": ValueError, "RuntimeError": RuntimeError}
    return {
        name: {
            "attributes": [attribute for attribute in _public(instance) if not hasattr(Exception, attribute)],
            "is a": [base for base in bases if isinstance(instance, bases[base])],
        }
        for name, instance in instances.items()
    }


def fields(record):
    """A format's or a scheme's attributes. Unlike `==`, this sees the names."""
    described = {}
    for name in _public(record):
        value = getattr(record, name)
        if isinstance(value, nc.Format):
            described[name] = fields(value)
        elif not callable(value):
            described[name] = repr(value)
    return described


def describe():
    return {
        "names": list(nc.__all__),
        "signatures": signatures(),
        "classes": classes(),
        "FORMATS": {name: fields(format) for name, format in nc.FORMATS.items()},
        "SCHEMES": {name: fields(scheme) for name, scheme in nc.SCHEMES.items()},
    }


def describe_torch():
    import torch
    from torch.utils import _pytree as pytree

    module = importlib.import_module("narrowcast.torch")
    operators = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("narrowcast::"))
    trees = {}
    for name, q in samples.quantized(nc, torch.from_numpy(samples.VALUES)).items():
        leaves, structure = pytree.tree_flatten_with_path(q)
        paths = " ".join(pytree.keystr(path) for path, _ in leaves)
        trees[name] = {"leaves": paths, "serialized": pytree.treespec_dumps(structure)}
    return {
        "names": _public(module),
        "schemas": {name: str(torch._C._get_schema(name, "")) for name in operators},
        "pytrees": trees,
    }
