# shellcheck shell=bash
# Sourced by the project's commands, to install what they need.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardwise

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

sources() { git ls-files --cached --others --exclude-standard "$@"; }

# Installs the Debian or Ubuntu packages that are missing. One that this release lacks is left out, with a note.
install_packages() {
  local missing=() package
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so install the equivalents of these yourself: $*"
    return
  fi
  for package in "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing with apt-get: ${missing[*]}"
  # Two commands may run side by side, and apt-get refuses that.
  mkdir -p "$cache"
  { flock 9 && install_available_packages "${missing[@]}"; } 9>"$cache/install.lock"
}

install_available_packages() {
  local available=() package
  as_root apt-get update -qq
  for package in "$@"; do
    if apt-cache show "$package" >/dev/null 2>&1; then available+=("$package"); else echo "This release has no $package."; fi
  done
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${available[@]}" >/dev/null
}

# GCC 16 and CMake 4.4 must be on the path already. The distribution's older g++ is nvcc's host compiler.
install_test_packages() {
  install_packages g++ make ninja-build git python3 doctest-dev libopenmpi-dev openmpi-bin libgloo-dev \
    libopenblas-dev libdlpack-dev libeigen3-dev clang-22 libomp-22-dev iproute2 nlohmann-json3-dev libxxhash-dev \
    libcxxopts-dev
}

# build_targets FOLDER TARGET... With huge pages for its heap, nvcc takes about a tenth less time.
build_targets() {
  GLIBC_TUNABLES=glibc.malloc.hugetlb=1 cmake --build "$1" --parallel "$(nproc)" --target "${@:2}"
}

# install_torch [PACKAGE...] sets $torch_python to a Python that has PyTorch and those packages: $TORCH_PYTHON if that
# is set, or else one installed in the cache.
install_torch() {
  torch_python=${TORCH_PYTHON:-$cache/torch/bin/python}
  [ -z "${TORCH_PYTHON:-}" ] || return 0
  "$torch_python" -c "$(printf 'import %s\n' torch "$@")" 2>/dev/null && return
  echo "Installing in $cache/torch:" torch "$@"
  if command -v micromamba >/dev/null; then
    local action=create
    [ ! -x "$torch_python" ] || action=install
    micromamba "$action" -y -q -p "$cache/torch" -c conda-forge python=3.12 pytorch-cpu "${@/%matplotlib/matplotlib-base}"
  else
    install_packages python3-venv
    python3 -m venv "$cache/torch"
    "$torch_python" -m pip install -q torch "$@"
  fi
}

# Sets $torch_includes and $torch_libraries, after install_torch.
find_libtorch() {
  local torch prefix
  read -r torch prefix < <("$torch_python" -c 'import sys, torch; print(torch.__path__[0], sys.prefix)')
  torch_includes=(-DUSE_C10D_GLOO -isystem "$torch/include" -isystem "$torch/include/torch/csrc/api/include"
    -idirafter "$prefix/include" -idirafter "$prefix/include/torch/csrc/api/include")
  torch_libraries=(-L"$torch/lib" -L"$prefix/lib" -ltorch -ltorch_cpu -lc10)
  # The older kind of search path also serves what those libraries load in turn.
  torch_libraries+=("-Wl,--disable-new-dtags,-rpath,$torch/lib:$prefix/lib")
  # conda's PyTorch needs its environment's C++ runtime, which is newer than the system's.
  [ ! -e "$prefix/lib/libstdc++.so.6" ] || torch_libraries+=("$prefix/lib/libstdc++.so.6")
}

compile_with_torch() {
  find_libtorch
  g++ -std=c++20 -Wall -Wextra -Werror -Iinclude "${torch_includes[@]}" "$@" "${torch_libraries[@]}"
}

# Lets Open MPI and MPICH run as root and on more ranks than cores, and keeps its traffic on this host.
allow_local_mpi() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_hwloc_base_binding_policy=none
  export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_mpi_yield_when_idle=1
  export UCX_TLS=self,sm
  [ -n "${MPI_OVER_TCP:-}" ] || return 0
  export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo UCX_TLS=self,tcp UCX_NET_DEVICES=lo MPIR_CVAR_NOLOCAL=1
}
