# shellcheck shell=bash
# Sourced by the scripts beside it. Nothing here reads stdin, writes to stdout or changes directory.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
python=$root/.venv/bin/python

# Debian 12's packages, by purpose. Of "a|b", either will do and a is installed.
declare -A packages=(
  [build]="ca-certificates ccache cmake g++ ninja-build pkgconf protobuf-compiler
    libabsl-dev libcaf-dev libcli11-dev libcpp-httplib-dev libcurl4-openssl-dev|libcurl4-gnutls-dev libfmt-dev
    libhwy-dev libjpeg62-turbo-dev libpcre2-dev libpng-dev libprotobuf-dev libpugixml-dev libspdlog-dev libssl-dev
    libucx-dev libutf8proc-dev libwebp-dev libxxhash-dev libyaml-cpp-dev nlohmann-json3-dev prometheus-cpp-dev"
  [test]="doctest-dev iproute2 python3-venv"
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

# Debian has no S3 server, so this one comes from conda-forge. Version 4.18 stalls writes for 15 s after it starts.
fetch_seaweedfs() {
  local version=4.09
  local folder=$root/.cache/seaweedfs-$version
  if [[ ! -x $folder/bin/weed ]]; then
    if ! command -v micromamba >/dev/null; then
      command -v weed >/dev/null ||
        say "the tests of the object store are skipped unless micromamba or SeaweedFS $version is on the PATH"
      return 0
    fi
    say "installing SeaweedFS into $folder"
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "seaweedfs=$version" \
      </dev/null >&2 || fail "cannot install SeaweedFS $version from conda-forge"
  fi
  mkdir -p "$root/.cache/bin"
  ln -sfn "../seaweedfs-$version/bin/weed" "$root/.cache/bin/weed"
}

# install_python_packages PURPOSE..., each a file in scripts/requirements/
install_python_packages() {
  local purpose base=python3
  if ! "$python" -m pip --version &>/dev/null; then
    is_debian_12 && base=/usr/bin/python3
    "$base" -m venv --clear "$root/.venv" >&2
  fi
  for purpose in "$@"; do
    local wanted=$root/scripts/requirements/$purpose.txt installed=$root/.venv/installed-$purpose.txt
    cmp -s "$wanted" "$installed" && continue
    say "installing $wanted"
    "$python" -m pip install --quiet --disable-pip-version-check --requirement "$wanted" </dev/null >&2
    cp "$wanted" "$installed"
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
