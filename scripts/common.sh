# shellcheck shell=bash
# Sourced by the scripts beside it. Nothing here reads stdin, writes to stdout or changes directory.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
python=$root/.venv/bin/python

# Debian 12's packages, by purpose. Of "a|b", either will do and a is installed.
declare -A packages=(
  [build]="ca-certificates ccache cmake g++ ninja-build pkgconf protobuf-compiler
    libabsl-dev libcaf-dev libcli11-dev libcpp-httplib-dev libcurl4-openssl-dev|libcurl4-gnutls-dev libfmt-dev
    libhwy-dev libjpeg62-turbo-dev libpcre2-dev libpng-dev libprotobuf-dev libpugixml-dev libspdlog-dev libssl-dev
    libucx-dev libutf8proc-dev libwebp-dev libxxhash-dev libyaml-cpp-dev libzmq3-dev nlohmann-json3-dev
    prometheus-cpp-dev python3-pip"
  [test]="chromium doctest-dev fonts-dejavu-core iproute2 openssl python3-venv"
  [lint]="clang-format-19 clang-tidy-19 clang-tools-19 shellcheck"
)

say() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
}

fail() {
  say "$@"
  exit 1
}

is_debian_12() {
  grep -qsx 'ID=debian' /etc/os-release && grep -qsx 'VERSION_ID="12"' /etc/os-release
}

is_installed() {
  local choices
  IFS='|' read -ra choices <<<"$1"
  [[ $(dpkg-query --show --showformat='<${db:Status-Status}>' "${choices[@]}" 2>/dev/null) == *'<installed>'* ]]
}

# install_packages PURPOSE...
install_packages() {
  local purpose package missing=() sudo=()
  for purpose in "$@"; do
    for package in ${packages[$purpose]}; do
      is_installed "$package" || missing+=("${package%%|*}")
    done
  done
  ((${#missing[@]} > 0)) || return 0

  if ! is_debian_12; then
    say "this is not Debian 12; if the build fails, install your system's equivalents of: ${missing[*]}"
    return 0
  fi
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "run this as root first: apt-get install --no-install-recommends ${missing[*]}"
    sudo=(sudo)
  fi
  say "installing ${missing[*]}"
  local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes -o DPkg::Lock::Timeout=120)
  # One dead source fails the update, although Debian's own may be all that is needed.
  "${apt[@]}" update </dev/null >&2 || say "apt-get update failed; trying with the package lists as they are"
  # Among the recommended packages is rdma-core, which starts daemons.
  "${apt[@]}" install --no-install-recommends --no-remove "${missing[@]}" </dev/null >&2 ||
    fail "cannot install ${missing[*]}"
}

# Installing etcd-server would start etcd as a service of the system, so the program alone is taken from the package.
fetch_etcd() {
  local folder=$root/.cache/bin
  if [[ -x $folder/etcd ]] || command -v etcd >/dev/null; then
    return 0
  elif ! is_debian_12; then
    say "the tests of clusters are skipped unless etcd 3.4 or later is on the PATH"
    return 0
  fi
  say "unpacking etcd into $folder"
  mkdir -p "$folder"
  (
    work=$(mktemp -d "$folder/etcd.XXXXXX") && cd "$work" || exit
    trap 'rm -rf "$work"' EXIT
    apt=(apt-get --quiet -o "APT::Sandbox::User=$(id -un)")
    if ! "${apt[@]}" download etcd-server; then
      # The system's package lists are missing or old. Lists of our own need no root.
      mkdir -p lists/partial
      apt+=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
      "${apt[@]}" update || say "apt-get update failed; trying with the lists that it got"
      "${apt[@]}" download etcd-server || exit
    fi
    dpkg-deb --extract etcd-server_*.deb files && mv files/usr/bin/etcd "$folder/etcd"
  ) </dev/null >&2 || fail "cannot fetch the package etcd-server"
}

# from_conda NAME PROGRAM PACKAGE...
# Installs what Debian lacks from conda-forge into .cache/NAME, and links the program into .cache/bin.
from_conda() {
  local name=$1 program=$2 folder=$root/.cache/$1
  shift 2
  if [[ $(cat "$folder/packages.txt" 2>/dev/null) != "$*" ]]; then
    if ! command -v micromamba >/dev/null; then
      say "without micromamba on the PATH, $* cannot be installed; tests that do not find it are skipped"
      return 0
    fi
    say "installing $* into $folder"
    rm -rf "$folder"
    micromamba create --quiet --yes --no-pyc --prefix "$folder" --override-channels --channel conda-forge "$@" \
      </dev/null >&2 || fail "cannot install $* from conda-forge"
    echo "$*" >"$folder/packages.txt"
  fi
  mkdir -p "$root/.cache/bin"
  [[ -z $program ]] || ln -sfn "../$name/bin/$program" "$root/.cache/bin/$program"
}

# The servers that the tests start, beside etcd.
fetch_test_servers() {
  from_conda seaweedfs weed seaweedfs=4.09 # Version 4.18 stalls writes for 15 s after it starts.
  from_conda kubernetes kube-apiserver kubernetes-server=1.34.3
  from_conda llamacpp llama-server 'llama.cpp=9222=cpu*'
  from_conda diffusers "" python=3.12 'pytorch-cpu=2.13.0=cpu_generic*' numpy=2.5.4
  if [[ -x $root/.cache/diffusers/bin/python ]]; then
    install_requirements "$root/.cache/diffusers" diffusers --no-compile --no-deps --root-user-action=ignore
  fi
}

# install_requirements ENVIRONMENT PURPOSE [PIP_OPTION...]
install_requirements() {
  local wanted=$root/scripts/requirements/$2.txt installed=$1/installed-$2.txt
  cmp -s "$wanted" "$installed" && return
  say "installing $wanted"
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:3}" --requirement "$wanted" </dev/null >&2
  cp "$wanted" "$installed"
}

# install_python_packages PURPOSE..., each a file in scripts/requirements/
install_python_packages() {
  local purpose base=python3
  if ! "$python" -m pip --version &>/dev/null; then
    is_debian_12 && base=/usr/bin/python3
    "$base" -m venv --clear "$root/.venv" >&2
  fi
  for purpose in "$@"; do
    install_requirements "$root/.venv" "$purpose"
  done
}

# Prints how many compilers to run at once: one for each core, as far as memory allows.
job_count() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local job_bytes=$((1 << 30)) free_kib limit_bytes cores count
  free_kib=$(sed -n 's/^MemAvailable: *\([0-9]*\) kB$/\1/p' /proc/meminfo)
  count=$((free_kib * 1024 / job_bytes))
  limit_bytes=$(cat /sys/fs/cgroup/memory.max 2>/dev/null) || true
  if [[ $limit_bytes =~ ^[0-9]+$ ]] && ((limit_bytes / job_bytes < count)); then
    count=$((limit_bytes / job_bytes))
  fi
  # nproc obeys OpenMP's variables, which say nothing about compilers.
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  echo $((count < 1 ? 1 : count < cores ? count : cores))
}

# Runs a command on the build folder, which two scripts must not change at once.
with_build_lock() {
  flock --close "$root/CMakeLists.txt" "$@" </dev/null >&2
}

# configure PRESET [CMAKE_ARGUMENT...]
configure() {
  with_build_lock cmake -S "$root" --log-level=WARNING --preset "$@"
}

# build FOLDER [TARGET...]
build() {
  with_build_lock ninja -C "$1" -j "$(job_count)" "${@:2}"
}
