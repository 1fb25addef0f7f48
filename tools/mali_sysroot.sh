#!/usr/bin/env bash
# Unpacks Mesa's OpenCL driver for the tests to run under qemu: usage `mali_sysroot.sh FOLDER`.
# Only Debian's Arm builds have the Mali compiler with a stand-in for its device, and the G610's
# dot products need Debian 13's backports. It changes nothing outside the folder that it makes.
set -euo pipefail
root=$(realpath --canonicalize-missing "$1")
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT

mkdir -p "$root" "$state/lists/partial" "$state/archives/partial"
touch "$state/status"
keys=/usr/share/keyrings/debian-archive-keyring.gpg
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
for suite in trixie trixie-backports; do
    echo "deb [signed-by=$keys] $mirror $suite main"
done >"$state/sources.list"
apt=(
    apt-get --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o APT::Sandbox::User="$(id -un)" -o Dir::State="$state" -o Dir::State::status="$state/status"
    -o Dir::Cache="$state" -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=-
)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends --target-release trixie-backports \
    mesa-opencl-icd mesa-drm-shim python3
for package in "$state"/archives/*.deb; do
    dpkg --extract "$package" "$root"
done
ln --symbolic --force usr/lib "$root/lib"
