#!/usr/bin/env bash
# What CI cannot run: checks and timings on an NVIDIA card. Each step has a process, a time limit
# and a log of its own, so that a hung kernel costs only its step. docs/building.md lists the stages.
#   [BUILD=build] [LOGS=build/gpu-logs] [SHARDS=4] [ONLY=REGEX] scripts/check-gpu.sh STAGE...
set -uo pipefail
cd "$(dirname "$0")/.." || exit
build=$(realpath "${BUILD:-build}")
logs=${LOGS:-$build/gpu-logs}
python=$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)
selftest=("$build/bin/kernelserve-selftest" --device cuda:0)
export KERNELSERVE_PROGRAM=$build/bin/kernelserve KERNELSERVE_TEST_DEVICE=cuda:0
served=(env KERNELSERVE_SOCKET="$(mktemp -u)" scripts/with-server.sh "$KERNELSERVE_PROGRAM")
export PYTHONPATH=$PWD/client/python/src${PYTHONPATH:+:$PYTHONPATH}
mkdir -p "$logs"
failed=()

# run NAME SECONDS COMMAND...
run() { timeout --kill-after 5 "$2" "${@:3}" </dev/null >"$logs/$1.log" 2>&1; }

# report NAME EXIT_STATUS
report() {
  (($2 == 0)) || failed+=("$1")
  echo "== $1"
  grep -v '^skip\|^pass' "$logs/$1.log" | tail -n 6
}

# step NAME SECONDS COMMAND...
step() {
  [[ $1 =~ ${ONLY:-} ]] || return 0
  run "$@"
  report "$1" $?
}

# The same for a selftest, whose shards run at once.
sharded() {
  local shards=${SHARDS:-4} i jobs=()
  for ((i = 1; i <= shards; i++)); do
    run "$1.$i" "${@:2}" --shard "$i/$shards" &
    jobs[i]=$!
  done
  for i in "${!jobs[@]}"; do
    wait "${jobs[i]}"
    report "$1.$i" $?
  done
}

stage_kernels() { sharded selftest 600 "${selftest[@]}" --all-configs --verbose; }

stage_large() { sharded large 1800 "${selftest[@]}" --tier large; }

stage_memcheck() {
  sharded memcheck 900 compute-sanitizer --error-exitcode 1 "${selftest[@]}" --tier small
}

stage_speed() { step speed 1800 python3 bench/compare.py; }

stage_cliffs() { step cliffs 560 python3 bench/cliffs.py --seed "${SEED:-0}"; }

stage_local() {
  step local 300 python3 -m pytest -q -ra client/python/tests/test_torch_{local,library}.py
  step drop_ins 600 "${served[@]}" python3 bench/drop_ins.py
}

stage_server() {
  step e2e 200 "$build/bin/kernelserve-e2e-test"
  step command 120 "$python" -m pytest -q tests/e2e/test_command.py
  step faults 120 "$python" -m pytest -s tests/e2e -k real_gpu
  step python 300 python3 -m pytest -q -ra client/python/tests -k 'torch or sharing or ops or programs or decoder'
  step kserve 120 "$python" -m pytest -q tests/kserve -k on_a_card
  step plugin 200 tests/install/plugin_test.sh "$build"
}

stage_transport() {
  for name in bulk shared latency rate soak replicas; do
    step $name 300 "$build/bin/kernelserve-transport" $name --device cuda:0
  done
  step mixed 400 "$build/bin/kernelserve-transport" mixed --seconds 300 --device cuda:0
  step python.shared 120 "${served[@]}" python3 bench/python_sharing.py rate
  step python.ipc 120 "${served[@]}" python3 bench/python_sharing.py trimul
  step python.latency 120 "${served[@]}" python3 bench/python_latency.py
  step python.transfer 120 "${served[@]}" python3 bench/python_transfer.py
  step python.programs 200 "${served[@]}" python3 bench/program_call.py
  step python.tokens 600 "${served[@]}" python3 bench/tokens.py
}

for stage in "${@:-none}"; do
  if ! declare -F "stage_$stage" >/dev/null; then
    echo "Name stages among: kernels large memcheck speed cliffs local server transport" >&2
    exit 2
  fi
done
for stage in "$@"; do "stage_$stage"; done
if ((${#failed[@]} > 0)); then
  echo "FAILED, with logs in $logs: ${failed[*]}" >&2
  exit 1
fi
