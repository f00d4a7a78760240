"""The benchmark runner: `python -m benchmarks SUITE [options]`.

A suite is a module that defines `generate_cases(options)`, whose cases `runner.py` times and
reports. A suite that controls its own processes or output defines `run(options)` instead, which
returns the exit status. Either may define `add_arguments(parser)`.

This module imports only the standard library: gpu_checkup must start whatever package is missing.
"""

import argparse
import sys
from importlib import import_module

# Each name is that of a module in the package that it is listed under.
SUITES = {
    "suites": {
        "activations": "built-ins against NumPy/SciPy, PyTorch, JAX, ONNX Runtime, XNNPACK",
        "fused": "fused functions against jax.jit, torch.compile and numexpr",
        "training": "less common activations, losses, value_and_grad and autograd",
        "layers": "weight gradients, norms, hoisting, and softmax and losses through autograd",
        "sparsemax": "sparsemax against a sort-based NumPy version, and scaling with row length",
        "relative_cost": "calls against similar fastact calls that should cost about the same",
        "small_calls": "per-call overhead, with new arguments in every call",
        "overheads": "start-up time, memory, and scaling with size and thread count",
        "startup": "whole processes with a warm, an empty and a disabled kernel cache",
        "gate_trials": "false positives and false negatives of `fastact check`",
        "gpu_checkup": "every test and benchmark that needs a GPU, within 9 minutes",
    },
    "workloads": {
        "smollm2": "SmolLM2-135M inference in NumPy",
        "gpt2": "distilgpt2 inference in NumPy",
        "minilm": "MiniLM sentence embeddings in NumPy",
        "lstm": "LSTM inference in NumPy",
        "logistic_regression": "fastact.special in place of scipy.special",
        "sklearn_mlp": "scikit-learn's MLPClassifier with fastact's activations",
        "classic_comparison": "train one MLP with seven activations, and plot the curves",
    },
}
PACKAGES = {name: package for package, suites in SUITES.items() for name in suites}


def main() -> int:
    listing = "\n".join(
        f"{package}:" + "".join(f"\n  {name:21}{summary}" for name, summary in suites.items())
        for package, suites in SUITES.items()
    )
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks", "%(prog)s SUITE [options]", listing, formatter_class=formatter
    )
    parser.add_argument(
        "suite", nargs="?", choices=PACKAGES, metavar="SUITE", help="SUITE --help lists its options"
    )
    if not (name := parser.parse_args(sys.argv[1:2]).suite):
        parser.print_help()
        return 0
    try:
        suite = import_module(f"benchmarks.{PACKAGES[name]}.{name}")
        suite_parser = argparse.ArgumentParser(
            f"{parser.prog} {name}", description=suite.__doc__, formatter_class=formatter
        )
        if hasattr(suite, "add_arguments"):
            suite.add_arguments(suite_parser)
        if hasattr(suite, "run"):
            return suite.run(suite_parser.parse_args(sys.argv[2:]))
        return import_module("benchmarks.runner").run_suite(suite, suite_parser, sys.argv[2:])
    except ModuleNotFoundError as error:
        parser.error(f'{name} needs {error.name!r}; run pip install ".[peers,test,workloads]"')


if __name__ == "__main__":
    sys.exit(main())
