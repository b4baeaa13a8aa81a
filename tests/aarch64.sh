#!/bin/sh
# Cross-compiles the native module for aarch64, and runs the kernels' tests on it under qemu-user.
# For Debian 12, with g++-aarch64-linux-gnu and qemu-user. The first argument is a Python that has
# nanobind. Nothing is installed outside build/.
set -eu
cd "$(dirname "$0")/.."
python=$1 work=$PWD/build/aarch64
root=$work/root site=$work/site

if [ ! -d "$site" ]; then
  mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
  apt="apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::status=/dev/null"
  apt="$apt -oDir::State::Lists=$work/lists -oDir::Cache=$work/cache -oDebug::NoLocking=1"
  $apt update
  $apt install --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6
  for package in "$work"/cache/archives/*.deb; do dpkg -x "$package" "$root"; done
  "$python" -m pip install --quiet --target "$site" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numpy 'ml_dtypes<0.7' pytest pytest-timeout regex safetensors 'tokenizers<1' tqdm
fi

cp -r src/multigraft "$site"
nanobind=$("$python" -c 'import nanobind; print(nanobind.__path__[0])')
compile() {
  aarch64-linux-gnu-g++ -std=c++20 -O2 -fPIC -ffp-contract=off -fno-strict-aliasing -Icsrc \
    -DFLOAT_ISA=portable -DSIMD_HEADER='"simd/portable.h"' "$@"
}
compile -DISA=dotprod -march=armv8.2-a+dotprod -c csrc/kernels/quantized/table.cpp \
  -o "$work/dotprod.o"
aarch64-linux-gnu-objdump -d "$work/dotprod.o" | grep -q sdot
compile -DISA=portable -shared -I"$nanobind/include" -I"$nanobind/ext/robin_map/include" \
  -I"$root/usr/include/python3.11" -idirafter "$root/usr/include" \
  csrc/*.cpp csrc/*/*.cpp csrc/kernels/quantized/table.cpp "$work/dotprod.o" \
  "$nanobind/src/nb_combined.cpp" -o "$site/multigraft/backends/cpu/_native.so"

export PYTHONPATH="$site:."
emulate() {
  cpu=$1
  shift
  qemu-aarch64 -cpu "$cpu" -L "$root" "$root/usr/bin/python3.11" "$@"
}
# Only a processor that has the dot products may be given them.
sets="from multigraft.backends.cpu._native import instruction_sets; print(*instruction_sets())"
[ "$(emulate cortex-a72 -c "$sets")" = portable ]
[ "$(emulate neoverse-n1 -c "$sets")" = "dotprod portable" ]
emulate neoverse-n1 -m pytest -q --noconftest -p tests.backends.cpus -k 'portable or dotprod' \
  tests/backends/test_kernels.py tests/backends/test_quantization.py tests/backends/test_formats.py
