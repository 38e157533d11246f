name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The script installs Chromium with apt, which needs Debian and root.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    env:
      # The CPU build of torch is several gigabytes smaller.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
