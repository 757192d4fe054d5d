#!/usr/bin/env bash
# Install torchaudio and kaldifeat for PYTHON's torch into DIRECTORY, which then goes on PYTHONPATH.
# kaldifeat has no wheel, and its build downloads pybind11 and requires a CUDA toolkit. The two CMake
# files that this script writes remove both requirements.
set -euo pipefail
python=${1:?usage: $0 PYTHON DIRECTORY}
target_directory=${2:?usage: $0 PYTHON DIRECTORY}
install_command=("${UV:-uv}" pip install --quiet --python "$python" --no-deps --target)
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT

"${install_command[@]}" "$build_directory/tools" pybind11 cmake setuptools
torch_directory=$("$python" -c 'import torch; print(torch.__path__[0])')
cat >"$build_directory/TorchConfig.cmake" <<END
include_directories($torch_directory/include $torch_directory/include/torch/csrc/api/include)
set(TORCH_LIBRARIES $torch_directory/lib/libtorch_cpu.so $torch_directory/lib/libc10.so)
END
mkdir "$build_directory/pybind11"
cat >"$build_directory/pybind11/CMakeLists.txt" <<END
find_package(pybind11 CONFIG REQUIRED GLOBAL PATHS $build_directory/tools/pybind11/share/cmake/pybind11)
END

export PATH=$build_directory/tools/cmake/data/bin:$PATH
export PYTHONPATH=$build_directory/tools
export KALDIFEAT_MAKE_ARGS=-j2
export KALDIFEAT_CMAKE_ARGS="-DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_STANDARD=20 \
  -DCMAKE_POLICY_VERSION_MINIMUM=3.5 -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF \
  -Dkaldifeat_BUILD_TESTS=OFF -DTorch_DIR=$build_directory -DPYBIND11_FINDPYTHON=OFF \
  -DFETCHCONTENT_SOURCE_DIR_PYBIND11=$build_directory/pybind11"
# The cache is disabled because it may contain a build for another version of torch.
"${install_command[@]}" "$target_directory" --no-build-isolation --no-cache kaldifeat torchaudio
# kaldifeat's extension module searches for this library in its own directory.
ln -sf kaldifeat/lib/libkaldifeat_core.so "$target_directory"
