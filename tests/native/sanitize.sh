#!/bin/sh
# Runs the native code under GCC's sanitizers, each of which must first catch a planted fault.
# The first argument is a Python that has nanobind, CMake and Ninja. Others replace the selection
# of tests. Nothing is written outside build/sanitize.
set -eu
cd "$(dirname "$0")/../.."
python=$1 work=$PWD/build/sanitize
shift
PATH=$(cd "$(dirname "$python")" && pwd):$PATH
plain="-std=c++20 -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS"
checked="$plain -DMULTIGRAFT_GUARDS -fsanitize=address,undefined,float-cast-overflow"
checked="$checked -fno-sanitize=vptr -fno-sanitize-recover=all"
# Checks as calls, because inline ones make the unrolled kernels take minutes to compile.
checked="$checked --param=asan-instrumentation-with-call-threshold=100"

catches() {
  report=$1
  shift
  if "$@" 2>"$work/report" || ! grep -q "$report" "$work/report"; then
    cat "$work/report"
    echo "not caught: $*"
    exit 1
  fi
  echo "caught, as it should be: $(basename "$1") $2"
}

cmake -S . -B "$work" -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER=g++ \
  -DCMAKE_CXX_FLAGS="$checked" -DPython_EXECUTABLE="$(command -v python)" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" >/dev/null
cmake --build "$work" --parallel "$(nproc)"

g++ $plain -fsanitize=thread -Icsrc tests/native/pool.cpp csrc/pool.cpp -o "$work/pool"
catches "data race" "$work/pool" race
"$work/pool"

g++ $checked -Icsrc tests/native/planted.cpp $(find "$work" -name memory.cpp.o) \
  $(find "$work/CMakeFiles/kernels_portable.dir" -name '*.o') -o "$work/planted"
"$work/planted" nothing
for fault in past-piece before-piece past-mapping; do
  catches use-after-poison "$work/planted" $fault
done
catches "signed integer overflow" "$work/planted" overflow

[ $# -gt 0 ] || set -- -k 'not cuda' tests/native/test_*bindings.py tests/backends/test_*.py \
  tests/engine/test_failures.py tests/engine/test_own_tokens.py
# Python never frees all that it holds. Capture by descriptor would swallow a report.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 UBSAN_OPTIONS=print_stacktrace=1 \
  python -m pytest -q --capture=sys -p tests.native.sanitized "$@"
