"""Prints predicted beside measured memory over a seeded sweep of shapes and strategies."""

import argparse

from reference.random_jobs import sweep

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=150)
    raise SystemExit(0 if sweep("cpu", parser.parse_args().cases, most_ranks=4) else 1)
