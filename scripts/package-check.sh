#!/usr/bin/env bash
# Usage: scripts/package-check.sh [serve] [find-package] [fetch-content]
#
# Checks what a user of the packages gets, by default in all three ways. It needs root: it installs the packages of
# build/, or of DYNAMO_BUILD, on this system and removes them at the end.
#
#   serve          The installed program answers with the real model, with the checkout hidden.
#   find-package   An outside CMake project builds against the installed library, likewise.
#   fetch-content  The same project builds the checkout's last commit from its git URL, which takes a whole build.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

(($# > 0)) || set -- serve find-package fetch-content
for part in "$@"; do
  [[ $part =~ ^(serve|find-package|fetch-content)$ ]] || fail "unknown part $part; expected serve, find-package or fetch-content"
done
((EUID == 0)) || fail "run this as root"
build_folder=$(realpath -m -- "${DYNAMO_BUILD:-$root/build}")
question="What is the capital of France?"

work=$(mktemp -d)
installed=()
clean_up() {
  ((${#installed[@]} == 0)) || dpkg --purge "${installed[@]}" >&2
  rm -rf "$work"
}
trap clean_up EXIT

install_debs() {
  ((${#installed[@]} == 0)) || return 0
  ! is_installed 'dynamo|dynamo-dev|dynamo-cuda' || fail "dynamo is installed already, and this check would remove it"
  if [[ -z ${DYNAMO_BUILD:-} ]]; then
    [[ -f $build_folder/build.ninja ]] || configure release -DDYNAMO_TESTS=OFF
    build "$build_folder"
  fi
  cpack --config "$build_folder/CPackConfig.cmake" -B "$work" >&2
  local file
  for file in "$work"/*.deb; do
    installed+=("$(dpkg-deb --field "$file" Package)")
  done
  dpkg --install "$work"/*.deb >&2
}

# Runs a command in a mount namespace of its own, where the checkout and the build are empty folders.
without_checkout() {
  # shellcheck disable=SC2016
  env --chdir="$work" unshare --mount \
    sh -c 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"' - "$build_folder" "$root" "$@"
}

expect_paris() {
  [[ $2 == *Paris* ]] || fail "$1 answered: $2"
  say "$1 works"
}

check_serving() {
  cat >"$work/serve.sh" <<'END'
set -euo pipefail
timeout 900 /usr/bin/dynamo-run disaggregated --http-port 0 >banner &
trap 'kill $! && wait $!' EXIT
until url=$(sed -n 's/^Listening on //p' banner) && [[ -n $url ]]; do
  kill -0 $!
  sleep 0.2
done
curl --silent --show-error --noproxy '*' --max-time 300 "$url/v1/chat/completions" --json '{"temperature": 0,
  "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_tokens": 16, "messages": [{"role": "user", "content": "'"$1"'"}]}'
END
  touch "$work/banner"
  local reply
  reply=$(without_checkout bash serve.sh "$question")
  expect_paris serve "$reply"
}

# check_embedding NAME CMAKE_LINES RUNNER...: builds and runs one of the examples as a project of its own.
check_embedding() {
  local name=$1 project=$work/$1 answer
  mkdir -p "$project"
  cp "$root/examples/build_graph.cpp" "$project/main.cpp"
  cat >"$project/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)
$2
add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE dynamo::dynamo)
END
  shift 2
  "$@" cmake -S "$project" -B "$project/build" -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING >&2
  "$@" ninja -C "$project/build" -j "$(job_count)" outside >&2
  answer=$("$@" timeout 900 "$project/build/outside" HuggingFaceTB/SmolLM2-135M-Instruct "$question")
  expect_paris "$name" "$answer"
}

packages["packaging"]="curl dpkg-dev file git"
install_packages build packaging
for part in "$@"; do
  case $part in
    serve)
      install_debs
      check_serving
      ;;
    find-package)
      install_debs
      check_embedding "$part" "find_package(dynamo CONFIG REQUIRED)" without_checkout
      ;;
    fetch-content)
      check_embedding "$part" "include(FetchContent)
FetchContent_Declare(dynamo GIT_REPOSITORY \"file://$root\" GIT_TAG $(git -C "$root" rev-parse HEAD))
FetchContent_MakeAvailable(dynamo)" env
      ;;
  esac
done
