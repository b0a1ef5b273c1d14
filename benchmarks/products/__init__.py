"""The benchmarks of `nc.linear`: python -m benchmarks.products --help"""
