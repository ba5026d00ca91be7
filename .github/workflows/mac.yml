# The tests and the selftest on Apple silicon. This workflow has not been run.
# A hosted runner is a virtual machine and may give JAX no GPU; `metalsafe doctor` shows whether it does.
name: mac

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - id: install
        run: python -m pip install -e '.[metal,test]'
      - run: metalsafe doctor
        continue-on-error: true
      - run: python -m pytest
      # When tests fail, the selftest's file says which of the plugin's defects this machine has.
      - if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: metalsafe selftest --output selftest.json
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: selftest
          path: selftest.json
