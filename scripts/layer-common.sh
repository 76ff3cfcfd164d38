# Shared by layer-programs and layer-bench: builds the layer, and installs and runs third-party programs.
# shellcheck shell=bash

caller_directory=$PWD
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

PROGRAM_DIRECTORY=$CACHE/layer-compiled
DARKTABLE_DIRECTORY=$CACHE/darktable

# prepare_programs NAME...: installs those programs, and builds the layer unless LAYER names a library.
# Sets `layer` to the library, and `temp_directory` to a directory that is removed at exit.
prepare_programs() {
    local name
    ensure_toolchain
    ensure_device
    install_packages opencl-c-headers ocl-icd-opencl-dev
    if [[ ${LAYER:-} ]]; then
        layer=$(cd "$caller_directory" && realpath -e "$LAYER") || fail "LAYER=$LAYER does not exist"
    else
        cargo build --release -p clarena-layer
        # shellcheck disable=SC2034
        layer=$(realpath "${CARGO_TARGET_DIR:-target}/release/libclarena_layer.so")
    fi
    temp_directory=$(mktemp -d)
    trap 'rm -rf "$temp_directory"' EXIT
    unset OPENCL_LAYERS GLIBC_TUNABLES "${!CLARENA_@}"
    clinfo --list
    for name; do
        case $name in
        piglit) install_packages piglit ;;
        pyopencl | opencv | arrays) install_python_programs ;;
        darktable) install_darktable ;;
        viennacl-*) install_packages g++ libviennacl-dev && compile_benchmark c++ viennacl.cpp ;;
        compute-*) install_packages g++ libboost-dev && compile_benchmark c++ compute.cpp ;;
        *) compile_benchmark cc "${name%%-*}.c" ;;
        esac
    done
} >&2

# compile_benchmark COMPILER FILE: builds layer/bench/FILE into `$PROGRAM_DIRECTORY`, unless it is up to date.
compile_benchmark() {
    local source=layer/bench/$2 program=$PROGRAM_DIRECTORY/${2%.*} digest
    digest=$(cat "$source" layer/bench/bench.h layer/tests/programs/common.h | sha256sum)
    [[ $(cat "$program.built" 2>/dev/null) != "$digest" ]] || return 0
    mkdir -p "$PROGRAM_DIRECTORY"
    "$1" -O1 "$source" -lOpenCL -o "$program"
    echo "$digest" >"$program.built"
}

install_darktable() {
    local data=/usr/share/darktable
    install_packages darktable python3
    python3 layer/bench/raws.py "$temp_directory/raws" "${RAW_WIDTH:-720}"
    # darktable compiles all its kernels at its first start, which takes PoCL minutes. This copy of
    # its data lists only the files that these exports need.
    rm -rf "$DARKTABLE_DIRECTORY/data"
    mkdir -p "$DARKTABLE_DIRECTORY"
    cp -Rs "$data" "$DARKTABLE_DIRECTORY/data"
    sed -i -nE '/^(basic|demosaic_ppg|demosaic_rcd|filmic|colorspaces)\.cl/p' \
        "$DARKTABLE_DIRECTORY/data/kernels/programs.conf"
}

install_python_programs() {
    install_pyopencl
    "$PYTHON" -m pip install --quiet opencv-python-headless
}

# Sums the reports in `$temp_directory/log`. Fails if there is none, since a loader silently skips
# a layer that it cannot load.
count_pooled_buffers() {
    grep -q '^clarena: pooled buffers:' "$temp_directory/log" || fail "there is no report, so $layer did not load"
    awk '/^clarena: pooled buffers:/ { sum += $4 } END { print sum + 0 }' "$temp_directory/log"
}

# Each `run_NAME` prints one line for each result. A test may fail: only differences matter.

run_pyopencl() (
    cd "$PYOPENCL_TESTS" || exit
    # A test's name has its device's address in it.
    { timeout 900 "$PYTHON" -m pytest -v -p no:cacheprovider test_wrapper.py test_enqueue_copy.py ||
        echo "exit status $?"; } |
        sed -nE 's/ at 0x[0-9a-f]+//g; s/^(test_.*::.* (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)).*/\1/p; /^exit status/p'
)

run_piglit() (
    cd "$temp_directory" || exit
    for program in $(dpkg-query -L piglit | grep -E '/bin/cl-(api|custom)-'); do
        { timeout 300 "$program" || echo "exit status $?"; } |
            sed -nE "s/^(PIGLIT:|exit status) /${program##*/} &/p"
    done
)

run_opencv() {
    # By default OpenCV uses only a GPU. This selects the first device of any kind.
    OPENCV_OPENCL_DEVICE=${OPENCV_OPENCL_DEVICE:-::0} timeout 900 "$PYTHON" layer/tests/programs/umat.py
}

run_darktable() {
    local device
    device=cldevice_v4_$(clinfo --list | sed -n 's/.*Device #0: //p' | head -1 | tr -dc '[:alnum:]')
    rm -rf "$temp_directory"/{exports,settings}
    # darktable disables a CPU device, and any that its own benchmark finds slow. The eighth field
    # enables this one, and the ninth rates it as fast as the CPU. PoCL needs the include
    # path, and would compile each kernel again for each size of work-group.
    POCL_WORK_GROUP_SPECIALIZATION=0 timeout 900 darktable-cli "$temp_directory/raws" \
        "$temp_directory/exports/\$(FILE_NAME).pfm" --core -d perf --library :memory: \
        --datadir "$DARKTABLE_DIRECTORY/data" --cachedir "$DARKTABLE_DIRECTORY/cache" \
        --configdir "$temp_directory/settings" \
        --conf "${device,,}=0 1000 0 16 16 128 0 0 1.0 0.0" --conf dt_cpubenchmark=1.0 \
        --conf "${device,,}_building=-I/usr/share/darktable/kernels" >"$temp_directory/darktable" || return
    [[ $(grep -c 'demosaic.* on GPU' "$temp_directory/darktable") == 3 ]] ||
        fail "darktable did not develop all three raws with OpenCL"
    (cd "$temp_directory/exports" && sha256sum --tag ./*.pfm)
}

run_viennacl-cg() { execute_benchmark viennacl cg; }
run_viennacl-vectors() { execute_benchmark viennacl vectors; }
run_compute-loop() { execute_benchmark compute loop; }
run_compute-reserve() { execute_benchmark compute reserve; }
run_chain() { execute_benchmark chain; }

execute_benchmark() {
    timeout 900 "$PROGRAM_DIRECTORY/$1" "${@:2}"
}
