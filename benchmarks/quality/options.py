"""The command-line options that the benchmarks of one model share."""

import argparse
from pathlib import Path


def model_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prose", type=Path, required=True, help="WikiText-2's validation text")
    parser.add_argument("--folder", type=Path, required=True, help="for the models, which a rerun uses again")
    parser.add_argument("--json", type=Path, required=True)
    return parser
