"""What quantizing costs in KL: by scheme and rule, with calibration, and in llama.cpp."""
