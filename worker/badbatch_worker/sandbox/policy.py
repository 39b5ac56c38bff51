"""Describes what a confined job may use: its folder, its GPU, other paths, and its environment."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from badbatch.secrets.patterns import may_be_secret_variable

_INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONHASHSEED", "PYTHONUTF8"),
    *("LANG", "LC_*", "TZ", "BADBATCH_DEBUG", "BADBATCH_MAX_DEPTH"),
    *("CUDA_*", "CUBLAS_*", "CUDNN_*", "NVIDIA_*", "PYTORCH_*", "TORCH_*"),
    *("OMP_*", "KMP_*", "MKL_*", "OPENBLAS_*"),
    *("TORCHINDUCTOR_*", "TRITON_*_PATH", "CC", "CXX", "CONDA_PREFIX"),
)
# A job can reach no cache but the one in its own folder.
_WITHHELD = ("TORCHINDUCTOR_*_DIR", "TORCHINDUCTOR_*REMOTE*", "TORCHINDUCTOR_REDIS_*")


@dataclass(frozen=True)
class Policy:
    folder: str  # the only place to write
    gpu: bool
    file_bytes: int
    readable: Sequence[str] = ()  # beside the interpreter, its packages and the system's libraries

    def wrap(self, command: Sequence[str]) -> list[str]:
        """Returns the command line that runs `command` confined by this policy."""
        launcher = "badbatch_worker.sandbox.confine"
        return [sys.executable, "-m", launcher, json.dumps(asdict(self)), *command]


def environment(home: Path) -> dict[str, str]:
    """Returns a job's environment. Only listed variables pass, so a new secret cannot leak."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if _matches(name, _INHERITED)
        and not (_matches(name, _WITHHELD) or may_be_secret_variable(name))
    }
    if paths := inherited.get("PYTHONPATH"):  # the job has another working folder
        inherited["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return inherited | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "USER": "badbatch",  # torch asks, and a container's uid may have no name
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # with more, it starts a pool that needs /dev/shm
        "HF_HUB_OFFLINE": "1",  # fails at once, where it would retry for minutes
    }


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
