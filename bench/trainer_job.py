"""Runs one real Trainer job, and prints the memory that it took as JSON."""

import argparse
import json
from pathlib import Path

from reference.trainer_flags import add_job_flags, job_from
from reference.trainer_job import JobError, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_job_flags(parser)
    parser.add_argument("--dump", type=Path, help="a folder for every CPU event, and for what is alive at each peak")
    arguments = parser.parse_args()
    try:
        job = job_from(arguments)
    except ValueError as error:
        parser.error(str(error))
    if not job.config_path.is_file():
        parser.error(f"--model: {job.model} is neither a preset, a config.json nor its folder")
    try:
        print(json.dumps(measure(job, dump_folder=arguments.dump)))
    except JobError as error:
        parser.exit(3, f"{error}\n")


if __name__ == "__main__":
    main()
