"""What the tensors and the metadata of a GGUF file mean, to llama.cpp and beside a Hugging Face model.

The file format itself is in `containers/gguf.py`, and a conversion to it is planned in `convert/gguf_job.py`.
"""
