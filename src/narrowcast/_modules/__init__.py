"""torch models whose weights stay packed. Each module imports only from those listed after it.

| Module | Job |
|---|---|
| pretrained | `from_pretrained`: has transformers build a model from a checkpoint |
| weight_reading | a checkpoint's tensors, as transformers' loader takes them |
| loaded_tensor | a PackedTensor whose rows that loader may reorder |
| quantizing | `quantize_model` |
| save_guard | stops `save_pretrained` from writing a folder that nothing loads |
| packing | turns a module into one that holds a parameter packed |
| layers | `Linear`, and the embedding |
| holder | keeps codes and scales among a module's buffers |
| products | the products that a PackedTensor takes without decoding |
| rearranging | the transposes, joins and cuts that leave a PackedTensor packed |
| packed_tensor | the tensor that model code finds where the wide weight was |
| matrices | computing with one packed matrix |
"""

# Importing these two registers their handlers.
from narrowcast._modules import products as products
from narrowcast._modules import rearranging as rearranging
