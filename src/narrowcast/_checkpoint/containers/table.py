"""The table of containers. A new container is one module, and one item in CONTAINERS."""

from narrowcast._checkpoint.containers.base import Container
from narrowcast._checkpoint.containers.gguf import GGUF
from narrowcast._checkpoint.containers.safetensors import Safetensors
from narrowcast._spec.formats import FORMATS, Format

DEFAULT_CONTAINER: Container = Safetensors()
"""For the shards of a model folder, and for any file whose name and first bytes show no other container."""

# A file belongs to the first that recognises it, so one with no signature comes last.
CONTAINERS: list[Container] = [GGUF, DEFAULT_CONTAINER]


def container_by_suffix(file_name: str) -> Container | None:
    return next((container for container in CONTAINERS if file_name.endswith(container.suffix)), None)


def container_names() -> str:
    """Of those that hold layouts, for messages."""
    return " or ".join(container.name for container in CONTAINERS if container.holds_layouts)


def storable_formats() -> list[Format]:
    """The formats for which some container has a dtype."""
    containers = (container for container in CONTAINERS if container.holds_layouts)
    dtypes = dict.fromkeys(dtype for container in containers for dtype in container.dtype_labels)
    return [FORMATS[dtype] for dtype in dtypes if dtype in FORMATS]
