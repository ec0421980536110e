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
        run: cargo test --locked --workspace gpu
        env:
          # Apple's validation layer, which stops at a wrong binding or grid.
          MTL_DEBUG_LAYER: 1
      - name: Run all tests
        if: ${{ !cancelled() }}
        run: cargo test --locked --workspace --no-fail-fast
        env:
          DELTAFIN_TEST_ISA: NEON
