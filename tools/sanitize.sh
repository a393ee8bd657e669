#!/usr/bin/env bash
# Run the tests with the extension under AddressSanitizer and UBSan. Needs GCC, on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
shift

# The vptr check needs type information that torch's libraries do not export.
export GRADWALK_CXXFLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS'
# The interpreter and torch keep much until exit; a test of its own watches for leaks.
export ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:detect_container_overflow=0
export UBSAN_OPTIONS=print_stacktrace=1
export PYTHONMALLOC=malloc
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libubsan.so) $(c++ -print-file-name=libstdc++.so)"
export LD_PRELOAD

"$python" -m gradwalk build
"$python" -m pytest -q -n 2 --dist loadgroup --capture=sys -m 'not install and not network' \
  --deselect tests/walk/test_build.py "$@"
"$python" -m pytest -q --capture=sys --simulated-device
