"""The built-in functions, by family. registry.py explains how one is defined."""
