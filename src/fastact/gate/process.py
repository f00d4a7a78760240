"""Start a worker process for one side, and exchange messages with its worker_channel.py."""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .._files import UserError
from .sides import Side
from .worker_channel import MESSAGE_PREFIX


def select_core(trial_index: int) -> int | None:
    """Cores differ in speed, so both sides use the same one if the system supports affinity."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    cores = sorted(os.sched_getaffinity(0))
    return cores[trial_index % len(cores)]


class WorkerProcess:
    """Runs `script`, a file in this directory, in the environment of `side`."""

    def __init__(self, side: Side, script: str, cleanup: ExitStack) -> None:
        self.side = side
        self._stderr = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            [side.python, "-P", str(Path(__file__).with_name(script))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            cwd=side.working_directory,
            env=side.environment,
            text=True,
            errors="replace",
        )
        cleanup.callback(self._kill)

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()

    def wait_for_exit(self, timeout_seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_seconds)

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` reports that the worker has exited
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self, error_context: str = "") -> Any:
        for line in self._process.stdout or ():
            if line.startswith(MESSAGE_PREFIX):  # other lines come from the interpreter's startup
                return json.loads(line.removeprefix(MESSAGE_PREFIX))
        status = self._process.wait()
        self._stderr.seek(0)
        lines = self._stderr.read().decode(errors="replace").strip().splitlines()
        lines = [line for line in lines if "error" in line.lower()] or lines
        reason = lines[-1] if lines and status > 0 else f"the worker exited with status {status}"
        raise UserError(f"could not measure {self.side.label}{error_context}: {reason}")

    def exchange(self, message: object, error_context: str = "") -> Any:
        self.send(message)
        return self.receive(error_context)
