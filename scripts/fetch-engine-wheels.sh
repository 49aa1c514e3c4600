#!/usr/bin/env bash
# Usage: scripts/fetch-engine-wheels.sh
#
# Downloads the wheels of vLLM and SGLang that tests/e2e/test_engine_packages.py reads. Installs none of them.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

folder=$root/.cache/wheels
mkdir -p "$folder"
work=$(mktemp -d "$folder/partial.XXXXXX")
trap 'rm -rf "$work"' EXIT

# The older SGLang publishes its events as arrays, and the other two as maps.
for release in vllm-0.36.0 sglang-1.0.1 sglang-0.5.6; do
  compgen -G "$folder/$release-*.whl" >/dev/null && continue
  say "downloading $release into $folder"
  install_python_packages engines
  # Only Python files are read from a wheel, so one platform's serves on all.
  "$python" -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 --dest "$work" "${release/-/==}" </dev/null >&2 ||
    fail "cannot download $release"
  mv "$work/$release"-*.whl "$folder"
done
