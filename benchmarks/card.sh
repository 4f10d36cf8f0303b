#!/bin/sh
# sh benchmarks/card.sh test|tune|bench FOLDER [--dry-run]
# It installs and downloads nothing. See docs/gpu.md.
root=$(cd "$(dirname "$0")/.." && pwd)
if [ -z "$PYTHON" ]; then
    PYTHON=python3
    [ -x "$root/.venv/bin/python" ] && PYTHON=$root/.venv/bin/python
fi

PYTHONPATH=$root/src:$root
# `make card-kit` gathers packages for Python 3.12 alone.
case $("$PYTHON" --version) in "Python 3.12."*) PYTHONPATH=$PYTHONPATH:$root/build/card ;; esac
case " $* " in *" --dry-run "*) export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= ;; esac

export PYTHONPATH QARL_KERNELS=triton HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
exec "$PYTHON" -P -m benchmarks.card "$@"
