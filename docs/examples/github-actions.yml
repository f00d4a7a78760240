# Copy to .github/workflows/. Base and head are measured in one job, so any runner will do.
name: performance
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    defaults:
      run:
        shell: bash  # with pipefail, so that `tee` does not hide the status
    env:
      SUITE: tests/benchmarks
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # at least 2, for HEAD^1
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      # Your project, with fastact among its dependencies.
      - run: pip install -e . pytest-benchmark
      # HEAD is the pull request's merge commit, so HEAD^1 is the branch that it was merged into.
      # pull_request.base.sha can be older, and would count that branch's changes against it.
      # In a checkout of fastact itself, leave out --suite.
      - run: >-
          fastact check --base-ref HEAD^1 --suite "$SUITE" --format markdown
          | tee -a "$GITHUB_STEP_SUMMARY"
