# Shared by the scripts that test and measure the C, C++ and Python bindings.
# shellcheck shell=bash

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

BUILD_DIRECTORY=$PWD/target/bindings
export PKG_CONFIG_PATH=$BUILD_DIRECTORY/prefix/lib/pkgconfig

# Installs the C library under `$BUILD_DIRECTORY`, and the Python package for `$PYTHON`.
install_bindings() {
    ensure_toolchain
    ensure_device
    install_packages g++ libboost-dev pkg-config opencl-c-headers ocl-icd-opencl-dev
    install_cargo_c
    install_pyopencl
    cargo cinstall --release --package clarena-c --target-dir "$BUILD_DIRECTORY" \
        --prefix "$BUILD_DIRECTORY/prefix" --libdir lib
    CARGO_TARGET_DIR=$BUILD_DIRECTORY PATH=${PYTHON%/*}:$PATH \
        "$PYTHON" -m pip install --quiet --no-build-isolation --no-deps --force-reinstall ./python
} >&2

# compile_program COMPILER SOURCE NAME [OPTION...]: builds `$BUILD_DIRECTORY/NAME` on the shared library.
compile_program() {
    # shellcheck disable=SC2046 # pkg-config prints several words
    "$1" -Wall -Wextra -Werror "$2" "${@:4}" -o "$BUILD_DIRECTORY/$3" $(pkg-config --cflags --libs clarena OpenCL) \
        -Wl,-rpath,"$(pkg-config --variable libdir clarena)"
}
