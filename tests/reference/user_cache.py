"""The folder where scripts/common.sh keeps environments, for the benchmarks that keep something there too."""

import os
from pathlib import Path


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HEADROOM_CACHE") or user_cache / "headroom")
