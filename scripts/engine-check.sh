#!/usr/bin/env bash
# Usage: scripts/engine-check.sh [PYTEST_ARGUMENT...]
#
# Tests dynamo-run against real vLLM and SGLang servers on the CPU. The first run installs both into .cache/engines,
# which takes 12 GB. DYNAMO_BUILD names a folder that has the program already; without it, the program is built.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

engines=$root/.cache/engines

# install_engine NAME VERSION
install_engine() {
  local folder=$engines/$1
  [[ -e $folder/installed-$2 ]] && return
  say "installing $1 $2 into $folder"
  "$python" -m venv "$folder"
  # pip cannot leave a dependency out.
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.14.0
  "$folder/bin/uv" pip install --quiet --system-certs --python "$folder/bin/python" \
    --excludes tests/engines/unneeded.txt "$1==$2"
  touch "$folder/installed-$2"
}

cd "$root"
if [[ -z ${DYNAMO_BUILD:-} ]]; then
  install_packages build
  configure release
  build build dynamo-run
fi
install_packages test
install_python_packages test
install_engine vllm 0.36.0
install_engine sglang 1.0.1
"$engines/vllm/bin/hf" download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' \
  --include model.safetensors >/dev/null

# The engines open ports on every interface, so they get a network that has only loopback.
isolate=(unshare --net)
((EUID == 0)) || isolate+=(--map-root-user)
PYTHONPATH=$root/tests/e2e exec "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' sh \
  "$python" -m pytest tests/engines "$@"
