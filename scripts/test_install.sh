#!/usr/bin/env bash
# Installs the last commit as a newcomer would, outside the checkout and with no framework.
# It uses Python 3.10 to 3.14, or the interpreters given as arguments.
source "$(dirname "$0")/environments.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

pythons=("$@")
if [ $# = 0 ]; then
  for version in 3.10 3.11 3.12 3.13 3.14; do pythons+=("$(python_of $version)"); done
fi

install() {
  rm -rf env
  "$1" -m venv env
  env/bin/python -m pip install "${@:2}"
}

try_it() {
  awk '/^```python/ { on = 1; next } on && /^```/ { exit } on' source/README.md > first.py
  env/bin/python first.py
  env/bin/python -c "$(cat first.py)" > /dev/null
  env/bin/gradsmith show sign_ste > /dev/null
  env/bin/gradsmith port gradsmith.ops:lower_bound --to torch > /dev/null
  env/bin/gradsmith doctor > /dev/null
  env/bin/python -c 'import gradsmith as gs; gs.torch' 2> error.txt || true
  grep -q '\[torch\]' error.txt
}

git clone --quiet "$root" source
install "${pythons[0]}" "git+file://$work/source" mypy
try_it
# An editor sees an op's own signature.
printf 'import gradsmith as gs\ngs.ops.sign_ste(1.0, clipp=2.0)\n' > typo.py
env/bin/mypy typo.py > error.txt || true
grep -q 'clip' error.txt

env/bin/python -m pip wheel --no-deps ./source
for python in "${pythons[@]}"; do
  install "$python" ./*.whl pytest hypothesis mpmath ml-dtypes
  env/bin/python -V
  try_it
  (cd source && ../env/bin/pytest -q --frameworks numpy tests/conformance tests/kernels/cpu \
    tests/compiler/test_simplify.py tests/language/test_op.py | tail -n 1)
done
