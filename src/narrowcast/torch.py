"""torch models whose weights stay packed.

Importing this also registers `torch.ops.narrowcast` before any call has: do so ahead of `torch.export.load` or
`torch.load`.
"""

from narrowcast import _torch as _torch
from narrowcast._modules.layers import Linear
from narrowcast._modules.pretrained import from_pretrained
from narrowcast._modules.quantizing import quantize_model

__all__ = ["Linear", "from_pretrained", "quantize_model"]
