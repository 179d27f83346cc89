#!/usr/bin/env bash
# The CUDA build of torch (5.5 GB), and the stand-in for GPUs in tests/rig on which it runs.
set -euo pipefail
source=$(cd "$(dirname "$0")/../rig" && pwd)
tools=${UNHANG_TOOLS:-$HOME/.cache/unhang-test-tools}
venv=$tools/cuda-torch
rig=$tools/rig
packages=(torch==2.14.1 numpy)

fail() {
    echo "the rig needs $1" >&2
    exit 1
}

if [[ -n ${UNHANG_RIG-} ]]; then
    [[ -e $UNHANG_RIG/build/python ]] || fail "to be built in $UNHANG_RIG, which UNHANG_RIG names: run its build.sh"
    exit 0
fi

# Checked before the download, which is long.
[[ $(uname -sm) == "Linux x86_64" ]] || fail "Linux on x86-64"
compiler=${CXX:-g++}
version=$("$compiler" -dumpversion 2>/dev/null) || fail "g++ 11 or later, and there is no $compiler (set CXX)"
((${version%%.*} >= 11)) || fail "g++ 11 or later, and $compiler is $version (set CXX)"
cuda=${CUDA_HOME:-/usr/local/cuda}
grep -Eqs '^#define +CUDART_VERSION +13[0-9]{3}' "$cuda/include/cuda_runtime_api.h" ||
    fail "the headers of CUDA 13, and $cuda/include lacks them (set CUDA_HOME)"

if [[ $(cat "$venv/.ready" 2>/dev/null) != "${packages[*]}" ]]; then
    rm -rf "$venv" "$rig"
    python -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-cache-dir "${packages[@]}"
    echo "${packages[*]}" >"$venv/.ready"
fi

# Built in a copy, so that checkouts share one build for as long as their sources are the same.
wanted=$(cd "$source" && cat ./*.sh src/* | sha256sum)
if [[ $(cat "$rig/.ready" 2>/dev/null) != "$wanted" ]]; then
    rm -rf "$rig"
    mkdir -p "$rig"
    cp -R "$source"/*.sh "$source/src" "$rig"
    "$rig/build.sh" "$venv/bin/python"
    echo "$wanted" >"$rig/.ready"
fi
