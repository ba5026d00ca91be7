# The tests, the demo and the selftest on Apple silicon. This workflow has not been run.
# A hosted runner is a virtual machine, which may lack Metal Performance Shaders. So the first step asks the doctor,
# and without a GPU only what needs none is run. No step's failure stops a later one.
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
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/setup
      - name: Find out whether the GPU works
        id: gpu
        run: |
          .venv/bin/metalsafe doctor --json | tee doctor.json || true
          works=$(jq 'any(.findings[]; .check == "gpu" and .status == "ok")' doctor.json)
          echo "works=$works" >> "$GITHUB_OUTPUT"
          [ "$works" = true ] || echo "::warning::JAX cannot use this runner's GPU, so only the tests that need none run."
      - name: The tests that need no GPU
        if: steps.gpu.outputs.works == 'false'
        env:
          JAX_PLATFORMS: cpu
        run: >-
          scripts/test tests/support tests/bridge/test_table.py tests/commands/test_{doctor,installation}.py
          tests/guard/test_{store,worker}.py tests/plans/test_{unrolling,verifier}.py tests/rules/test_folding.py
      - name: All tests
        if: steps.gpu.outputs.works == 'true'
        timeout-minutes: 75
        run: scripts/test
      - name: The demo
        if: ${{ !cancelled() && steps.gpu.outputs.works == 'true' }}
        run: scripts/demo
      # When tests fail, the selftest's file says which of the plugin's defects this machine has.
      - name: The selftest
        if: ${{ !cancelled() && steps.gpu.outputs.works == 'true' }}
        run: .venv/bin/metalsafe selftest --output selftest.json
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: findings
          path: |
            doctor.json
            selftest.json
