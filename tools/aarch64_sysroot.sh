#!/usr/bin/env bash
# Unpacks Debian's AArch64 Python, and the wheels that CpuAcc needs, for the tests to run under qemu.
# It changes nothing outside the folder that it makes: usage `aarch64_sysroot.sh FOLDER PIP [WHEEL...]`.
set -euo pipefail
root=$(realpath --canonicalize-missing "$1")
pip=$2
shift 2
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT

mkdir -p "$root" "$state/lists/partial" "$state/archives/partial"
touch "$state/status"
apt=(
    apt-get --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User="$(id -un)" -o Dir::State="$state" -o Dir::State::status="$state/status"
    -o Dir::Cache="$state"
)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$state"/archives/*.deb; do
    dpkg --extract "$package" "$root"
done

version=$(readlink "$root/usr/bin/python3")
# The same LLVM as here, so that machine code from this side's cache is found on the other.
mapfile -t wheels < <("$pip" freeze | grep -iE '^(llvmlite|ml.dtypes|msgpack|flatbuffers|tflite)==')
"$pip" install --quiet --target "$root/wheels" --python-version "${version#python}" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    "${wheels[@]}" "$@" numpy # its version here may need a newer Python than Debian's
python3 -m compileall -q "$root/usr/lib/$version" >/dev/null || true
