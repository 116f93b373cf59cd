# What the test_*.sh scripts share. They keep their environments in $ENVS, which is the checkout by default.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
mkdir -p "${ENVS:=$root}"
envs=$(cd "$ENVS" && pwd)
python=${PYTHON:-python3}
cd "$root"

# Idle OpenMP threads must sleep rather than spin, above all under an emulator.
export OMP_WAIT_POLICY=PASSIVE
# Without cached bytecode, each Python that a test starts would compile torch's source again.
unset PYTHONDONTWRITEBYTECODE
export PIP_QUIET=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1

fail() {
  echo "$*" >&2
  exit 1
}

# need_debian PROGRAM PACKAGE...: installs the packages unless the program is there.
need_debian() {
  command -v "$1" > /dev/null && return
  command -v apt-get > /dev/null || fail "This needs $1. Install it, or use Debian 12."
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -qq --no-install-recommends "${@:2}"
}

# from_conda_forge FOLDER ARGUMENT...: makes a conda environment.
from_conda_forge() {
  command -v micromamba > /dev/null || fail "This needs micromamba, to get ${*:2} from conda-forge. Install it."
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@" >&2
}

# python_of VERSION: prints the path of that Python, which comes from conda-forge if it is not installed.
python_of() {
  if "python$1" -V > /dev/null 2>&1; then
    command -v "python$1"
  else
    local folder=$envs/.venv-python$1
    [ -x "$folder/bin/python" ] || from_conda_forge "$folder" "python=$1" || exit
    echo "$folder/bin/python"
  fi
}

# pinned PACKAGE...: prints what development uses of each.
pinned() {
  local IFS='|'
  grep -hE "^($*)[=>]" requirements/{common,gpu,main}.txt
}

# foreign_wheels FOLDER PLATFORMS TORCH PACKAGE...: installs wheels for Python 3.11 on another platform.
# pip would choose torch's dependencies for this machine, so those that the tests need are named here.
foreign_wheels() {
  local install=("$python" -m pip install --target "$1" --python-version 3.11 --only-binary :all: --no-compile)
  local platform
  for platform in $2; do install+=(--platform "$platform"); done
  "${install[@]}" --no-deps "$3"
  "${install[@]}" "${@:4}" $(pinned pytest hypothesis llvmlite ml-dtypes mpmath) \
    jinja2 rich filelock fsspec networkx sympy typing-extensions
}

# What runs under an emulator: the kernels' own tests, and the number formats and the catalogue in torch.
emulated_tests=(
  --ignore=tests/kernels/cpu/test_maths_constants.py
  tests/kernels/cpu tests/frameworks/torch/test_{kernels,private,targets,threads}.py
  tests/conformance/test_{catalogue,formats}.py
)
