"""Runs the tracer in the test's own process, which has already spent the seconds that importing transformers takes."""

import gc
import json

from tracer.main import outcome_of


def with_trace(folder, config):
    """Writes the config, and returns an environment whose Python only prints the trace."""
    (folder / "config.json").write_text(json.dumps(config))
    gc.disable()
    try:
        outcome = outcome_of(config, [])
    finally:
        gc.enable()
    assert "why_not" not in outcome, outcome["why_not"]
    (folder / "trace.json").write_text(json.dumps(outcome | {"library_paths": []}))
    python = folder / "python"
    python.write_text(f"#!/bin/sh\nexec cat '{folder / 'trace.json'}'\n")
    python.chmod(0o755)
    return {"HEADROOM_PYTHON": str(python), "HEADROOM_CACHE": str(folder / "cache")}
