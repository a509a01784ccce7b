"""Kills runs at seeded moments, resumes them, and compares their weights with an undisturbed run's."""

import argparse
import sys
import tempfile
from pathlib import Path

from reference.fault_trials import run_trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run_trials(range(parser.parse_args().trials), Path(folder))
    for (doing, is_same), count in sorted(outcomes.items()):
        print(f"{count:3} killed while {doing}: {'the same bits' if is_same else 'DIFFERENT'}")
    return 0 if all(is_same for _, is_same in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
