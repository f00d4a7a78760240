"""Bundle the adapters, which PyInstaller cannot find because they are imported by name."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("fastact._interop")
# Optional libraries are bundled only if the program itself imports them.
excludedimports = [
    "cupy", "dask", "numba", "pandas", "pyarrow", "scipy", "sklearn", "torch", "xarray",
]  # fmt: skip
module_collection_mode = "pyz+py"  # the kernel cache needs the sources for its keys
