#!/usr/bin/env bash
# Usage: scripts/gpu-check.sh [--prepare | --stand-in]
#
# Builds the CUDA module for GPU 0, compares its kernels and whole models with the CPU, runs compute-sanitizer, and times
# a Llama-8B-shaped model, which takes 24 GiB of GPU memory. It needs nvcc, CMake and build-gpu-check/bundle, and no
# network. PyTorch is timed too if python3 has it.
#
# --prepare makes that bundle, on a machine that can build the project. Copy the checkout with it to the GPU's machine.
# --stand-in tries this script without a GPU: it builds the module, and runs tiny models on the tests' stand-in.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

folder=$root/build-gpu-check
bundle=$folder/bundle

prepare() {
  install_packages build test
  configure release -DDYNAMO_TESTS=ON
  build "$root/build" gpu_bench
  local nccl library
  nccl=$(sed -n 's/^NCCL_INCLUDE_DIR:PATH=//p' "$root/build/CMakeCache.txt")/nccl.h
  [[ -f $nccl ]] || fail "the build has not found the CUDA Toolkit and nccl.h"
  rm -rf "$folder"
  mkdir -p "$bundle/lib" "$bundle/include"
  strip -o "$bundle/gpu_bench" "$root/build/bench/gpu_bench"
  cp -rL /usr/include/absl /usr/include/fmt "$nccl" "$bundle/include"
  # The C and C++ libraries stay the other machine's own, since its driver and its compiler go with them.
  for library in $(ldd "$bundle/gpu_bench" | awk '$3 ~ /^\// && $1 !~ /^lib(c|m|resolv|stdc\+\+|gcc_s)\./ { print $3 }'); do
    cp -L "$library" "$bundle/lib"
  done
  say "prepared $bundle ($(du -sm "$bundle" | cut -f1) MiB)"
}

failed=()
# part NAME SECONDS COMMAND...
part() {
  printf '\n== %s\n' "$1"
  timeout "$2" "${@:3}" || failed+=("$1")
}

tiny=()
case ${*:-} in
  "") ;;
  --prepare)
    prepare
    exit
    ;;
  --stand-in) tiny=(--tiny) ;;
  *)
    say "usage: scripts/gpu-check.sh [--prepare | --stand-in]"
    exit 2
    ;;
esac

[[ -x $bundle/gpu_bench ]] || fail "$bundle is missing; run scripts/gpu-check.sh --prepare where the project builds"
capability=90
if ((${#tiny[@]} == 0)); then
  capability=$(nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader | tr -d .) || fail "nvidia-smi finds no GPU"
fi
say "building the module for compute capability $capability"
cmake -S "$root/bench/gpu" -B "$folder/module" --log-level=WARNING "-DBUNDLE=$bundle" "-DDYNAMO_CUDA_ARCHITECTURES=$capability" >&2
cmake --build "$folder/module" --parallel "$(job_count)" >"$folder/build.log" || fail "the module does not build; see $folder/build.log"

run=(env "LD_LIBRARY_PATH=$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" CUDA_DEVICE_ORDER=PCI_BUS_ID
  "DYNAMO_CUDA_MODULE=$folder/module/libdynamo_cuda.so")
bench=$bundle/gpu_bench
if ((${#tiny[@]} > 0)); then
  answer=$("${run[@]}" CUDA_VISIBLE_DEVICES= "$bench" kernels 2>&1) || true
  [[ $answer == *"CUDA cannot start"* || $answer == *"CUDA sees no GPU"* ]] || fail "the module does not load: $answer"
  run=(env "DYNAMO_CUDA_MODULE=$root/build/tests/libdynamo_cuda_stand_in.so" ASAN_OPTIONS=detect_leaks=0)
  bench=$root/build/tests/gpu_bench-asan
fi
part kernels 30 "${run[@]}" "$bench" kernels
part models 40 "${run[@]}" "$bench" models "${tiny[@]}"
part speed 90 "${run[@]}" "$bench" speed "${tiny[@]}"
if python3 -c 'import torch' 2>/dev/null; then
  part PyTorch 60 env CUDA_DEVICE_ORDER=PCI_BUS_ID python3 "$root/bench/gpu_torch.py" "${tiny[@]}"
else
  say "SKIPPED: python3 has no PyTorch to compare with"
fi
if ((${#tiny[@]} == 0)) && command -v compute-sanitizer >/dev/null; then
  # Failed API calls are how the module learns what a host lacks, so they are no errors.
  for tool in memcheck racecheck synccheck; do
    part "compute-sanitizer $tool" 60 "${run[@]}" compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1 \
      --kernel-name kns=dynamo "$bench" kernels
  done
else
  say "SKIPPED: compute-sanitizer needs a GPU, and must be on the PATH"
fi
((${#failed[@]} == 0)) || fail "failed: ${failed[*]}"
say "all checks have passed, in $SECONDS s"
