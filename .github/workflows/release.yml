name: Release

# A tag such as v0.1.0 publishes a release. A manual run only builds.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, target: x86_64-unknown-linux-musl, suffix: "" }
          - { os: macos-latest, target: aarch64-apple-darwin, suffix: "" }
          - { os: macos-latest, target: x86_64-apple-darwin, suffix: "" }
          - { os: windows-latest, target: x86_64-pc-windows-msvc, suffix: .exe }
    runs-on: ${{ matrix.os }}
    env:
      TARGET: ${{ matrix.target }}
      SUFFIX: ${{ matrix.suffix }}
      # The Windows runner has no assembler for the TLS library.
      AWS_LC_SYS_PREBUILT_NASM: "1"
    steps:
      - uses: actions/checkout@v7
      - name: Install the toolchain
        run: |
          rustup toolchain install stable --profile minimal --target "$TARGET" --no-self-update
          rustup default stable
      - name: Install musl
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes musl-tools
      - name: Build
        run: |
          cargo build --locked --release --target "$TARGET"
          mkdir dist
          cp "target/$TARGET/release/outlast$SUFFIX" "dist/outlast-$TARGET$SUFFIX"
      - name: Check that the tag matches the version
        if: runner.os == 'Linux' && github.ref_type == 'tag'
        run: test "$("dist/outlast-$TARGET" --version)" = "outlast ${GITHUB_REF_NAME#v}"
      - name: Package
        if: runner.os == 'Linux'
        run: |
          "dist/outlast-$TARGET" package --plan flex --output dist/outlast-flex.zip
          "dist/outlast-$TARGET" package --plan consumption --output dist/outlast-consumption.zip
          unzip -q dist/outlast-flex.zip -d "$RUNNER_TEMP/app"
          "$RUNNER_TEMP/app/handler" check --plan flex "$RUNNER_TEMP/app"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist/
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum outlast-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes outlast-* SHA256SUMS
