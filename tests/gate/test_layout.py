"""Finding a project's import directories from its build configuration."""

import sys

import pytest

from benchmarks.suites.gate_trials import write_files
from fastact.gate import layout


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", 'tool.hatch.build.targets.wheel.packages = ["lib/shop"]'),
        ("pyproject.toml", 'tool.hatch.build.sources = ["lib"]'),
        ("pyproject.toml", 'tool.hatch.build.targets.wheel.sources = {lib = ""}'),
        ("pyproject.toml", 'tool.hatch.build.targets.wheel.force-include = {"lib/shop" = "shop"}'),
        ("hatch.toml", 'build.targets.wheel.packages = ["lib/shop"]'),
        ("pyproject.toml", 'tool.setuptools.package-dir = {"" = "lib"}'),
        ("pyproject.toml", 'tool.setuptools.package-dir = {shop = "lib/shop"}'),
        ("pyproject.toml", 'tool.setuptools.packages.find.where = ["missing", "lib"]'),
        ("setup.cfg", "[options]\npackage_dir =\n    =lib"),
        ("setup.cfg", "[options]\npackage_dir = other=missing, shop = lib/shop"),
        ("setup.cfg", "[options.packages.find]\nwhere = lib"),
        ("setup.py", 'setup(name=read_name(), package_dir={"": "lib"})'),
        ("pyproject.toml", 'tool.poetry.packages = [{include = "shop", from = "lib"}]'),
        ("pyproject.toml", 'tool.poetry.dependencies.shop = {path = "lib"}'),
        ("pyproject.toml", 'tool.pdm.build.package-dir = "lib"'),
        ("pyproject.toml", 'tool.uv.build-backend.module-root = "lib"'),
        ("pyproject.toml", 'tool.uv.workspace.members = ["l*"]'),
        ("pyproject.toml", 'tool.uv.sources.shop = {path = "lib"}'),
        ("pyproject.toml", 'tool.maturin.python-source = "lib"'),
        ("pyproject.toml", 'tool.scikit-build.wheel.packages = ["lib/shop"]'),
        ("pyproject.toml", 'tool.scikit-build.wheel.packages = {shop = "lib/shop"}'),
    ],
)
def test_packages_are_found_from_the_build_configuration(tmp_path, file, text):
    write_files(tmp_path, {file: text, "lib/shop/__init__.py": ""})
    directories = layout.find_import_directories(tmp_path, [tmp_path], tmp_path / "links")
    assert set(directories) == {tmp_path / "lib", tmp_path}


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[tool", "setup.cfg": "no section", "setup.py": "setup("},
        {"pyproject.toml": "tool = {hatch = 1, poetry.packages = [2], setuptools.package-dir = 3}"},
        {"pyproject.toml": 'tool = {pdm.build.package-dir = "..", uv.sources.a.path = ".."}'},
        {"setup.py": "setup(package_dir=compute_directories())"},
    ],
)
def test_an_unusable_build_configuration_leaves_the_default_layouts(tmp_path, files):
    write_files(tmp_path, files | {"src/shop.py": ""})
    directories = layout.find_import_directories(tmp_path, [tmp_path], tmp_path / "links")
    assert directories == [tmp_path / "src", tmp_path]


@pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege")
def test_links_to_renamed_packages_stay_out_of_the_source_tree(tmp_path):
    root, links = tmp_path / "project", tmp_path / "links"
    settings = 'tool.setuptools.package-dir = {shop = "lib", "shop.cart" = "other"}'
    write_files(root, {"pyproject.toml": settings, "lib/__init__.py": "", "other/__init__.py": ""})
    assert layout.find_import_directories(root, [root], links) == [links, root]
    assert [path.name for path in (links / "shop").iterdir()] == ["__init__.py"]
