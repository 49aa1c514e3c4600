#!/usr/bin/env bash
# Usage: scripts/lint.sh [FILE...]
#
# Runs every linter on the files given, or on all. Changes no source file.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

files=()
for file in "$@"; do
  [[ -f $file ]] || fail "$file is not a file"
  files+=("$(realpath --relative-to="$root" -- "$file")")
done
cd "$root"
if (($# == 0)); then
  mapfile -d '' files < <(find . \( -path './build*' -o -path './.*' -o -path ./shared \) -prune -o -type f -printf '%P\0')
  files+=(.ci/run)
fi

cpp_files=() python_files=() typed_files=() shell_files=()
for file in "${files[@]}"; do
  case $file in
    *.cpp | *.hpp | *.h | *.cu | *.cuh) cpp_files+=("$file") ;;
    scripts/*.py | bench/*.py | examples/*.py) python_files+=("$file") typed_files+=("$file") ;;
    *.py) python_files+=("$file") ;;
    *.sh | .ci/run) shell_files+=("$file") ;;
  esac
done

install_packages build test lint
install_python_packages test lint

failed=()
# check NAME COMMAND...
check() {
  say "$1"
  "${@:2}" || failed+=("$1")
}

if ((${#shell_files[@]} > 0)); then
  check shellcheck shellcheck --external-sources "${shell_files[@]}"
fi
if ((${#python_files[@]} > 0)); then
  check "ruff check" "$python" -m ruff check --quiet "${python_files[@]}"
  check "ruff format" "$python" -m ruff format --quiet --diff "${python_files[@]}"
fi
if ((${#typed_files[@]} > 0)); then
  check mypy "$python" -m mypy --no-error-summary "${typed_files[@]}"
fi
if ((${#cpp_files[@]} > 0)); then
  check clang-format clang-format-19 --dry-run --Werror "${cpp_files[@]}"
  configure release -DDYNAMO_TESTS=ON
  mapfile -t generated_headers < <(ninja -C build -t targets all | sed -n 's/^\(generated\/.*\.h\):.*/\1/p')
  build build "${generated_headers[@]}"
  check clang-tidy "$python" scripts/lint_tidy.py --jobs "$(job_count)" build "${cpp_files[@]}"
fi

((${#failed[@]} == 0)) || fail "failed: ${failed[*]}"
say "all clean"
