"""The guard for a user's own training script."""

import warnings
from pathlib import Path
from typing import Any

from headroom._explain import explain_refusal
from headroom._program import Flag
from headroom.errors import JobRefusedError
from headroom.results import Check


def guard(trainer: Any, *, record: bool = True, **flags: Flag) -> Check:
    """Checks a Trainer, or one of TRL's, before `trainer.train()`, and raises JobRefusedError if it will not fit.

    Keywords are the flags of `check`, and override what is read. A verdict of `unknown` is a warning.
    With `record`, the run writes its measured peaks to headroom-peaks.json in its output folder.
    """
    from headroom._live.files import config_of
    from headroom._live.judge import judge
    from headroom._live.recorder import PeakRecorder

    answer = judge(trainer, flags)
    if answer.verdict == "unknown":
        warnings.warn(explain_refusal(answer), stacklevel=2)
    elif answer.verdict not in {"fits", "tight"}:
        raise JobRefusedError(explain_refusal(answer), answer)
    trainer.remove_callback(PeakRecorder)
    if record:
        file = Path(trainer.args.output_dir, "headroom-peaks.json")
        trainer.add_callback(PeakRecorder(file, answer, config_of(trainer)))
    return answer
