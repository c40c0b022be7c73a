name: accuracy
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  emulated:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --editable ".[dev,cute]"
      - uses: ./
        with:
          tests: properties -n auto
          token: ${{ github.token }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: emulated
          path: fkverify-results

  # The linter, the type checker and the verifier's own tests. The runner has chromium and jq.
  tests:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: GOBIN="$PWD/.venv-tools/bin" go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: .ci/run

  # Set the repository variable GPU_RUNNER to a runner's label, and GPU_BASELINE to a run file made on its kind of GPU.
  gpu:
    if: vars.GPU_RUNNER != '' && !github.event.pull_request.head.repo.fork
    runs-on: ${{ vars.GPU_RUNNER }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --editable ".[dev,cute]"
      - uses: ./
        with:
          tests: properties -n auto --maxprocesses 16
          baseline: ${{ vars.GPU_BASELINE }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu
          path: fkverify-results
