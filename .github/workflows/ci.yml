name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {versions: pinned, command: .ci/run}
          - {versions: oldest, command: scripts/test.sh -q}
          - {versions: newest, command: scripts/test.sh -q}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}
        env:
          VERSIONS: ${{ matrix.versions }}
  install:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        extras: ["", "[all]"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - working-directory: ${{ runner.temp }}
        run: |
          pip install "hf-lr-extras${{ matrix.extras }} @ git+file://localhost$GITHUB_WORKSPACE@$GITHUB_SHA"
          hf-lr-extras preview --model_size 8M --output rates.png
          hf-lr-extras pretrain --train_file "$GITHUB_WORKSPACE/data/uniprot_4000.fasta.gz" --max_steps 20 --output_dir out
