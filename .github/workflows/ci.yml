name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  # The kept builds, the models and their imports, at one place on every system.
  XDG_CACHE_HOME: ${{ github.workspace }}/.cache
  FITSERVE_CACHE_DIR: ${{ github.workspace }}/.cache/fitserve
  PYTHONUTF8: "1"

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {system: ubuntu-24.04, venv: .venv/bin}
          - {system: ubuntu-24.04-arm, venv: .venv/bin}
          - {system: macos-15, venv: .venv/bin}
          # MSVC does not compile our kernels.
          - {system: windows-2025, venv: .venv/Scripts, pytest: --ignore=tests/native}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    env:
      BIN: ${{ matrix.venv }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Runners differ in their CPUs, and the name covers that.
      - id: llama
        run: echo "name=$(python scripts/llama_wheel.py --name)" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v5
        with:
          path: |
            .cache/fitserve-wheels/*/*.whl
            .cache/huggingface/hub
          key: tests-${{ matrix.system }}-${{ steps.llama.outputs.name }}
      # Without make, which Windows lacks.
      - name: Install
        run: |
          python -m venv .venv
          "$BIN/python" scripts/install.py llama
          "$BIN/python" -m pip install --constraint constraints.txt --editable ".[build,dev]"
          "$BIN/serve" --version
      - name: Test
        run: '"$BIN/python" -m pytest ${{ matrix.pytest }}'
      - if: matrix.system == 'ubuntu-24.04'
        run: make lint

  wheels:
    strategy:
      fail-fast: false
      matrix:
        # A wheel needs a C library as new as its builder's, so these are the older Ubuntus.
        system: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update && sudo apt-get install -y --no-install-recommends g++-12
          printf 'CC=gcc-12\nCXX=g++-12\n' >> "$GITHUB_ENV"
      - uses: actions/cache@v5
        with:
          path: .cache/fitserve-wheels/*/*.whl
          key: wheels-${{ matrix.system }}-${{ hashFiles('constraints.txt', 'scripts/**') }}
      - run: python scripts/dist.py
      - name: Install them, and answer once
        run: |
          python -m pip install --only-binary=:all: --constraint constraints.txt dist/*.whl
          python -m fitserve --version
          python -m fitserve chat chat "Say hello." --no-calibrate </dev/null
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.system }}
          path: dist/*.whl
          if-no-files-found: error

  gpu-wheels:
    # Each takes an hour or more.
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        include:
          - {backend: cuda, image: "nvidia/cuda:12.8.1-devel-ubuntu22.04", packages: ""}
          - {backend: vulkan, image: "ubuntu:24.04", packages: g++ glslc libvulkan-dev spirv-headers}
    runs-on: ubuntu-24.04
    container: ${{ matrix.image }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v6
      - name: Build
        run: |
          apt-get update && apt-get install -y --no-install-recommends python3-venv ${{ matrix.packages }}
          python3 -m venv /opt/build
          /opt/build/bin/python scripts/llama_wheel.py --portable --backend ${{ matrix.backend }} --cache /wheels
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.backend }}
          path: /wheels/${{ matrix.backend }}-*/*.whl
          if-no-files-found: error

  images:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {system: ubuntu-24.04, target: cpu}
          - {system: ubuntu-24.04-arm, target: cpu}
          # One architecture shows that it builds.
          - {system: ubuntu-24.04, target: cuda, cmake: -DCMAKE_CUDA_ARCHITECTURES=80-real}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
      - run: docker build --tag fitserve --target ${{ matrix.target }} --build-arg CMAKE_ARGS=${{ matrix.cmake }} .
      - name: Answer once, on the CPU
        run: |
          docker run --rm fitserve --version
          docker run --rm --env FITSERVE_HOST=127.0.0.1 fitserve chat chat "Say hello." --no-calibrate
