# Shared by the scripts, which source it. Leaves them in the root of the repository.
# shellcheck shell=bash

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# shellcheck disable=SC2034 # the scripts use it
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/clarena
PYTHON=$CACHE/python/venv/bin/python
PYOPENCL_TESTS=$CACHE/python/test

fail() {
    echo "error: $*" >&2
    exit 1
}

has_command() {
    command -v "$1" >/dev/null
}

run_as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        has_command sudo || fail "there is no sudo, so run this as root first: $*"
        sudo "$@"
    fi
}

# acquire_lock NAME: holds it until the calling subshell exits, since scripts run in parallel in CI.
acquire_lock() {
    local descriptor
    mkdir -p "$CACHE"
    exec {descriptor}>"$CACHE/$1.lock"
    flock "$descriptor"
}

# Installs those of the Debian packages that are missing. Leaves stdout to the caller.
install_packages() (
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    has_command apt-get || fail "there is no apt-get, so install your system's equivalent of: ${missing[*]}"
    acquire_lock apt
    echo "Installing ${missing[*]}"
    # One broken source must not stop packages that come from another.
    run_as_root apt-get update -qq || true
    run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing[@]}"
) >&2

# install_conda PREFIX PACKAGE...: installs conda-forge's packages there, unless that is done.
install_conda() {
    local prefix=$1
    shift
    # The marker distinguishes a complete installation from an interrupted one.
    [[ ! -e $prefix/.installed ]] || return 0
    has_command micromamba || fail "$* comes from conda-forge, through micromamba." \
        "Put that one program on PATH: see 'Micromamba Installation' in the Mamba manual," \
        "or run 'conda install -c conda-forge micromamba' or 'brew install micromamba'."
    echo "Installing $* into $prefix"
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$@"
    touch "$prefix/.installed"
}

# [ARCH=i386] unpack_debian TREE RELEASE PACKAGE...: unpacks that release's packages there, with all that they
# depend on, unless that is done. The machine's own packages and lists are left as they are.
unpack_debian() (
    local tree=$1 release=$2 mirror archive
    shift 2
    acquire_lock "${tree##*/}"
    [[ ! -e $tree/.installed ]] || return 0
    has_command apt-get || fail "there is no apt-get to fetch $* from Debian $release"
    echo "Unpacking $* into $tree"
    install_packages debian-archive-keyring
    # shellcheck disable=SC2016 # apt fills it in
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p) ||
        fail "$* come from Debian $release, and apt's sources name no mirror of Debian"

    rm -rf "$tree"
    mkdir -p "$tree"/apt/{lists,archives}/partial
    # Backports depend on packages of their base release.
    printf "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror %s main\n" \
        "$release" "${release%-backports}" | uniq >"$tree/apt/sources.list"
    local apt=(apt-get -qq -o Dir::Etc::SourceList="$tree/apt/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State="$tree/apt" -o Dir::State::Status=/dev/null -o Dir::Cache="$tree/apt"
        -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3)
    [[ -z ${ARCH:-} ]] || apt+=(-o APT::Architecture="$ARCH" -o APT::Architectures="$ARCH")
    "${apt[@]}" update --error-on=any
    "${apt[@]}" install --download-only --no-install-recommends --target-release "$release" "$@"
    for archive in "$tree"/apt/archives/*.deb; do
        dpkg-deb --extract "$archive" "$tree"
    done
    rm -rf "$tree/apt"
    touch "$tree/.installed"
) >&2

# run_with_overlay DIRECTORY TREE COMMAND...: runs it with the tree's DIRECTORY laid over the machine's, in a mount
# namespace that no other process sees. That is for programs with their own C library and built-in paths.
run_with_overlay() {
    local unshare=(unshare --mount)
    ((EUID == 0)) || unshare+=(--map-root-user)
    # shellcheck disable=SC2016 # the inner shell expands them
    "${unshare[@]}" sh -c 'mount -t overlay -o "lowerdir=$2$1:$1" overlay "$1" && shift 2 && exec "$@"' sh "$@"
}

# Creates the environment of `$PYTHON`, with PyOpenCL, its tests and the Python tools, unless that is done.
install_pyopencl() {
    local version=2026.1.5 directory=$CACHE/python
    # The marker distinguishes a complete installation from an interrupted one.
    [[ ! -e $directory/.installed-$version ]] || return 0
    install_packages python3-venv
    echo "Installing PyOpenCL into $directory"
    rm -rf "$directory"
    python3 -m venv "$directory/venv"
    "$PYTHON" -m pip install --quiet "pyopencl==$version" mako pytest maturin mypy ruff
    # Only the source distribution has the tests.
    "$PYTHON" -m pip download --quiet --no-deps --no-binary pyopencl --dest "$directory" "pyopencl==$version"
    tar -xf "$directory/pyopencl-$version.tar.gz" -C "$directory" --strip-components 1 "pyopencl-$version/test"
    touch "$directory/.installed-$version"
} >&2

# Puts cargo-c on PATH. conda-forge's build saves the minutes that it takes to compile.
install_cargo_c() {
    if has_command cargo-cinstall; then
        return
    elif has_command micromamba; then
        install_conda "$CACHE/cargo-c" cargo-c
    else
        install_packages pkg-config libssl-dev make
        cargo install --root "$CACHE/cargo-c" cargo-c
    fi
    # Not its directory, where conda-forge may put another Rust toolchain.
    mkdir -p "$CACHE/bin"
    ln -sf "$CACHE/cargo-c/bin/cargo-cinstall" "$CACHE/bin"
    PATH=$PATH:$CACHE/bin
} >&2

ensure_toolchain() {
    has_command cargo || fail "there is no cargo on PATH: install Rust with rustup"
    has_command cc || install_packages gcc libc6-dev
}

has_device() {
    [[ $(clinfo --list 2>/dev/null) == *"Device #"* ]]
}

# Installs PoCL, which runs OpenCL on the CPU, unless there is a device already.
ensure_device() {
    # macOS comes with OpenCL.
    [[ $OSTYPE == linux* ]] || return 0
    # A driver's files prove nothing: its hardware may be absent.
    has_command clinfo || install_packages clinfo
    has_device || install_packages pocl-opencl-icd
    has_device || fail "PoCL is installed, yet clinfo lists no device: is OCL_ICD_VENDORS hiding it?"
}
