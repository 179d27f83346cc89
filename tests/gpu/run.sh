#!/usr/bin/env bash
# Runs the tests that need a GPU, with what is already installed:  run.sh [--rig] PYTHON
set -euo pipefail
cd "$(dirname "$0")/../.."
fail() {
    echo "test-gpu: $1" >&2
    exit 1
}

prefix=()
if [[ $1 == --rig ]]; then
    shift
    rig=${UNHANG_RIG:-${UNHANG_TOOLS:-$HOME/.cache/unhang-test-tools}/rig}
    [[ -e $rig/build/python ]] || fail "no rig is built in $rig: run make tools, or set UNHANG_RIG"
    prefix=("$rig/run.sh" --)
    JOB_PYTHON=$(readlink "$rig/build/bin")/python
    RIG_STATE=$(mktemp -d)
    trap 'rm -rf "$RIG_STATE"' EXIT
    export RIG_STATE RIG_GPUS=2 RIG_PROXY=1
fi

# By its full path, because the rig puts its own Python first on PATH.
python=$("$1" -c 'import sys; print(sys.executable)')
packages=$PWD/.tools/gpu-packages
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH}
[[ ! -d $packages ]] || export PYTHONPATH=$PYTHONPATH:$packages PATH=$PATH:$packages/bin
"$python" -c 'import hypothesis, pytest, pytest_timeout, pynvml, unhang.diagnose.doctor, unhang.cli.main' ||
    fail "$python lacks pytest or unhang's dependencies: set PYTHON, or bring the folder of make gpu-packages"

sees_a_gpu='import sys, torch; assert torch.cuda.is_available(); print(sys.executable)'
found=
for candidate in "${JOB_PYTHON:-$python}" "${JOB_PYTHON:-python3}"; do
    found=$("${prefix[@]}" "$candidate" -c "$sees_a_gpu" 2>/dev/null) && break
done
[[ $found ]] || fail "found no Python whose torch sees a GPU: set JOB_PYTHON, or try the rig with RIG=1"

mkdir -p "${OUT:=gpu-results}"
OUT=$(cd "$OUT" && pwd)
export JOB_PYTHON=$found OUT
echo "test-gpu: jobs run under $JOB_PYTHON, and what is seen is saved in $OUT"
"${prefix[@]}" "$python" -m pytest tests/gpu -m gpu -rfEs --durations 5 --junitxml "$OUT/results.xml"
