#!/usr/bin/env bash
# Usage: scripts/fuzz.sh [SECONDS] [TARGET...]
#
# Builds the libFuzzer targets of tests/fuzz, or those named, and runs them side by side at the lowest priority, by
# default for 600 seconds. Corpora, logs and failing inputs stay in build-fuzz/.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

seconds=600
if [[ ${1:-} =~ ^[0-9]+$ ]]; then
  seconds=$((10#$1))
  shift
fi
((seconds > 0)) || fail "SECONDS must be 1 or more"
known=("$root"/tests/fuzz/*_fuzzer.cpp)
known=("${known[@]##*/}")
known=("${known[@]%_fuzzer.cpp}")
(($# > 0)) || set -- "${known[@]}"
for target in "$@"; do
  [[ -f $root/tests/fuzz/${target}_fuzzer.cpp ]] || fail "unknown target $target; there are: ${known[*]}"
done

packages["fuzz"]="clang-19 libclang-rt-19-dev llvm-19 python3"
install_packages build fuzz
folder=$root/build-fuzz
with_build_lock cmake -S "$root/tests/fuzz" -B "$folder" -G Ninja --log-level=WARNING \
  -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19
build "$folder" "$@"

run() {
  local target=$1 corpus=$folder/corpus/$1 log=$folder/$1.log status=0 TIMEFORMAT='cpu_seconds: %0U+%0S'
  python3 -B "$root/tests/fuzz/seeds.py" "$target" "$corpus"
  # The time-out is by the clock, which runs on while other programs have the cores.
  { time nice -n 19 "$folder/$target" "$corpus" -dict="$corpus.dict" -max_total_time="$seconds" -timeout=120 \
    -artifact_prefix="$folder/$target-" -print_final_stats=1; } &>"$log" || status=$?
  if ((status != 0)); then
    tail -n 60 "$log" >&2
    fail "$target failed; $folder/$target FILE repeats it"
  fi
  say "$target: clean after $(sed -n 's/^stat::number_of_executed_units: *//p' "$log") executions" \
    "in $(($(sed -n 's/^cpu_seconds: //p' "$log"))) CPU seconds"
}

runs=()
for target in "$@"; do
  run "$target" &
  runs+=($!)
done
status=0
for pid in "${runs[@]}"; do
  wait "$pid" || status=1
done
exit "$status"
