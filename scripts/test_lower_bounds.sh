#!/usr/bin/env bash
# Tests the oldest release of each package that pyproject.toml admits. What those depend on is the newest.
# The bounds of MindSpore, MXNet, TensorFlow and Keras are the releases that `make test` uses.
source "$(dirname "$0")/environments.sh"

# oldest SECTION...: prints `name==bound` for each requirement of `dependencies` or of an extra.
oldest() {
  "$python" - "$@" <<'END'
import re, sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for section in sys.argv[1:]:
    for requirement in project.get(section) or project["optional-dependencies"][section]:
        print("==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()))
END
}

# environment NAME PYTHON REQUIREMENT...: makes one, and leaves its programs' folder in $bin.
environment() {
  bin=$envs/.venv-oldest-$1/bin
  [ -x "$bin/python" ] || "$2" -m venv "${bin%/bin}"
  echo "${@:3}"
  "$bin/python" -m pip install --no-compile --upgrade --upgrade-strategy eager -e . "${@:3}" pytest hypothesis ml-dtypes mpmath
}

# An old release may use what its own dependencies have since deprecated.
options=(-q -W ignore::DeprecationWarning)

environment core "$(python_of 3.10)" $(oldest dependencies torch plot) tensorboard
"$bin/gradsmith" --help > /dev/null
# The one test that is left out needs JAX and TensorFlow.
"$bin/pytest" "${options[@]}" --frameworks numpy,torch tests/{compiler,language,ops,kernels/cpu,frameworks/numpy} \
  tests/conformance/test_{calls,catalogue,formats}.py tests/frameworks/torch/test_{kernels,targets}.py \
  tests/cli/test_{check,show,targets}.py -k 'not every_op_of_the_file' \
  tests/tools/{test_report,port/test_record,watch/test_run}.py

# JAX needs a later Python and NumPy. torch 2.10 is the release that brings the oldest Triton, whose
# interpreter fails on loops from NumPy 2.4.
environment extras "$(python_of 3.11)" $(oldest jax gpu) torch==2.10.0 'numpy<2.4'
"$bin/pytest" "${options[@]}" --frameworks jax tests/conformance tests/frameworks/jax \
  tests/kernels/gpu/test_ahead_of_time.py tests/frameworks/torch/test_gpu.py
