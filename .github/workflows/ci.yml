name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    name: CPU, ${{ matrix.name }} Transformers
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest, python: "3.11", torch: "torch==2.11.0", pins: "transformers==5.17.0 accelerate==1.15.0" }
          - { name: newest, python: "3.13", torch: torch, pins: transformers }
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the releases under test
        run: |
          python -m venv .venv
          .venv/bin/pip install "$TORCH" ${{ matrix.pins }}
      - run: .ci/run
      - run: make test-slow

  gpu:
    # Set the repository variable GPU_RUNNER to a runner's label. Code from forks never reaches that machine.
    if: vars.GPU_RUNNER != '' && github.event_name == 'push'
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu
