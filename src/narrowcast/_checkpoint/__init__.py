"""Whole checkpoints: reading, writing and converting them. Each package imports only from those listed after it.

    convert      planning a conversion, and running it
    destination  putting the output in DST, safely
    runtimes     what each runtime loads
    gguf         what a GGUF file's tensors and metadata mean, and the families that go to and from it
    layouts      how each tool names and describes the parts of a scaled tensor
    models       what each tensor of a model is, and the table of architectures
    sources      finding a model's files: in a folder, in a pipeline, or on the Hub
    tensors      a tensor's values, read and written a window at a time
    containers   file formats, such as safetensors and GGUF
    vocabulary   tokenizers, to and from GGUF's metadata
    disk         what any file needs: stamps, flushing, permissions, and limits on JSON

The modules beside them are the other public calls.
"""
