"""Takes the path of a config, and prints one line of JSON: its trace, or why there is none."""

import gc
import importlib.util
import inspect
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

# Models use these where they are installed. Their kernels need a GPU, so the trace is of transformers' own code.
_KERNEL_PACKAGES = ("causal_conv1d", "fla", "mamba_ssm", "mambapy", "xlstm")
# Nothing may be fetched or compiled, and no GPU may be touched.
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "TRANSFORMERS_VERBOSITY": "critical",
}


def outcome_of(config: dict[str, Any], hidden_packages: list[str]) -> dict[str, Any]:
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        return {"why_not": f"tracing needs transformers 5, and this Python has {transformers.__version__}"}
    from .steps import UntraceableError
    from .tracing import Tracer

    try:
        tracer = Tracer(config)
        code = "".join(map(inspect.getsource, tracer.sources)) if hidden_packages else ""
        used = [name for name in hidden_packages if f'"{name}"' in code or f"is_{name}_available" in code]
        return tracer.trace() | {"transformers": transformers.__version__, "kernel_packages": used}
    except UntraceableError as error:
        return {"why_not": str(error)}
    except Exception as error:
        said = " ".join(str(error).split())[:300].rstrip(".")
        return {"why_not": f"transformers {transformers.__version__} fails on it with {type(error).__name__}: {said}"}


def main() -> None:
    os.environ.update(_ENVIRONMENT)
    warnings.simplefilter("ignore")
    # Collecting cycles would end tensors at chance moments, and takes a fifth of the time of the imports.
    gc.disable()
    paths = [path for path in sys.path if Path(path).is_dir()]
    for library in ("torch", "transformers"):
        found = importlib.util.find_spec(library)
        if found is None or found.origin is None:
            sys.exit(f"{sys.executable} has no {library}; install it, or set HEADROOM_PYTHON to a Python that has it")
        paths.append(found.origin)
    hidden_packages = [name for name in _KERNEL_PACKAGES if importlib.util.find_spec(name)]
    sys.modules.update(dict.fromkeys(hidden_packages))  # type: ignore[arg-type]

    output, sys.stdout = sys.stdout, sys.stderr
    outcome = outcome_of(json.loads(Path(sys.argv[1]).read_bytes()), hidden_packages)
    print(json.dumps(outcome | {"library_paths": paths}, separators=(",", ":")), file=output, flush=True)
