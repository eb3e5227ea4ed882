#!/bin/sh
# Builds the wheel, installs it in an empty environment in another folder, and tunes a tiny model there.
# Usage: tests/wheel.sh PYTHON [SOURCE], where SOURCE, such as git+file:///path, takes the wheel's place.
set -eu
python=$1
unset PYTHONDONTWRITEBYTECODE  # pip compiles nothing here, so what is imported must be kept
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m venv env
install() { env/bin/pip install --quiet --no-compile -c "$root/constraints.txt" "$@"; }
if [ $# -lt 2 ]; then
    # From a copy, so that nothing that an earlier build left can stand in for a file that is not declared.
    mkdir source
    (cd "$root" && tar -c --exclude=__pycache__ LICENSE README.md pyproject.toml setup.cfg setup.py agent core export host) | tar -x -C source
    env/bin/pip wheel --quiet --no-deps --wheel-dir . ./source
    rm -r source
fi
install "tkd[cpu,ansor] @ ${2:-file://$(echo "$PWD"/tkd-*.whl)}"

echo "The agent alone, with no torch"
env/bin/python -c 'import importlib.util, sys; sys.exit(bool(importlib.util.find_spec("torch")))'
env/bin/python -c 'from tkd_agent.jobs.workloads import acceptance_model as m; open("tiny.onnx", "wb").write(m())'
env/bin/tkd-agent tune tiny.onnx --out alone --trials 0

echo "The command that a missing extra names"
status=0 && env/bin/tkd tune tiny.onnx --out out 2>refusal || status=$?
[ $status = 2 ] && grep -F "$PWD/env/bin/python" refusal | grep -F " -m pip install 'tkd[host]'"
install 'tkd[host]'

echo "The main job"
env/bin/tkd tune tiny.onnx --out out --trials 8
env/bin/tkd-agent run out
cc "$root/examples/native/run.c" -Iout -Lout -lmodel -Wl,-rpath,"$PWD/out" -o run && ./run
grep -q 'Schedule from' out/report.html
env/bin/tkd export env/lib/python*/site-packages/tkd_host/shipped/cpu-teacher.safetensors --out teacher.onnx
