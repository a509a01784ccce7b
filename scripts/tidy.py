"""Runs clang-tidy on every C++ source of a build, skipping those that passed before with the very same inputs.

The sources that are compiled as one batch are read as one too. They are joined rather than included, since some checks
look only at the main file.

Usage: tidy.py CLANG_TIDY BUILD_FOLDER CACHE_FOLDER
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@functools.cache
def file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def inputs_digest(tool: str, build: Path, entry: dict[str, str]) -> str:
    """Covers the tool, its settings, the flags, and every file that the compiler read."""
    words = entry["command"].split()
    listing = output_of("ninja", "-C", build, "-t", "deps", words[words.index("-o") + 1]).splitlines()
    if not listing[0].endswith("(VALID)"):
        sys.exit(f"{entry['file']} is not built; run scripts/test first")
    settings = output_of(tool, "--version") + (ROOT / ".clang-tidy").read_text()
    digest = hashlib.sha256((settings + entry["command"].replace(str(ROOT), "")).encode())
    for line in filter(None, listing[1:]):
        digest.update(file_digest(build / line.strip()))
    return digest.hexdigest()


def sources_of(entry: dict[str, str], build: Path) -> list[Path]:
    """A batch's sources, or the file itself, or nothing for a generated one."""
    file = Path(entry["file"])
    if file.parent.name == "Unity":
        return [Path(name) for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)]
    return [] if build in file.parents else [file]


def passes(tool: str, build: Path, cache: Path, entry: dict[str, str]) -> bool:
    mark = cache / inputs_digest(tool, build, entry)
    if mark.exists():
        return True
    lines = [
        (f"{source}:{number}", line)
        for source in sources_of(entry, build)
        for number, line in enumerate(source.read_text().split("\n"), 1)
    ]
    joined = build / "tidy" / f"{mark.name}.cpp"
    joined.parent.mkdir(exist_ok=True)
    joined.write_text("\n".join(line for _, line in lines))
    words = shlex.split(entry["command"])
    flags = [*words[1 : words.index("-o")], f"-iquote{sources_of(entry, build)[0].parent}"]
    command = [tool, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(joined), "--", *flags]
    done = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True, check=False)
    joined.unlink()
    if done.returncode == 0:
        mark.touch()
    else:
        place = rf"{re.escape(str(joined))}:(\d+)"
        print(re.sub(place, lambda found: lines[int(found[1]) - 1][0], done.stdout or done.stderr), flush=True)
    return done.returncode == 0


def main() -> int:
    tool, build, cache = sys.argv[1], Path(sys.argv[2]).resolve(), Path(sys.argv[3])
    cache.mkdir(parents=True, exist_ok=True)
    entries = [entry for entry in json.loads((build / "compile_commands.json").read_text()) if sources_of(entry, build)]
    entries.sort(key=lambda entry: len(sources_of(entry, build)), reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(functools.partial(passes, tool, build, cache), entries))
    sources = sum(len(sources_of(entry, build)) for entry in entries)
    print(f"{sum(results)} of {len(results)} batches are clean; they hold {sources} sources")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
