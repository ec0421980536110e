name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: 0
  CARGO_TERM_COLOR: always
  # Fixed, since each release of clippy finds something new.
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - name: Install Rust
        run: >-
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
          --target aarch64-unknown-linux-gnu,aarch64-apple-darwin
      - run: .ci/run

  metal:
    # Apple Silicon, with a virtual GPU.
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      # These tests name the device, so a Metal that fails cannot hide behind the CPU.
      - name: Run the kernels and the goldens on Metal
        run: cargo test --locked --workspace --no-fail-fast gpu
      - name: Run all tests
        if: ${{ !cancelled() }}
        run: cargo test --locked --workspace --no-fail-fast
        env:
          DELTAFIN_TEST_ISA: NEON
      # Apple's validation layer stops at a wrong binding or grid. It may also abort merely because the GPU is virtual,
      # so it comes last.
      - name: Run the kernels and the goldens on Metal with the debug layer
        if: ${{ !cancelled() }}
        run: cargo test --locked --workspace --no-fail-fast gpu
        env:
          MTL_DEBUG_LAYER: 1

  macos-archive:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Build the release archive for Apple Silicon
        run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: deltafin-aarch64-apple-darwin
          path: target/dist/*.tar.gz
          if-no-files-found: error
