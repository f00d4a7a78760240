"""The result files that ship in the package, and the common names of their machines."""

import re
from pathlib import Path

from .results import Machine, Results, load_results

DIRECTORY = Path(__file__).with_name("machines")


def get_common_name(machine: Machine, device: str) -> str:
    """Return a name such as "Zen 3", "Xeon" or "H100", or else LLVM's name for the CPU."""
    if device == "cuda":
        description = machine.gpu or "GPU"
        model = re.search(r"\b(RTX \w+|[A-Z]+\d+\w*)", description)
        return model[0] if model else description.partition(" (")[0]
    if zen := re.fullmatch(r"znver(\d+)", machine.architecture):
        return f"Zen {zen[1]}"
    family = re.search(r"Xeon|Apple M\d+", machine.cpu)
    return family[0] if family else machine.architecture


def load_recorded_files() -> dict[str, Results]:
    """Return the files by their stems, oldest first."""
    files = {path.stem: load_results(path) for path in DIRECTORY.glob("*.json")}
    return dict(sorted(files.items(), key=lambda item: item[1].created))
