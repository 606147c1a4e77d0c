#!/bin/sh
# Installs a built wheel, with no extra, and uses it outside the checkout.
set -eu
checkout=$(pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

uv build --quiet --out-dir "$scratch"
cd "$scratch"
uv venv --quiet --python "$checkout/.venv/bin/python" env
uv pip install --quiet --python env/bin/python --constraint "$checkout/constraints.txt" ./*.whl

env/bin/panoptes demo demo
test -s demo/derived/report/index.html
env/bin/panoptes code sheets demo --coders someone --format html --recode 1
env/bin/panoptes init study --example two_turn
env/bin/panoptes run study --workers 2
env/bin/panoptes verify study
env/bin/panoptes seal study 2>&1 | grep '\[evals\]'
