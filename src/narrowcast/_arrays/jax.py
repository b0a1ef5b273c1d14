"""JAX. Its arrays never change, so a result is written before anyone else can see it."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from narrowcast._arrays import numpy
from narrowcast._arrays.library import Adopted, Adopter, Array, Library, Shape, Strip
from narrowcast._backends.device import Device
from narrowcast._backends.selection import DEVICE_KINDS
from narrowcast._errors import BackendError
from narrowcast._spec.dtypes import numpy_dtype
from narrowcast._spec.formats import FORMATS

_ALIGNMENT = 64
"""XLA takes a host buffer without a copy only if it is aligned so."""


def _check_enabled(dtype: Any) -> None:
    # JAX would narrow the result without a word.
    if dtype.itemsize == 8 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"the result is {dtype}, which JAX has switched off: set jax_enable_x64, or use float32")


def _refuse_out() -> NoReturn:
    raise ValueError("out cannot be used with JAX arrays, which never change: leave it out and use the result")


class HostLibrary(numpy.NumpyLibrary):
    """Works on NumPy views of JAX's buffers."""

    name = "JAX"
    converts_results = True

    def __init__(self, jax_device: Any) -> None:
        self._jax_device = jax_device

    def __repr__(self) -> str:
        return f"JAX array on {self._jax_device}"

    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        size = math.prod(shape) * dtype.itemsize

        def allocate() -> Array:
            _check_enabled(dtype)
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            return np.ndarray(shape, dtype, memory, -self.address(memory) % _ALIGNMENT)

        return allocate

    def claim(self, out: Array) -> None:
        _refuse_out()

    def deliver(self, result: Array) -> Array:
        return jax.device_put(result, self._jax_device)

    def adopt(self, array: Array) -> Array:
        return np.asarray(array, order="C")


class DeviceLibrary(Library):
    """Works on the buffers themselves. JAX shows no stream, so this waits for each array and each launch."""

    name = "JAX"
    has_slices = False

    def __init__(self, jax_device: Any, device: Device) -> None:
        self._jax_device, self.device = jax_device, device

    def address(self, array: Array) -> int:
        return int(array.block_until_ready().unsafe_buffer_pointer())

    def dtype(self, name: str) -> Any:
        # XLA packs these several to a byte.
        return None if name in FORMATS and FORMATS[name].bits < 8 else numpy_dtype(name)

    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        return functools.partial(self.full, shape, 0, dtype)

    def full(self, shape: Shape, value: float, dtype: Any) -> Array:
        _check_enabled(dtype)
        # Under `jax.jit`, a call on a concrete array must still get concrete ones.
        with jax.ensure_compile_time_eval(), jax.default_device(self._jax_device):
            return jax.device_put(jnp.full(shape, np.array(value, dtype)), self._jax_device)

    def copy(self, array: Array) -> Array:
        return array

    def padded(self, array: Array, shape: Shape) -> Array:
        return jnp.pad(array, [(0, length - held) for length, held in zip(shape, array.shape, strict=True)])

    def permute(self, array: Array, axes: Shape) -> Array:
        return array.transpose(axes)

    def multiply(self, x: Array, strips: Iterable[Strip], bias: Array | None, out: Array) -> Array:
        with jax.ensure_compile_time_eval():
            # By default JAX would round float32 operands to 11 bits.
            sums = jnp.hstack([jnp.matmul(x, values.T, precision="highest") for _, values, _ in strips])
            return sums if bias is None else sums + bias

    def read(self, array: Array, start: int, size: int) -> bytes:
        first, skipped = divmod(start, array.itemsize)
        with jax.ensure_compile_time_eval():
            return np.asarray(array.reshape(-1)[first : first + size]).tobytes()[skipped : skipped + size]

    def to_host(self, array: Array) -> Array:
        return np.asarray(array)

    def claim(self, out: Array) -> None:
        _refuse_out()

    def byte_strides(self, array: Array) -> Shape:
        return tuple(array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))

    def adopt(self, array: Array) -> Array:
        if self.dtype(array.dtype.name) is None:
            raise TypeError(f"on a GPU, JAX packs {array.dtype} in a way of its own: pass uint8 codes, or wider values")
        if array.ndim > 1 and array.size and array.format.layout.major_to_minor != tuple(range(array.ndim)):
            with jax.ensure_compile_time_eval():
                return array.reshape(-1).reshape(array.shape)
        return array


@functools.cache
def _library(jax_device: Any) -> HostLibrary | DeviceLibrary:
    if jax_device.platform == "cpu":
        return HostLibrary(jax_device)
    # JAX calls the platform "gpu" whoever made it. Its version names the toolkit.
    version = jax_device.client.platform_version.lower()
    kinds = [kind for kind in DEVICE_KINDS if kind != "cpu" and kind in version]
    if not kinds:
        raise BackendError(f"JAX arrays on {jax_device} have no back end: call jax.device_get first")
    return DeviceLibrary(jax_device, Device(kinds[0], jax_device.local_hardware_id))


def adopt(array: Array) -> Adopted:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            "a JAX tracer has no values to convert: make the call outside jit, grad and vmap, or in jax.pure_callback"
        )
    device, *others = array.devices()
    if others:
        raise ValueError(
            "a JAX array must lie on one device: convert the .data of each of its addressable_shards, "
            "or gather it with jax.device_put"
        )
    library = _library(device)
    return library, library.adopt(array), None


def adopter(kind: type) -> Adopter:
    return adopt


def find_device(device: Any) -> Any:
    """A name is a platform, such as "cpu" or "cuda", and may end in an index, as "cuda:1" does."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f"device must be a jax.Device, or a name such as 'cpu' or 'cuda:0', not {device!r}")
    platform, _, index = device.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"JAX has no device {device!r}: {error}") from None


def move(array: Array, device: Any) -> Array:
    return jax.device_put(array, device)


def from_numpy(array: Array, device: Any) -> Array:
    array = numpy.from_numpy(array)
    _check_enabled(array.dtype)
    return jax.device_put(array, device)
