name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default; the wheel is also tested on the oldest and the newest.
          python-version: |
            3.10
            3.13
            3.11
      - run: .ci/run
