"""What llama.cpp loads."""

from narrowcast._checkpoint.runtimes.records import Runtime, fails

LLAMA_CPP = Runtime(
    name="llama.cpp",
    title="llama.cpp",
    otherwise=fails("it reads only GGUF, which narrowcast does not write"),
    no_writer="give the output of --to bf16 to its convert_hf_to_gguf.py",
)
