"""Disturbs runs at seeded moments, and checks that none loses training or reports a false success."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from reference.fault_trials import FAULTS, run_trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trials = run_trials(range(options.first_seed, options.first_seed + options.trials), Path(folder))
    for fault in FAULTS:
        statuses = Counter(trial.status for trial in trials if trial.fault == fault)
        print(f"{fault:30}", ", ".join(f"{count} with status {status}" for status, count in sorted(statuses.items())))
    print("Moments:", ", ".join(f"{count} at {moment}" for moment, count in Counter(t.moment for t in trials).items()))
    failed = [trial for trial in trials if trial.problems]
    for trial in failed:
        print(f"FAILED: seed {trial.seed}, {trial.fault} at {trial.moment}: {'; '.join(trial.problems)}")
    print(f"{len(trials) - len(failed)} of {len(trials)} trials gave an undisturbed run's bits, and no false success")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
