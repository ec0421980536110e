#!/bin/bash
# Tests and measures the CUDA back end on a real GPU. The two halves may run on two machines.
#
#   check.sh build DIR                 needs Rust and the CUDA toolkit; puts the programs in DIR
#   check.sh run DIR OUT [STEP]...     needs the GPU, compute-sanitizer and PyTorch
#
# Steps: tests sanitizer matmuls depth small-gpu cpu. All of them take an 80 GB GPU, 128 GB of RAM
# and about ten minutes. Each benchmark writes lines of JSON to OUT/STEP.jsonl.
set -euo pipefail
here=$(dirname "$0")

build() {
    mkdir -p "$1"
    ${CARGO:-cargo} build --bins --tests --message-format json-render-diagnostics \
        --workspace --features deltafin-model/cuda |
        sed -En 's/.*"executable":"([^"]*\/(deltafin_kernels|deltafin_model|model|engine|gpu-bench)(-[0-9a-f]+)?)".*/\1 \2/p' |
        while read -r path name; do strip -o "$1/$name" "$path"; done
}

step() {
    case $1 in
    tests)
        "$bin/deltafin_kernels" gpu::
        "$bin/model" gpu:: same_bits::threads same_bits::other same_bits::staged long_passes:: goldens::
        "$bin/deltafin_model" dspark
        "$bin/engine" snapshots:: prefixes:: sessions::
        "$bin/model" --ignored gpu::
        ;;
    sanitizer)
        local check=(compute-sanitizer --error-exitcode 1 --tool)
        "${check[@]}" memcheck "$bin/deltafin_kernels" gpu::tests
        "${check[@]}" memcheck "$bin/model" gpu::cuts gpu::chunks gpu::a_pass gpu::the_least
        # Opening the GPU launches every kernel, so one small test covers them all. Copies to the
        # host take along the padding between a launch's outputs, which nothing writes or uses.
        for tool in racecheck synccheck "initcheck --check-api-memory-access no"; do
            "${check[@]}" $tool "$bin/deltafin_kernels" gpu::tests::every_mxfp4
        done
        ;;
    matmuls) { python3 "$here/baseline.py" && "$bin/gpu-bench" matmuls; } | tee "$out/$1.jsonl" ;;
    depth) "$bin/gpu-bench" depth '{"resident": true, "tokens": 12, "prompts": [512, 8192]}' | tee "$out/$1.jsonl" ;;
    small-gpu) "$bin/gpu-bench" depth '{"vram": 23, "ram": 64, "tokens": 8, "prompts": [2000, 20000]}' | tee "$out/$1.jsonl" ;;
    cpu) "$bin/gpu-bench" depth '{"cpu": true, "ram": 64, "tokens": 4}' | tee "$out/$1.jsonl" ;;
    *) echo "there is no step $1" >&2 && exit 2 ;;
    esac
}

case ${1:-}:$# in
build:2) build "$2" ;;
run:[3-9])
    bin=$2 out=$3 && shift 3
    mkdir -p "$out"
    [ $# -gt 0 ] || set -- tests sanitizer matmuls depth small-gpu cpu
    for name; do step "$name"; done
    ;;
*) sed -n '2,8s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
