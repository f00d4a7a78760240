"""PyInstaller finds the hooks in this directory through an entry point."""

from pathlib import Path


def get_hook_directories() -> list[str]:
    return [str(Path(__file__).parent)]
