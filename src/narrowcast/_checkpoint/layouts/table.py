"""The table of layouts. A new layout is one module, and one line in LAYOUTS."""

from narrowcast._checkpoint.layouts.awq import Awq
from narrowcast._checkpoint.layouts.base import Layout, WritableLayout
from narrowcast._checkpoint.layouts.bitsandbytes import BitsAndBytes
from narrowcast._checkpoint.layouts.comfyui import ComfyUI
from narrowcast._checkpoint.layouts.compressed_tensors import CompressedTensors
from narrowcast._checkpoint.layouts.deepseek import DeepSeek
from narrowcast._checkpoint.layouts.gpt_oss import GptOss
from narrowcast._checkpoint.layouts.gptq import Gptq
from narrowcast._checkpoint.layouts.mistral import Mistral
from narrowcast._checkpoint.layouts.mlx import Mlx
from narrowcast._checkpoint.layouts.modelopt import ModelOpt
from narrowcast._checkpoint.layouts.native import Native

# A file with no config belongs to the first that recognises its tensors, so the vaguest names come last.
LAYOUTS: tuple[Layout, ...] = (
    Native(),
    Mlx(),
    Gptq(),
    Awq(),
    BitsAndBytes(),
    ComfyUI(),
    GptOss(),
    DeepSeek(),
    Mistral(),
    ModelOpt(),
    CompressedTensors(),
)

WRITABLE = {layout.name: layout for layout in reversed(LAYOUTS) if isinstance(layout, WritableLayout)}
"""In the reverse order, so the default for a scheme is the last of LAYOUTS that can hold it, and may be one."""
