//! Fault injection into the system calls that manage memory.
//!
//! This binary defines the C library's memory functions, so the library under test links to them.
// These tests cover the system calls of the reserved backing on Linux.
#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

mod common;

use std::cell::Cell;

use clarena::{Backing, Error, Result};
use common::*;
use libc::{c_int, c_long, c_void, off_t, size_t};

thread_local! {
    /// A system call number, and how many such calls succeed on this thread before one fails.
    static PLANNED_FAULT: Cell<Option<(c_long, usize)>> = const { Cell::new(None) };
    static SIDE_EFFECT: Cell<SideEffect> = const { Cell::new(SideEffect::None) };
    /// The address and length of the mapping that [`SideEffect::Replace`] created.
    static FOREIGN_MAPPING: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// The effect of a failed call on its fixed target range.
#[derive(Clone, Copy, PartialEq)]
enum SideEffect {
    None,
    /// Unmaps the target, as Linux 6.1 and 6.12 do.
    Unmap,
    /// Unmaps the target, and then maps its first page as another thread could.
    Replace,
}

const FOREIGN_BYTE: u8 = 0x5A;

fn should_inject_fault(call: c_long) -> bool {
    let Some((_, remaining_count)) = PLANNED_FAULT.get().filter(|fault| fault.0 == call) else {
        return false;
    };
    PLANNED_FAULT.set(
        remaining_count
            .checked_sub(1)
            .map(|remaining_count| (call, remaining_count)),
    );
    remaining_count == 0
}

/// # Safety
/// `arguments` must be valid for `call`, and nothing may refer to its fixed target range.
unsafe fn apply_side_effect(call: c_long, arguments: &[c_long]) {
    let has_flag = |flag: c_int| arguments[3] as c_int & flag != 0;
    let (target, len) = match call {
        _ if SIDE_EFFECT.get() == SideEffect::None => return,
        libc::SYS_mmap if has_flag(libc::MAP_FIXED) => (arguments[0], arguments[1]),
        libc::SYS_mremap if has_flag(libc::MREMAP_FIXED) => (arguments[4], arguments[2]),
        _ => return,
    };
    // SAFETY: nothing refers to the target, and the new mapping is writable.
    unsafe {
        libc::munmap(target as Address, len as usize);
        if SIDE_EFFECT.get() == SideEffect::Replace {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            mmap(target as Address, get_page_size(), protection, flags, -1, 0)
                .cast::<u8>()
                .write_bytes(FOREIGN_BYTE, get_page_size());
            FOREIGN_MAPPING.set(Some((target as usize, get_page_size())));
        }
    }
}

macro_rules! define_fault_wrappers {
    ($($name:ident($($arg:ident: $type:ty),*) -> $out:ty = $call:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> $out {
            // SAFETY: the arguments are valid for the C function, so they are valid for its system
            // call and nothing refers to a fixed target. `errno` is thread-local.
            unsafe {
                if should_inject_fault(libc::$call) {
                    apply_side_effect(libc::$call, &[$($arg as c_long,)* 0]);
                    *libc::__errno_location() = libc::ENOMEM;
                    return -1isize as $out;
                }
                libc::syscall(libc::$call, $($arg as c_long),*) as $out
            }
        }
    )*};
}

type Address = *mut c_void;

define_fault_wrappers! {
    mmap(address: Address, len: size_t, protection: c_int, flags: c_int, descriptor: c_int, offset: off_t)
        -> Address = SYS_mmap;
    mmap64(address: Address, len: size_t, protection: c_int, flags: c_int, descriptor: c_int, offset: off_t)
        -> Address = SYS_mmap;
    mremap(address: Address, len: size_t, new_len: size_t, flags: c_int, new_address: Address)
        -> Address = SYS_mremap;
    madvise(address: Address, len: size_t, advice: c_int) -> c_int = SYS_madvise;
    mprotect(address: Address, len: size_t, protection: c_int) -> c_int = SYS_mprotect;
}

const CAPACITY: usize = 12 * MIB;

/// Runs `operation`, and retries it once if it fails with `Error::Os`.
#[track_caller]
fn retry_on_os_error<T>(mut operation: impl FnMut() -> Result<T>) -> T {
    match operation() {
        Err(Error::Os { .. }) => operation(),
        result => result,
    }
    .unwrap()
}

/// Returns the backing that a default arena uses if it cannot reserve address space.
fn get_fallback_backing() -> Backing {
    match clarena::default_device().unwrap().sharing().unwrap() {
        clarena::Sharing::SharedByDesign => Backing::Driver,
        _ => Backing::Heap,
    }
}

/// Runs `scenario` once for each `call` that it makes, and fails that call. The scenario's argument
/// enables the fault.
fn sweep_faults(call: c_long, scenario: impl Fn(&dyn Fn())) {
    let injected_faults = (0..).take_while(|&call_index| {
        scenario(&|| PLANNED_FAULT.set(Some((call, call_index))));
        PLANNED_FAULT.take().is_none()
    });
    assert!(
        injected_faults.count() > 0,
        "system call {call} was never made"
    );
}

#[test]
fn recovers_from_each_failed_system_call() {
    require_host_pointers(&clarena::default_device().unwrap());
    let calls = [
        libc::SYS_mmap,
        libc::SYS_madvise,
        libc::SYS_mremap,
        libc::SYS_mprotect,
    ];
    sweep_vector_growth(&calls);
}

#[test]
fn recovers_from_failed_call_that_unmaps_its_target() {
    require_host_pointers(&clarena::default_device().unwrap());
    // Runs in a subprocess, so that no other test's thread maps the target.
    run_in_subprocess(&[], || {
        SIDE_EFFECT.set(SideEffect::Unmap);
        sweep_vector_growth(&[libc::SYS_mmap, libc::SYS_mremap]);
    });
}

/// Creates a vector outside any pooled segment, and an adjacent buffer that forces the vector to
/// move its pages when it grows.
fn create_vector_with_adjacent_buffer() -> (clarena::ArenaVec<u8>, clarena::Buffer) {
    let builder = create_reserved_builder(64 * MIB)
        .lazy(true)
        .strict_capacity(true);
    let arena = builder.build().unwrap();
    let mut vector = arena.vec();
    vector.resize(5_000_000, 1).unwrap();
    (vector, arena.sub_buffer(8192).unwrap())
}

#[test]
fn moves_a_vector_that_spans_several_mappings() {
    require_host_pointers(&clarena::default_device().unwrap());
    run_in_subprocess(&[], || {
        for fault_index in [0, 1, 2, usize::MAX] {
            let (mut vector, _adjacent_buffer) = create_vector_with_adjacent_buffer();
            let middle_address = (vector.read().unwrap().as_ptr() as usize + MIB) / get_page_size()
                * get_page_size();
            // SAFETY: this advice modifies no memory. It splits the mapping in three.
            let status = unsafe {
                madvise(
                    middle_address as Address,
                    get_page_size(),
                    libc::MADV_DODUMP,
                )
            };
            assert_eq!(status, 0);
            SIDE_EFFECT.set(SideEffect::Unmap);
            PLANNED_FAULT.set(Some((libc::SYS_mremap, fault_index)));
            vector.resize(20_000_000, 1).unwrap();
            assert_eq!(PLANNED_FAULT.take().is_some(), fault_index == usize::MAX);
            assert!(vector.read().unwrap() == vec![1; 20_000_000]);
        }
    });
}

#[test]
fn preserves_a_foreign_mapping_at_the_target_of_a_failed_move() {
    require_host_pointers(&clarena::default_device().unwrap());
    run_in_subprocess(&[], || {
        let (mut vector, adjacent_buffer) = create_vector_with_adjacent_buffer();
        SIDE_EFFECT.set(SideEffect::Replace);
        PLANNED_FAULT.set(Some((libc::SYS_mremap, 0)));
        let error = vector.resize(20_000_000, 1).unwrap_err();
        assert!(matches!(error, Error::Os { .. }), "{error}");
        assert!(vector.read().unwrap() == vec![1; 5_000_000]);
        drop((vector, adjacent_buffer));
        let (address, len) = FOREIGN_MAPPING.get().unwrap();
        // SAFETY: `apply_side_effect` mapped these bytes, and nothing may have unmapped them.
        let foreign_bytes = unsafe { std::slice::from_raw_parts(address as *const u8, len) };
        assert!(foreign_bytes.iter().all(|&byte| byte == FOREIGN_BYTE));
    });
}

fn sweep_vector_growth(calls: &[c_long]) {
    let context = create_arena(1).context().clone();
    let builder = create_builder(CAPACITY)
        .context(context)
        .backing(Backing::Reserved);
    let scenario = |is_lazy, enable_fault: &dyn Fn()| {
        enable_fault();
        let arena = retry_on_os_error(|| builder.clone().lazy(is_lazy).build());
        let mut vector = arena.vec::<u8>();
        retry_on_os_error(|| vector.resize(5 * MIB, 1));
        let mut adjacent_buffer = retry_on_os_error(|| arena.from_slice(&[7; 5000]));
        retry_on_os_error(|| vector.resize(9 * MIB, 1));
        retry_on_os_error(|| arena.trim());
        assert!(vector.read().unwrap() == vec![1; 9 * MIB]);
        assert_all_equal(&mut adjacent_buffer, 7);
        drop((vector, adjacent_buffer));
        assert_eq!(arena.available(), CAPACITY);
        let _full_buffer = retry_on_os_error(|| arena.zeroed::<u8>(CAPACITY));
        assert_eq!(arena.stats().resident, CAPACITY);
    };
    for &call in calls {
        sweep_faults(call, |enable_fault| scenario(false, enable_fault));
        sweep_faults(call, |enable_fault| scenario(true, enable_fault));
    }
}

#[test]
fn falls_back_when_reservation_fails() {
    let context = create_arena(1).context().clone();
    let expected = get_fallback_backing();
    PLANNED_FAULT.set(Some((libc::SYS_mmap, 0)));
    let arena = clarena::Arena::builder(MIB)
        .context(context)
        .build()
        .unwrap();
    PLANNED_FAULT.take();
    assert_eq!(arena.backing(), expected);
    assert_all_equal(&mut create_filled_buffer(&arena, MIB / 4, 1), 1);
}

#[test]
fn falls_back_under_an_address_space_limit() {
    require_host_pointers(&clarena::default_device().unwrap());
    run_in_subprocess(&[SINGLE_MALLOC_ARENA], || {
        // The driver reserves its own address space before the limit is set.
        let first_arena = create_arena(MIB);
        let add = build_kernel(&first_arena, "add");
        let mut first_buffer = create_filled_buffer(&first_arena, 1024, 0);
        launch_kernel(&first_arena, &add, &mut first_buffer, 1);
        assert_all_equal(&mut first_buffer, 1);
        limit_address_space(1024 * MIB);

        let builder = clarena::Arena::builder(64 * MIB).context(first_arena.context().clone());
        let error = builder
            .clone()
            .backing(Backing::Reserved)
            .build()
            .unwrap_err();
        assert!(matches!(error, Error::Os { .. }), "{error}");
        let arena = builder.build().unwrap();
        assert_eq!(
            (arena.backing(), arena.available()),
            (get_fallback_backing(), 64 * MIB)
        );
        let mut second_buffer = create_filled_buffer(&arena, 1024, 1);
        launch_kernel(&arena, &add, &mut second_buffer, 1);
        assert_all_equal(&mut second_buffer, 2);

        // This arena's reservation would fit, but would leave the program little address space.
        let small_builder =
            clarena::Arena::builder(20 * MIB).context(first_arena.context().clone());
        assert_eq!(
            small_builder.clone().build().unwrap().backing(),
            get_fallback_backing()
        );
        assert!(small_builder.backing(Backing::Reserved).build().is_ok());
    });
}

#[test]
fn excludes_reservation_from_a_core_file() {
    require_host_pointers(&clarena::default_device().unwrap());
    // Runs in a subprocess, because Linux merges the mappings of adjacent arenas.
    run_in_subprocess(&[], || {
        let arena = create_builder(MIB)
            .backing(Backing::Reserved)
            .build()
            .unwrap();
        let address = arena.sub_buffer(MIB).unwrap().address();
        let mapping = region::query(address as *const u8).unwrap().as_range();
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, mapping_fields) = smaps
            .split_once(&format!("\n{:x}-", mapping.start))
            .unwrap();
        let flags = mapping_fields
            .lines()
            .find(|line| line.starts_with("VmFlags"))
            .unwrap();
        assert!(flags.contains(" dd"), "{flags}");
    });
}
