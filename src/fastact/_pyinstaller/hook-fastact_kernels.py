"""Bundle the CUDA templates. CuPy is bundled only if the program itself imports it."""

from PyInstaller.utils.hooks import collect_data_files

datas = collect_data_files("fastact_kernels")
excludedimports = ["cupy"]
module_collection_mode = "pyz+py"  # the kernel cache needs the sources for its keys
