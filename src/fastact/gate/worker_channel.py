"""A worker's end of its connection to the gate: one JSON message per line, on stdin and stdout.

Workers run this file with any version of fastact, or none, so it must not import fastact.
"""

import inspect
import json
import os
import sys
from typing import Any

MESSAGE_PREFIX = "fastact-gate "


class WorkerChannel:
    def __init__(self) -> None:
        # Use private descriptors, as the measured code may read stdin or print to stdout.
        self._reader, self._writer = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send(self, message: object) -> None:
        print(f"\n{MESSAGE_PREFIX}{json.dumps(message)}", file=self._writer, flush=True)

    def receive(self) -> Any:
        if not (line := self._reader.readline()):  # the gate has exited
            os._exit(2)
        return json.loads(line)

    def exchange(self, message: object) -> Any:
        self.send(message)
        return self.receive()


def get_module_files() -> dict[str, str]:
    """Return each imported module's file, without triggering lazy imports."""
    modules = {name: module for name, module in sys.modules.copy().items() if name[:2] != "__"}
    files = {name: inspect.getattr_static(modules[name], "__file__", None) for name in modules}
    return {name: file for name, file in files.items() if isinstance(file, str)}
