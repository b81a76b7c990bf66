#!/usr/bin/env bash
# The GPU tests in parallel and then the GPU benchmark, within ten minutes and without a network.
#
#     benchmarks/gpu.sh [WHEELS]
#
# It runs on the machine's own Python (or $PYTHON), which needs a CUDA build of torch, pytest-xdist
# and pytest-timeout. WHEELS is a folder with the other dependencies that it lacks; they are unpacked
# under build/. TEST_DEVICE=cpu SIZES=tiny checks the script itself.
set -euo pipefail
wheels=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD:$PWD/build/site PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

if [[ $wheels ]]; then
  "$python" -m pip install -q --no-index --no-deps --upgrade --target build/site "$wheels"/*.whl
fi
"$python" setup.py -q egg_info build_ext --inplace

# Runs Python until the script is $1 seconds old. A stage that fails does not stop the next.
status=0
stage() {
  local left=$(($1 - SECONDS))
  timeout --signal INT --kill-after 10 $((left > 0 ? left : 1)) "$python" "${@:2}" || {
    echo "Failed or out of time after $SECONDS s: ${*:2}"
    status=1
  }
}

# Other folders are not even collected: their tests import tools that this machine need not have.
mapfile -t folders < <(grep -rl --include '*.py' 'mark\.gpu' tests | xargs dirname | sort -u)
# A test runs up to five processes. The one that reads the GPU's free memory must run alone.
alone=test_sleep_frees_the_device
stage 220 -m pytest -q -m gpu -k "not $alone" -n $((($(nproc) + 1) / 2)) "${folders[@]}"
stage 280 -m pytest -q -m gpu -k "$alone" tests/gpu
for size in ${SIZES:-8B 2B}; do
  stage 570 -m benchmarks.gpu --size "$size" --device "${TEST_DEVICE:-cuda:0}"
done
exit $status
