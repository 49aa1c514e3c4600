#!/usr/bin/env bash
# Usage: scripts/test.sh [release|asan|tsan]
#
# Installs what is missing, builds everything and runs the unit tests, then the end-to-end tests.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

preset=${*:-release}
case $preset in
  release) folder=$root/build ;;
  asan | tsan) folder=$root/build-$preset ;;
  *)
    say "usage: scripts/test.sh [release|asan|tsan]"
    exit 2
    ;;
esac

# run_ctest [CTEST_ARGUMENT...]
run_ctest() {
  local status=0
  ctest --test-dir "$folder" --output-on-failure --no-tests=error --timeout 900 "$@" || status=$?
  # CTest hides the output of programs that pass.
  { grep --text '^SKIPPED' "$folder/Testing/Temporary/LastTest.log" || true; } | sort | uniq --count
  return "$status"
}

# A server that only embeds has no input but HTTP, so it is stopped once it has its model.
fetch_embedding_model() {
  local line
  coproc server { exec "$folder/dynamo-run" embeddings --http-port 0; }
  local pid=$!
  while read -r line <&"${server[0]}"; do
    [[ $line != Listening* ]] || { kill "$pid" && break; }
  done
  wait "$pid" || say "cannot fetch and run the embedding model; the tests that need it are skipped"
}

cd "$root"
# The tests compare bits, so they keep to the CPU. scripts/gpu-check.sh is for a GPU.
export CUDA_VISIBLE_DEVICES=
install_packages build test
fetch_etcd
fetch_test_servers
configure "$preset" -DDYNAMO_TESTS=ON
build "$folder"

# All tests of one run share their snapshots, and none outlives it.
DYNAMO_SNAPSHOT_DIR=$(mktemp -d "$folder/snapshots.XXXXXX")
export DYNAMO_SNAPSHOT_DIR
trap 'rm -rf "$DYNAMO_SNAPSHOT_DIR"' EXIT

# ThreadSanitizer cannot see how the packaged CAF hands messages over, so nothing that starts actors runs under it.
if [[ $preset == tsan ]]; then
  # UCX's hook on madvise takes a lock after ThreadSanitizer has let go of an ending thread, which crashes it.
  export UCX_MEM_EVENTS=no
  export TSAN_OPTIONS="suppressions='$root/tests/data/races.txt'"
  run_ctest --exclude-regex '^(graph|host|example)'
  exit
fi

if [[ $preset == asan ]]; then
  export LSAN_OPTIONS="suppressions='$root/tests/data/leaks.txt':print_suppressions=0"
fi

install_python_packages test engines browser
scripts/fetch-engine-wheels.sh
for model in HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolVLM-256M-Instruct; do
  echo hi | "$folder/dynamo-run" in=stdin out=native "$model" --max-tokens 1 >/dev/null ||
    say "cannot fetch and run $model; the tests that need it are skipped if it is not in the cache"
done

fetch_embedding_model

run_ctest
DYNAMO_BUILD=$folder "$python" -m pytest tests/e2e -rs
