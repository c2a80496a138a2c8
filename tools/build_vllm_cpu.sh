#!/usr/bin/env bash
# Builds vLLM's CPU backend from its sdist into FOLDER. It needs g++ 12.3 or later as $CXX, and libnuma's headers.
#
#     tools/build_vllm_cpu.sh PYTHON VERSION FOLDER
#
# Of vLLM's three x86 libraries it builds only the AVX2 one. The others take far longer, and fetch oneDNN with git.
set -euo pipefail
python=$(realpath --no-symlinks "$1") version=$2 folder=$(realpath --canonicalize-missing "$3")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

export VLLM_VERSION_OVERRIDE=$version+cpu
"$python" -m pip install --quiet --no-compile setuptools-scm
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
  "$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary vllm "vllm==$version"
tar xf "vllm-$version.tar.gz"

mkdir no_onednn
echo 'add_library(dnnl INTERFACE)' > no_onednn/CMakeLists.txt
FETCHCONTENT_SOURCE_DIR_ONEDNN=$work/no_onednn cmake -S "vllm-$version" -B build -G Ninja \
  -DCMAKE_BUILD_TYPE=Release -DVLLM_TARGET_DEVICE=cpu -DVLLM_PYTHON_EXECUTABLE="$python"
cmake --build build --target _C_AVX2 -j "${JOBS:-$(nproc)}"

VLLM_TARGET_DEVICE=empty \
  "$python" -m pip install --quiet --no-compile --no-deps --no-build-isolation --target package "./vllm-$version"
# vLLM picks a library by the processor's features, and all three define the same module.
for name in _C _C_AVX512 _C_AVX2; do
  cp build/_C_AVX2.abi3.so "package/vllm/$name.abi3.so"
done
mv package "$folder"
