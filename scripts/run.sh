#!/usr/bin/env bash
# Usage: scripts/run.sh [dynamo-run arguments]
#
# Installs what is missing, builds dynamo-run and starts it, on configs/disaggregated.yaml unless told otherwise.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"

# Whether the arguments say what to run, with a graph file, a subcommand or out=.
names_own_graph() {
  while (($# > 0)); do
    case $1 in
      --*=* | --help | --version | --dot | --json | in=*) ;;
      --*) (($# == 1)) || shift ;; # The next argument is this option's value.
      -*) ;;
      *) return 0 ;;
    esac
    shift
  done
  return 1
}

install_packages build
[[ -f $root/build/build.ninja ]] || configure release -DDYNAMO_TESTS=OFF
build "$root/build" dynamo-run

names_own_graph "$@" || set -- "$root/configs/disaggregated.yaml" "$@"
exec "$root/build/dynamo-run" "$@"
