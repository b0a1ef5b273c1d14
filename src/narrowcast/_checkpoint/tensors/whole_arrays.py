"""Reading all of a scaled storage at once, for those who keep it in memory."""

import numpy as np

from narrowcast._arrays.tagged import tagged_dtype
from narrowcast._checkpoint.containers.reading import Array, read_whole
from narrowcast._checkpoint.tensors.storage import PartArrays, Storage
from narrowcast._checkpoint.tensors.windows import areas
from narrowcast._spec.parts import parts_of


def whole_values(storage: Storage) -> Array:
    """In float32."""
    return np.stack([storage.values(area) for area in areas(storage.grid)]).reshape(storage.shape)


def whole_parts(storage: Storage) -> PartArrays:
    """The arrays of a Quantized that holds the storage. Raises CheckpointError if none can."""
    scheme = storage.scheme
    assert scheme
    matrices = [storage.read_parts(matrix) for matrix in areas(storage.grid)]
    arrays = {}
    for part in parts_of(scheme):
        shape, entry = part.shape(scheme, storage.shape), storage.parts.get(part.name)
        if shape == () and entry and entry.size > 1:
            raise storage.data.fault("has a scale for each expert, unlike a Quantized: use nc.convert")
        if not matrices:
            # It has no values, yet a scale for the whole of it may be there.
            array = read_whole(entry) if entry and 0 not in shape else np.empty(0, np.uint8)
        elif shape == () or len(matrices) == 1:
            array = matrices[0][part.name]
        else:
            array = np.concatenate([matrix.pop(part.name) for matrix in matrices])
        arrays[part.name] = np.ascontiguousarray(array).reshape(-1).view(tagged_dtype(part.dtype)).reshape(shape)
    if scheme.two_level and storage.divides:
        arrays["tensor_scale"] = np.asarray(np.float32(1) / arrays["tensor_scale"])
    return arrays
