#!/usr/bin/env bash
# Tests Debian 12's Python for 64-bit Arm under qemu. Arguments, if any, tell pytest what to run.
source "$(dirname "$0")/environments.sh"
folder=$envs/.venv-aarch64
need_debian qemu-aarch64 qemu-user

# Private lists and an empty status file leave this machine's own packages alone.
unpack_debian() {
  mkdir -p "$folder"/apt/{lists,archives}/partial "$folder/root"
  touch "$folder/apt/status"
  local apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt"
    -o APT::Sandbox::User="$(id -un)"
  )
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends "$@"
  for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done
  rm -r "$folder/apt"
}

if [ ! -e "$folder/done" ]; then
  rm -rf "$folder"
  unpack_debian python3.11 libstdc++6
  # Later wheels of torch for Arm need CUDA's libraries.
  foreign_wheels "$folder/packages" "manylinux_2_28_aarch64 manylinux2014_aarch64" torch==2.9.1 numpy safetensors
  # With -0, `sys.executable` is this script, so a test can start another Python.
  cat > "$folder/python" <<'END'
#!/bin/sh
root=$(dirname "$0")/root
PYTHONHOME=$root/usr exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$0" "$root/usr/bin/python3.11" "$@"
END
  chmod +x "$folder/python"
  touch "$folder/done"
fi

mkdir -p "$folder/root/usr/lib/python3/dist-packages"
printf '%s\n' "$root/src" "$folder/packages" > "$folder/root/usr/lib/python3/dist-packages/gradsmith.pth"
[ $# != 0 ] || set -- "${emulated_tests[@]}"
"$folder/python" -c 'import platform; assert platform.machine() == "aarch64"'
"$folder/python" -m pytest -q --frameworks torch "$@"
