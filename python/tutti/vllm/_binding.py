"""The settings that suit a worker whose OpenMP threads vLLM has bound to cores."""

import os
import re

_MAX_THREADS = 16  # the limit of the setting `threads`
_SPIN_SECONDS = 5e-3  # as long as vLLM lets an idle OpenMP thread spin

# The forms in which vLLM lists a worker's CPUs: for Intel's OpenMP, for GNU's, and for any other.
_CPU_LISTS = {
    "KMP_AFFINITY": r".*proclist=\[(\d+(?:,\d+)*)\].*",
    "GOMP_CPU_AFFINITY": r"(\d+(?: \d+)*)",
    "OMP_PLACES": r"\{(\d+(?:,\d+)*)\}",
}


def binding_settings(spins: bool) -> dict[str, object]:
    """Lets tutti use all the worker's cores, although OpenMP binds the caller to the first.

    With `spins`, a waiter stays awake through the skew between ranks, since its core has no other
    work. A TUTTI_* variable overrides each setting.
    """
    if not (cpus := _worker_cpus()):
        return {}
    settings: dict[str, object] = {"spin": _SPIN_SECONDS} if spins else {}
    if not os.environ.get("TUTTI_CPUS"):
        settings |= {"cpus": cpus, "threads": min(len(cpus), _MAX_THREADS)}
    return {key: x for key, x in settings.items() if not os.environ.get(f"TUTTI_{key.upper()}")}


def _worker_cpus() -> list[int]:
    for variable, pattern in _CPU_LISTS.items():
        if match := re.fullmatch(pattern, os.environ.get(variable, "")):
            return sorted({int(cpu) for cpu in re.split("[, ]", match[1])})
    return []
