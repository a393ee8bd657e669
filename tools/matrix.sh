#!/usr/bin/env bash
# Build and test on every supported torch, or on the TORCH:PYTHON[:CXX] entries given. A TORCH of
# "conda" is conda-forge's build, and needs micromamba. Each entry gets a throwaway environment,
# without transformers and Lightning, whose tests then skip. With Clang, torch.compile needs
# OpenMP's headers, which Debian has in libomp-dev.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

entries=("$@")
((${#entries[@]})) ||
  entries=(2.6:3.10 2.9:3.12 2.11:3.13 2.13:3.11 2.14:3.12:clang++ 2.16:3.14 conda:3.14)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export GRADWALK_CACHE_DIR=$scratch/cache
unset PYTHONDONTWRITEBYTECODE # else every test process would compile torch anew
python=$scratch/env/bin/python
packages=(numpy executing jinja2 rich ninja pybind11 setuptools pytest pytest-xdist hypothesis expecttest ipykernel)

install() {
  if [[ $1 == conda ]]; then
    micromamba create --quiet --yes --prefix "$scratch/env" -c conda-forge "python=$2" pytorch-cpu &&
      uv pip install --quiet --python "$python" "${packages[@]}"
  else
    uv venv --quiet --python "$2" "$scratch/env" &&
      uv pip install --quiet --python "$python" "torch==$1.*" "${packages[@]}"
  fi
}

status=0
rows=()
for entry in "${entries[@]}"; do
  IFS=: read -r torch version compiler <<<"$entry"
  export CXX=${compiler:-c++}
  if install "$torch" "$version" &&
    "$python" -m gradwalk build &&
    "$python" -m pytest -q --simulated-device &&
    "$python" -m pytest -q -n 2 --dist loadgroup -m 'not install and not network' \
      --deselect tests/walk/test_build.py | tee "$scratch/log"; then
    result=$(tail -n 1 "$scratch/log")
  else
    result=FAILED status=1
  fi
  rows+=("| $("$python" -c 'import torch; print(torch.__version__)') | $version | $CXX | $result |")
  rm -rf "$scratch/env"
done
printf '%s\n' '| torch | Python | compiler | result |' '|---|---|---|---|' "${rows[@]}"
exit $status
