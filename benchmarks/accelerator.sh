#!/usr/bin/env bash
# The benchmarks on this machine's accelerator, in at most 8 minutes, from a checkout and without
# data. With the argument "tests" it runs compare-numerics and the array tests instead.
# Packages in .offline/ are used too: docs/contributing.md says how to fill it.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/.offline" PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

status=0
# A title, and a module with its arguments. A step gets at most $limit seconds, and none runs past
# the 475th.
step() {
    local left=$((475 - SECONDS))
    printf '\n## %s (at %d s)\n\n' "$1" "$SECONDS"
    if ((left < 10)) || ! timeout -k 3 $((left < limit ? left : limit)) python3 -m "${@:2}"; then
        echo "This step failed or ran out of time."
        status=1
    fi
}

if [[ ${1:-} == tests ]]; then
    limit=400
    step "Numerics" jaxstoi compare-numerics
    step "Tests" pytest -n 0 -q --tb=line tests/{dsp,torch} \
        tests/metrics/test_{parity,contract,hearing}.py tests/engine/test_{transforms,losses}.py
    exit $status
fi

limit=130 large=1024
python3 -c 'import jax; exit(jax.default_backend() == "cpu")' || large=64
brief=(--rounds 2 --peers torch_stoi asem)
step "Device arrays and host arrays" benchmarks.arrays "${brief[@]}" --count $large
step "Gradients of a training batch" benchmarks.gradients --rounds 2 --count 16
step "Gradients of a large batch" benchmarks.gradients --rounds 2 --count $large
step "PyTorch's loss and metric" benchmarks.pytorch --rounds 2 --batches 4
step "MBSTOI, HASPI and HASQI" benchmarks.hearing --rounds 2 --count 32
step "Files" benchmarks.files --hours 0.5 --rounds 1
JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES='' step "The CPU path on all cores" \
    benchmarks.arrays "${brief[@]}" --count $((32 * $(nproc)))
step "Host arrays against a plain transfer" benchmarks.feeding --real --count $large
exit $status
