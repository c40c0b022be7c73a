# The hooks use private interfaces of torch and Triton, which a patch release may move while nothing here changes.
name: compat
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  oldest-and-newest:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make compat
        env:
          PIP_NO_CACHE_DIR: "1" # two copies of torch and CUDA leave little of the runner's disk
