#!/bin/sh
# Run the tests that lean most on libraries, at the minimum versions of pyproject.toml.
set -eu
cd "$(dirname "$0")/.."

# The old releases have wheels for Python 3.11. Debian 12's is 3.11.2, the oldest in wide use.
oldest=$(PATH="/usr/bin:$PATH" command -v python3.11)
environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT

"$oldest" -m venv --without-pip "$environment" # Debian ships ensurepip apart
python3 .ci/minimum.py >"$environment/constraints.txt"
python3 -m pip --python "$environment/bin/python" install --quiet --no-cache-dir --no-compile \
    --constraint "$environment/constraints.txt" --editable ".[test]"
"$environment/bin/python" -m pytest "$@" \
    tests/cli tests/data tests/models tests/runs tests/reports/test_pages.py \
    tests/workflows/test_export.py tests/test_many_machines.py tests/test_platforms.py \
    tests/training/test_recipe.py tests/training/test_probes.py
