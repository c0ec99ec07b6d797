#!/bin/sh
# Collect Attune's wheel and its dependencies in a directory, for an offline installation.
# Run it with the target's Python version and architecture. Set TORCH_INDEX to take torch from
# another index, such as PyTorch's for the CPU.
set -eu
output_directory="${1:?usage: collect-wheels.sh DIRECTORY}"
root="$(cd "$(dirname "$0")/.." && pwd)"

if [ -n "${TORCH_INDEX:-}" ]; then
    python3 -m pip wheel --wheel-dir "$output_directory" -c "$root/constraints.txt" --no-deps --index-url "$TORCH_INDEX" torch
fi
mkdir -p "$output_directory"
python3 -m pip wheel --wheel-dir "$output_directory" -c "$root/constraints.txt" --find-links "$output_directory" "$root"
