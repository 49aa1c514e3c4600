#!/usr/bin/env bash
# Usage: deploy/bundle.sh FOLDER [LIBRARY...]
#
# Makes the installation in FOLDER self-contained: it gets the loader and every library that bin/dynamo-run and the CUDA
# module need, and then runs in any image, at that same path. A LIBRARY is a further one that is opened at run time,
# such as libnccl.so.2. NVIDIA's driver is left out, since it must match the host's kernel. Needs patchelf.
set -euo pipefail
shopt -s nullglob
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/../scripts/common.sh"

(($# > 0)) || fail "usage: deploy/bundle.sh FOLDER [LIBRARY...]"
command -v patchelf >/dev/null || fail "patchelf is not on the PATH"
folder=$(realpath --no-symlinks -- "$1")
program=$folder/bin/dynamo-run
[[ -x $program ]] || fail "$program is missing; run cmake --install first"
loader=$(patchelf --print-interpreter "$program")
[[ $loader != "$folder"/* ]] || fail "$folder is a bundle already"

# Prints the name and the path of each library that a file needs.
needed_by() {
  local listing name path
  listing=$(ldd "$1") || fail "$1 is not a program or a shared library"
  while read -r name _ path; do
    [[ $name != libcuda.so.* && $name != libnvidia-* ]] || continue
    [[ $path == /* ]] || fail "$1 needs $name, which is not found"
    echo "$name ${path% (*}"
  done < <(grep -F ' => ' <<<"$listing" | grep -vF "${loader##*/}")
}

# The source of each file, by its path below lib/.
declare -A sources=([${loader##*/}]=$loader)

add_needs_of() {
  local needs name path
  needs=$(needed_by "$1")
  while read -r name path; do
    [[ -z $name ]] || sources[$name]=${sources[$name]:-$path}
  done <<<"$needs"
}

# add SUBFOLDER FILE...
add() {
  local file
  for file in "${@:2}"; do
    sources[$1${file##*/}]=$file
    add_needs_of "$file"
  done
}

modules=("$folder"/lib/dynamo/*.so)
for file in "$program" "${modules[@]}"; do
  add_needs_of "$file"
done
add "" "${@:2}"
# The driver asks for these parts of the C library, and the image's own would not fit our loader.
add "" "${sources[libc.so.6]%/*}"/{libdl.so.2,libpthread.so.0,librt.so.1}
# UCX looks for its modules beside its own library. libibverbs looks for its providers by name.
add ucx/ "${sources[libucs.so.0]%/*}"/ucx/*.so.0
[[ ! -v sources[libibverbs.so.1] ]] || add "" "${sources[libibverbs.so.1]%/*}"/libibverbs/*.so

for name in "${!sources[@]}"; do
  install -D "${sources[$name]}" "$folder/lib/$name"
done

# Unlike a RUNPATH, the program's RPATH comes before LD_LIBRARY_PATH and serves every library that has none.
for file in "$folder"/lib/{,ucx/}*.so* "${modules[@]}"; do
  [[ -z $(patchelf --print-rpath "$file") ]] || patchelf --remove-rpath "$file"
done
patchelf --force-rpath --set-rpath "$folder/lib:$folder/lib/ucx" "$program"
# A wrapper that ran the loader would not do: the program starts its children through /proc/self/exe.
patchelf --set-interpreter "$folder/lib/${loader##*/}" "$program"

# The licences and versions of what came from Debian's packages, which may list a file under /lib or /usr/lib.
mapfile -t patterns < <(realpath -- "${sources[@]}" | sed 's|^/usr||; s|^|*|')
mapfile -t owners < <(dpkg-query --search "${patterns[@]}" 2>/dev/null | grep -v ^diversion | cut -d: -f1 | sort -u)
for package in "${owners[@]}"; do
  notice=/usr/share/doc/$package/copyright
  [[ ! -f $notice ]] || install -D --mode=644 "$notice" "$folder${notice#/usr}"
done
mkdir -p "$folder/share/doc"
((${#owners[@]} == 0)) || dpkg-query --show "${owners[@]}" >"$folder/share/doc/packages.txt"

"$program" --version >/dev/null || fail "the bundled program does not start"
