#!/usr/bin/env bash
# ./launch.sh [--nproc N] <recipe> [overrides]: torchrun on all visible GPUs. --help has the rest.
set -euo pipefail
python="$(dirname "${BASH_SOURCE[0]}")/.venv/bin/python"
if [[ -n "${VIRTUAL_ENV:-}" || ! -x "$python" ]]; then python=python3; fi
exec "${PYTHON:-$python}" -m padless launch "$@"
