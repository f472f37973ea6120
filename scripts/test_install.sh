#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from git, each into a new environment with the base
# dependencies alone, and runs a short demo outside the checkout.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
commit="$(git -C "$checkout" rev-parse HEAD)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

try() (
    mkdir "$1" && cd "$1"
    export XDG_CACHE_HOME="$PWD/cache"
    "${PYTHON:-python3}" -m venv venv
    venv/bin/pip install --quiet --constraint "$checkout/constraints.txt" torch
    venv/bin/pip install --quiet "$2"
    venv/bin/isotron train demo 'data.train={path: python-stdlib, fraction: 0.1}' train.steps=20
    venv/bin/isotron generate runs/demo --prompt "def " --tokens 20
    venv/bin/isotron export runs/demo model
    echo "The install from $1 works."
)

git clone --quiet "$checkout" source
git -C source checkout --quiet "$commit"
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source
try wheel "$work"/dist/isotron-*.whl
try git "git+file://$checkout@$commit"
