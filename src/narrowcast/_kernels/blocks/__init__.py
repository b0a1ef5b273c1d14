"""Work on blocks of values that share a scale.

A block that fits in cache is one tile, or shares one with its neighbours, and `Quantize` reads it twice. For larger
blocks `Largest` runs first, and `Quantize` looks their maxima up.
"""
