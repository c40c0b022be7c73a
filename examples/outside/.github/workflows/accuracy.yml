on: pull_request
jobs:
  accuracy:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: git clone "${{ vars.FKVERIFY_URL }}" .fkverify && pip install ./.fkverify
      - uses: ./.fkverify
