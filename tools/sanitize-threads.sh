#!/usr/bin/env bash
# Run the tests of threads with the extension under ThreadSanitizer. Needs GCC, on x86-64 Linux.
set -euo pipefail
cd "$(dirname "$0")/.."

export GRADWALK_CXXFLAGS='-O1 -g1 -fsanitize=thread'
export TSAN_OPTIONS="suppressions=$PWD/tools/tsan.supp:die_after_fork=0:report_thread_leaks=0"
export OMP_NUM_THREADS=1 # OpenMP's barriers are invisible to the sanitizer

# LD_PRELOAD would reach the build's shell too, which the sanitizer crashes. Nor can it start under
# every randomised address layout.
python=$(mktemp)
trap 'rm -f "$python"' EXIT
cat >"$python" <<END
#!/bin/sh
exec setarch -R /lib64/ld-linux-x86-64.so.2 --preload $(c++ -print-file-name=libtsan.so) "$(realpath -s "$1")" "\$@"
END
chmod +x "$python"

"$python" -c 'import sys, gradwalk._walk.load as load; sys.executable = sys.argv[1]; load.extension()' "$python"
"$python" -m pytest -q --capture=sys tests/debug/torch_/test_threads.py
"$python" -m pytest -q --capture=sys tests/debug/torch_/test_threads.py --simulated-device
