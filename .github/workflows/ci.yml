name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Lint, test and package
            run: .ci/run
          - name: Smoke test under the real Functions host
            run: |
              npm install --global azure-functions-core-tools@4.15.1
              cargo test --locked --test smoke func:: -- --ignored --nocapture
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      # Pinned, because each Clippy release adds lints.
      - name: Install the toolchain
        run: |
          rustup toolchain install 1.100 --profile minimal --component clippy,rustfmt --no-self-update
          rustup default 1.100
      - name: ${{ matrix.name }}
        run: ${{ matrix.run }}
