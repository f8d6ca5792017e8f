name: Test and publish

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Run the checks that need no GPU
        run: bash .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # torch's wheels would take gigabytes of the runner's disk twice

  # .ci/run has time for only a part of each of these.
  test-in-full:
    strategy:
      matrix:
        target: [test-compile, test-oldest]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.target }}
        env:
          PIP_NO_CACHE_DIR: "1"

  publish:
    if: github.ref_type == 'tag'
    needs: [test, test-in-full]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    concurrency: publish # all tags of one version write to the same branch of the Hub
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Refuse the placeholder repo
        run: |
          if grep -q '^repo-id = "your-org/' build.toml; then
            echo "::error file=build.toml::repo-id is a placeholder: see docs/publishing.md"
            exit 1
          fi
      - uses: DeterminateSystems/nix-installer-action@v22
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface
      - name: Build and upload with kernel-builder
        run: nix run github:huggingface/kernels/v0.19.3#kernel-builder -- build-and-upload --print-build-logs
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
