#!/usr/bin/env bash
# For `make check-dist`: tests the wheel of each Python that is named, away from the checkout, with
# each of $CUDA_PYTHONS. $DIST_TESTS goes to pytest.
set -euo pipefail

die() { echo "$*" >&2; exit 1; }

dist=$PWD/dist
read -ra versions <<<"$CUDA_PYTHONS"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

for python in "$@"; do
  tag=$("$python" -c 'import sys; print("cp%d%d" % sys.version_info[:2])' 2>/dev/null) ||
    die "$python is missing or does not run. Name the interpreters with PYTHONS."
  wheel=$(compgen -G "$dist/*-$tag-*.whl") || die "dist/ has no wheel for $python: run make dist."
  mkdir "$work/$tag"
  "$python" -m venv "$work/$tag/.venv"
  (
    cd "$work/$tag"
    PATH=$PWD/.venv/bin:$PATH
    tar -xf "$dist"/*.tar.gz --strip-components 1
    rm -r kvcuda ./*.egg-info  # Only the wheel is left to import.
    pip install -q "$wheel" "cuda-python==${versions[0]}"
    python examples/quickstart.py  # These need no extra.
    kvcuda doctor >doctor.txt || die "$(cat doctor.txt)"
    pip install -q hypothesis pytest
    for version in "${versions[@]}"; do
      pip install -q "cuda-python==$version" "cuda-bindings==$version"
      echo "$(python -V) with" $(pip freeze | grep -E '^cuda-(bindings|python)')
      python -m pytest -q -rfE $DIST_TESTS
    done
  )
done
