#!/usr/bin/env bash
# Tests conda-forge's Python for Windows under wine. Arguments, if any, tell pytest what to run.
source "$(dirname "$0")/environments.sh"
folder=$envs/.venv-windows
need_debian wine wine wine64
export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEPATH=Z:$folder/python/Library/bin
# Intel's OpenMP would ask for the NUMA layout, with a function that wine 8 lacks.
export KMP_AFFINITY=disabled

if [ ! -e "$folder/done" ]; then
  rm -rf "$folder"
  from_conda_forge "$folder/python" --platform win-64 python=3.11
  # Newer wheels of NumPy and safetensors call functions of Windows that wine 8 lacks.
  foreign_wheels "$folder/python/Lib/site-packages" win_amd64 "$(pinned torch)" 'numpy<2' safetensors==0.4.0 colorama
  wineboot --init
  touch "$folder/done"
fi

echo "Z:$root/src" > "$folder/python/Lib/site-packages/gradsmith.pth"
# Under wine 8, torch itself crashes on an exception in backward, and soon after one from its own C++.
crashes='freed_storage or hook_that_shortens or cannot_be_unwrapped or nested_tensor or recognised_without'
# Its C library's exp2(1023) is infinite, and torch's operators use that for a tensor's last few elements.
overflows='exp2_and_log2_are_exact and not kernels'
[ $# != 0 ] || set -- "${emulated_tests[@]}" -k "not ($crashes) and not ($overflows)"
# Under wine, Python cannot start with a file as its input or output.
true | wine "$folder/python/python.exe" -m pytest -q --frameworks torch "$@" 2>&1 | cat
