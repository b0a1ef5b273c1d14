"""The scales for NVFP4 activations, from the largest inputs that calibration saw."""

from collections.abc import Iterator

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.convert.assignment import Assignment
from narrowcast._checkpoint.convert.transfer import Transfer, tensor_scales
from narrowcast._checkpoint.gguf.storage import ComputedStorage
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._checkpoint.models.model import module_of
from narrowcast._checkpoint.tensors.storage import plain
from narrowcast._checkpoint.tensors.tensor import whole
from narrowcast._spec.formats import FLOAT32


def measured_scales(assignment: Assignment, layout: WritableLayout) -> Iterator[Transfer]:
    """A transfer for the scale of each module that has new codes and static activations."""
    largest_inputs, groups = assignment.recipe.request.findings.largest_inputs, assignment.outcome.group_of
    for transfer in assignment.transfers:
        name, pieces = transfer.source.name, transfer.output.pieces
        if name not in largest_inputs or name not in groups or groups[name].activations.kind != "static":
            continue
        scheme, maxima = groups[name].scheme, largest_inputs[name]
        for index, piece in enumerate(pieces):
            # An expert that is cut into gate and up has one input for both.
            largest = maxima[index * len(maxima) // len(pieces)]
            scale_name, divides = layout.input_scale(module_of(piece.name), scheme)
            _, scale = tensor_scales(largest, scheme, divides)
            # Its path puts it in the weight's shard.
            entry = Entry(scale_name, FLOAT32.name, layout.scalar_shape, transfer.source.pieces[0].data.path)
            source = ComputedStorage(scale_name, entry.shape, FLOAT32, None, {"data": entry}, numbers=(float(scale),))
            yield Transfer("measure", whole(source), whole(plain(Entry(scale_name, entry.dtype, entry.shape))))
