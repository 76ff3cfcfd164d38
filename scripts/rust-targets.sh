# Provides Rust's standard library for other targets.
# shellcheck shell=bash

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# install_rust_target TARGET: sets `target_options` to the options with which cargo builds for it.
install_rust_target() {
    target_options=(--target "$1")
    [[ ! -d $(rustc --print target-libdir --target "$1") ]] || return 0
    if has_command rustup && rustup target add "$1"; then
        return 0
    fi
    echo "rustup cannot add $1, so Debian's newest compiler builds the standard library from source." >&2
    use_debian_rustc "$1"
    target_options+=(-Zbuild-std --ignore-rust-version)
}

# use_debian_rustc TARGET: exports the variables that make cargo call that compiler.
use_debian_rustc() {
    local target=$1 tree=$CACHE/debian-rustc object
    unpack_debian "$tree" trixie-backports rustc rust-src
    export RUSTC=$tree/rustc RUSTC_BOOTSTRAP=1
    cat >"$RUSTC" <<'WRAPPER'
#!/bin/sh
tree=$(dirname "$0")
libraries=$tree/usr/lib/x86_64-linux-gnu
# Debian's compiler is a release behind, so it still gates what Rust 1.100 stabilised.
case "$*" in
*force-unstable-if-unmarked* | *rtstartup*) ;;
*) set -- "$@" "-Zcrate-attr=feature(allocator_api,drop_guard)" -Aduplicate_features -Astable_features -Aunused_features ;;
esac
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$tree/usr/bin/rustc" --sysroot "$tree/usr" "$@"
WRAPPER
    chmod +x "$RUSTC"
    [[ $target == *windows-gnu ]] || return 0
    mkdir -p "$tree/usr/lib/rustlib/$target/lib"
    for object in rsbegin rsend; do
        "$RUSTC" --target "$target" --emit=obj -Copt-level=2 -o "$tree/usr/lib/rustlib/$target/lib/$object.o" \
            "$tree/usr/lib/rustlib/src/rust/library/rtstartup/$object.rs"
    done
}
