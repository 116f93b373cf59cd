#!/usr/bin/env bash
# Tests the oldest torch that pyproject.toml admits and the newest that the index offers, or the releases
# in $RELEASES. Arguments, if any, tell pytest what to run.
source "$(dirname "$0")/environments.sh"
oldest=$(sed -n 's/^torch = \["torch>=\([0-9.]*\)"\]$/\1/p' pyproject.toml)
[ $# != 0 ] || set -- tests/frameworks/torch tests/conformance \
  tests/tools/check/test_{check,corpus}.py tests/tools/{lift,models} \
  tests/tools/port/test_{diff,record}.py \
  tests/tools/watch/test_{calls,findings,run,statistics,unchanged}.py

for release in ${RELEASES:-"$oldest" newest}; do
  bin=$envs/.venv-torch-$release/bin
  [ -x "$bin/python" ] || "$python" -m venv "${bin%/bin}"
  [ "$release" = newest ] && wanted=torch || wanted=torch==$release
  "$bin/python" -m pip install --no-compile --upgrade "$wanted"
  before=$("$bin/python" -m pip freeze | grep '^torch=')
  "$bin/python" -m pip install --no-compile -e '.[torch,plot]' -r requirements/common.txt \
    $(pinned onnx onnxruntime onnxscript tensorboard)
  after=$("$bin/python" -m pip freeze | grep '^torch=')
  [ "$after" = "$before" ] || fail "Installing gradsmith replaced $before with $after."
  echo "$after"
  # torch 2.9 brings a Triton that gradsmith refuses, so there the Triton kernels have nothing to test.
  ignored=()
  [[ $after != torch==2.9.* ]] || ignored=('--ignore-glob=*/test_gpu*')
  "$bin/pytest" -q --frameworks torch,native "${ignored[@]}" "$@"
done
