# The tests marked `platforms`, on real machines. .ci/platforms runs them without GitHub.
name: platforms
on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux x86-64, os: ubuntu-24.04, python: "3.15" }
          - { name: Linux ARM, os: ubuntu-24.04-arm, python: "3.15" }
          - { name: macOS ARM, os: macos-15, python: "3.15" }
          - { name: Windows, os: windows-2025, python: "3.15" }
          - { name: free-threaded, os: ubuntu-24.04, python: "3.14t" }
          - { name: oldest, os: ubuntu-24.04, python: "3.14", resolution: lowest-direct }
    env:
      UV_RESOLUTION: ${{ matrix.resolution || 'highest' }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install uv
      - run: python -m uv pip install --system ".[platform-test]"
      - run: python -m pytest -m platforms -rfEs
