#!/usr/bin/env bash
# Runs the GPU tests, compute-sanitizer, the GPU benchmark and the tile sweep from a bare checkout, with no network and
# without installing anything. A step's processes compile in parallel, and hold a GPU lock while they measure.
#
#   scripts/gpu.sh [STEP...]
#
# By default the steps are: tests forward backward tiles. They divide the time limit SECONDS_IN_ALL (570), so fewer
# steps get more time each; a step that times out keeps its partial results. The step `model` compiles an entire model
# twice, and needs a separate run. Results are written incrementally to the directory OUT (gpu-results). PYTHON is the
# interpreter, and BENCH contains extra arguments for every benchmark.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
mkdir -p "${OUT:-gpu-results}" && output_dir=$(cd "${OUT:-gpu-results}" && pwd) || exit
cd "$root" || exit

declare -A time_weights=([tests]=4 [forward]=7 [backward]=7 [tiles]=1 [model]=15)
steps=("$@")
((${#steps[@]})) || steps=(tests forward backward tiles)
remaining_weight=0
for step in "${steps[@]}"; do
    [[ -v time_weights[$step] ]] || { echo "unknown step $step: choose among ${!time_weights[*]}" >&2; exit 2; }
    ((remaining_weight += time_weights[$step]))
done

# torch finds the backend by its entry point, for which a distribution's metadata on the path is enough.
site_dir=$(mktemp -d) && trap 'rm -rf "$site_dir"' EXIT
mkdir "$site_dir/moe_compile-0.dist-info"
printf 'Metadata-Version: 2.1\nName: moe-compile\nVersion: 0\n' >"$site_dir/moe_compile-0.dist-info/METADATA"
sed -n '/^\[project.entry-points.torch_dynamo_backends\]/,/^$/{s/project.entry-points.//; s/"//g; p}' pyproject.toml \
    >"$site_dir/moe_compile-0.dist-info/entry_points.txt"
export PYTHONPATH=$root:$site_dir${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1 # the parallelism is in the processes

has_module() { "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }
[[ ${BENCH:-} == *"--device cpu"* ]] || "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" ||
    { echo "$python finds no GPU" >&2; exit 1; }

# Start a command in the background, with a timeout at the step's deadline.
start_job() {
    local log=$output_dir/$1
    shift
    echo "== $*" >>"$log"
    timeout --kill-after 5 $((deadline > SECONDS ? deadline - SECONDS : 1)) "$@" >>"$log" 2>&1 &
    job_ids+=($!)
}

wait_for_jobs() {
    local job_id exit_code
    for job_id in "${job_ids[@]}"; do
        wait "$job_id"
        exit_code=$?
        if ((exit_code == 124 || exit_code == 137)); then timed_out=1; elif ((exit_code)); then failed=1; fi
    done
    job_ids=()
}

start_bench() {
    # shellcheck disable=SC2086
    start_job bench.log "$python" -m moe_compile bench "$@" --out "$output_dir/results.jsonl" ${BENCH:-}
}

start_layer_bench() { start_bench "$@" --budget 0.15 --lock "$site_dir/device.lock"; }

# Benchmark each layer with these arguments. transformers' loop over the experts is a baseline only for layers with few
# experts: with more, its backward takes seconds, and it recompiles for each routing.
start_layer_benches() {
    local layer skipped
    for layer in granite mixtral gpt-oss-20b olmoe qwen1.5-moe qwen3-30b qwen3-next deepseek-v3; do
        skipped=(eager+inductor)
        [[ $layer == mixtral || $layer == gpt-oss-20b ]] || skipped+=(eager)
        if [[ $layer == deepseek-v3 ]]; then # one process, since its weights take 23 GB
            start_layer_bench "$layer" "$@" --skip liger "${skipped[@]}"
            continue
        fi
        start_layer_bench "$layer" "$@" --tokens 1 16 128 --skip liger "${skipped[@]}"
        [[ $layer == qwen3-30b || $layer == olmoe || $layer == granite ]] || skipped+=(liger)
        start_layer_bench "$layer" "$@" --tokens 2048 8192 32768 --skip batched_mm batched_mm+inductor "${skipped[@]}"
    done
}

run_tests_step() {
    has_module pytest || { echo "pytest is not installed" >>"$output_dir/tests.log"; failed=1; return; }
    local pytest=("$python" -m pytest -v -rfE --tb=short -p no:cacheprovider) workers=()
    has_module xdist && workers=(-n 14)
    start_job tests.log "${pytest[@]}" "${workers[@]}" -m "gpu or sanitized" tests/kernels/triton \
        tests/runtime/test_cuda_graphs.py tests/passes/graph/test_top_k.py
    if command -v compute-sanitizer >/dev/null; then
        # Without torch's caching allocator, each tensor is a separate allocation with checked bounds.
        start_job sanitizer.log env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
            "${pytest[@]}" -m sanitized tests/kernels/triton
    else
        echo "compute-sanitizer is not installed" | tee -a "$output_dir/sanitizer.log" >&2
    fi
    wait_for_jobs
    ((timed_out)) && failed=1 # tests that did not finish have not passed
}

run_forward_step() { start_layer_benches; }

run_backward_step() { start_layer_benches --backward; }

run_tiles_step() {
    local tier
    for tier in gemv decode small medium large; do
        start_job tiles.log "$python" -m moe_compile.kernels.triton.sweep "$output_dir/tiles.json" --tier $tier \
            --seconds $((deadline - SECONDS - 15)) --lock "$site_dir/device.lock"
    done
}

run_model_step() {
    TORCHINDUCTOR_COMPILE_THREADS=$(env -u OMP_NUM_THREADS nproc) start_bench moe_compile.bench.architectures:granite --random-weights \
        -o mode=reduce-overhead --budget 2 --skip inductor
}

job_ids=()
status=0 summary=
for step in "${steps[@]}"; do
    start=$SECONDS timed_out=0 failed=0
    deadline=$((SECONDS + (${SECONDS_IN_ALL:-570} - SECONDS) * time_weights[$step] / remaining_weight))
    ((remaining_weight -= time_weights[$step]))
    "run_${step}_step"
    wait_for_jobs
    line="$step: $((SECONDS - start)) s$( ((timed_out)) && echo ', out of time')$( ((failed)) && echo ', FAILED')"
    echo "$line" >&2
    summary+=$line$'\n'
    ((status |= failed))
done

if [[ -s $output_dir/results.jsonl ]]; then
    chart=()
    has_module matplotlib && chart=(--chart "$output_dir/chart.png")
    "$python" -m moe_compile bench "$output_dir/results.jsonl" "${chart[@]}" | tee "$output_dir/tables.md" | tr -s ' -'
fi
[[ -f $output_dir/tests.log ]] && grep -E '^(FAILED|ERROR) |^=+ .*(passed|failed|error)' "$output_dir/tests.log" | tail -n 20
[[ -f $output_dir/sanitizer.log ]] && tail -n 2 "$output_dir/sanitizer.log"
printf '%s' "$summary"
exit $status
