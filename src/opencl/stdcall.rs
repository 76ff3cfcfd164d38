//! The calling convention on 32-bit Windows.
//!
//! OpenCL's functions and callbacks use stdcall there, so the callee pops the arguments. cl3,
//! opencl3 and opencl-sys declare them as cdecl, where the caller does. Before `main`, this module
//! replaces each function that cl3 has loaded with an *adapter*, which also adapts the callbacks
//! passed to that function. The program's own opencl3 calls therefore work too.

use std::arch::naked_asm;
use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, ptr, slice};

use windows_sys::Win32::System::LibraryLoader::*;

use crate::wait::lock;

/// Enough for cl3's functions, a layer's, and hundreds of different callbacks.
const MAX_ADAPTERS: usize = 1024;
const ADAPTER_CODE_BYTES: usize = 16;

/// No OpenCL function has more words of arguments.
const MAX_ARGUMENT_WORDS: usize = 16;

/// For each function that takes a callback: its name, the word index of the callback among its
/// arguments, and the number of argument words of the callback.
const CALLBACKS: [(&CStr, usize, usize); 11] = [
    (c"clCreateContext", 3, 4),
    (c"clCreateContextFromType", 3, 4),
    (c"clSetContextDestructorCallback", 1, 2),
    (c"clSetMemObjectDestructorCallback", 1, 2),
    (c"clSetProgramReleaseCallback", 1, 2),
    (c"clBuildProgram", 4, 2),
    (c"clCompileProgram", 7, 2),
    (c"clLinkProgram", 6, 2),
    (c"clSetEventCallback", 2, 3),
    (c"clEnqueueNativeKernel", 1, 1),
    (c"clEnqueueSVMFree", 3, 4),
];

/// The parameters of one adapter, which are set before its address is published.
#[repr(C)]
struct Adapter {
    /// The number of bytes that the adapter pops from its caller's stack.
    popped_bytes: AtomicUsize,
    target: AtomicUsize,
    callback_index: AtomicUsize,
    /// 0 if the target takes no callback.
    callback_words: AtomicUsize,
}

// SAFETY: all its fields are integers.
static ADAPTERS: [Adapter; MAX_ADAPTERS] = unsafe { mem::zeroed() };

#[used]
#[unsafe(link_section = ".CRT$XCU")]
static BEFORE_MAIN: extern "C" fn() = adapt_cl3;

extern "C" fn adapt_cl3() {
    let Ok(library) = cl3::load_library() else {
        return;
    };
    let table = ptr::from_ref::<cl3::OpenCl>(library) as usize as *mut usize;
    // SAFETY: in this version of cl3 the table consists of nullable function pointers, in a
    // writable static. Nothing reads it concurrently, since no other code of the program has
    // started.
    unsafe {
        let table = slice::from_raw_parts_mut(table, size_of::<cl3::OpenCl>() / size_of::<usize>());
        let mut module = ptr::null_mut();
        let first_function = table
            .iter()
            .copied()
            .find(|&address| address != 0)
            .unwrap_or(0);
        GetModuleHandleExW(
            GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
            first_function as _,
            &mut module,
        );
        adapt_table(table, |name| {
            GetProcAddress(module, name.as_ptr().cast()).map_or(0, |function| function as usize)
        });
    }
}

/// Applies [`adapt_table`] to a layer's dispatch table, for the callbacks that the layer passes.
#[cfg(feature = "layer")]
pub(super) fn adapt_dispatch(
    table: opencl_sys::cl_icd::cl_icd_dispatch,
) -> opencl_sys::cl_icd::cl_icd_dispatch {
    let mut adapted = table;
    let entry_count = size_of_val(&table) / size_of::<usize>();
    // SAFETY: a dispatch table consists of `entry_count` nullable function pointers.
    let entries = unsafe { slice::from_raw_parts_mut((&raw mut adapted).cast(), entry_count) };
    adapt_table(entries, |name| {
        let address = match name.to_bytes() {
            b"clCreateContext" => table.clCreateContext.map(|function| function as usize),
            b"clSetEventCallback" => table.clSetEventCallback.map(|function| function as usize),
            b"clSetMemObjectDestructorCallback" => table
                .clSetMemObjectDestructorCallback
                .map(|function| function as usize),
            _ => None,
        };
        address.unwrap_or(0)
    });
    adapted
}

/// Makes the stdcall functions in `table` callable as `extern "C"`, with `extern "C"` callbacks.
/// `find_function` returns the address of the function with a given name, or 0.
fn adapt_table(table: &mut [usize], find_function: impl Fn(&CStr) -> usize) {
    let with_callbacks = CALLBACKS.map(|(name, callback_index, word_count)| {
        (find_function(name), (callback_index, word_count))
    });
    for function in table.iter_mut().filter(|address| **address != 0) {
        let found = with_callbacks.iter().find(|entry| entry.0 == *function);
        *function = get_or_create_adapter(*function, 0, found.map_or((0, 0), |entry| entry.1));
    }
}

/// Returns the address of an adapter that calls `target`, or 0 if all `MAX_ADAPTERS` are in use.
fn get_or_create_adapter(
    target: usize,
    popped_words: usize,
    (callback_index, word_count): (usize, usize),
) -> usize {
    static ADAPTER_COUNT: Mutex<usize> = Mutex::new(0);
    let (mut adapter_count, popped_bytes) =
        (lock(&ADAPTER_COUNT), popped_words * size_of::<usize>());
    let is_same = |adapter: &Adapter| {
        adapter.target.load(Relaxed) == target && adapter.popped_bytes.load(Relaxed) == popped_bytes
    };
    let index = ADAPTERS[..*adapter_count]
        .iter()
        .position(is_same)
        .unwrap_or(*adapter_count);
    let Some(adapter) = ADAPTERS.get(index) else {
        return 0;
    };
    adapter.popped_bytes.store(popped_bytes, Relaxed);
    adapter.target.store(target, Relaxed);
    adapter.callback_index.store(callback_index, Relaxed);
    adapter.callback_words.store(word_count, Relaxed);
    *adapter_count = (*adapter_count).max(index + 1);
    (run_adapter as *const () as usize).next_multiple_of(ADAPTER_CODE_BYTES)
        + index * ADAPTER_CODE_BYTES
}

/// Adapts the callback among `arguments`, and returns the function to call with them.
extern "C" fn prepare_call(adapter: &Adapter, arguments: *mut usize) -> usize {
    let word_count = adapter.callback_words.load(Relaxed);
    if word_count > 0 {
        // SAFETY: `callback_index` is within the adapter's private copy of the target's arguments.
        let callback = unsafe { &mut *arguments.add(adapter.callback_index.load(Relaxed)) };
        if *callback != 0 {
            *callback = get_or_create_adapter(*callback, word_count, (0, 0));
        }
    }
    adapter.target.load(Relaxed)
}

/// The code of every adapter. It calls its target with a copy of the top of the stack, and then
/// restores the stack pointer, so it need not know how much the target has popped.
#[unsafe(naked)]
unsafe extern "C" fn run_adapter() {
    naked_asm!(
        ".set .Lclarena_adapter, 0",
        ".rept {count}",
        ".balign {code_bytes}",
        "lea eax, [{adapters} + .Lclarena_adapter]",
        "jmp 2f",
        ".set .Lclarena_adapter, .Lclarena_adapter + {adapter_bytes}",
        ".endr",
        "2:",
        "push ebp",
        "mov ebp, esp",
        "push eax",
        ".rept {words}",
        "push dword ptr [esp + 8 + 4 * {words}]",
        ".endr",
        "push esp",
        "push eax",
        "call {prepare}",
        "add esp, 8",
        "call eax",
        // Only eax holds a result. The return address goes above the popped arguments.
        "mov ecx, [ebp - 4]",
        "leave",
        "pop edx",
        "add esp, [ecx]",
        "push edx",
        "ret",
        count = const MAX_ADAPTERS,
        code_bytes = const ADAPTER_CODE_BYTES,
        adapter_bytes = const size_of::<Adapter>(),
        words = const MAX_ARGUMENT_WORDS,
        adapters = sym ADAPTERS,
        prepare = sym prepare_call,
    )
}

#[cfg(test)]
mod tests {
    use std::arch::asm;
    use std::hint::black_box;

    use super::*;

    type Callback = extern "C" fn(usize, usize, &mut usize);

    extern "C" fn add_to_sum(left: usize, right: usize, sum: &mut usize) {
        *sum += left + right;
    }

    #[inline(always)]
    fn read_stack_pointer() -> usize {
        let pointer;
        // SAFETY: this only reads a register.
        unsafe { asm!("mov {}, esp", out(reg) pointer) };
        pointer
    }

    /// Emulates the driver's `clSetEventCallback`, and returns how far the stack pointer moved.
    extern "system" fn set_event_callback(
        event: usize,
        status: usize,
        callback: extern "system" fn(usize, usize, &mut usize),
        data: &mut usize,
    ) -> usize {
        let before = read_stack_pointer();
        callback(event, status, data);
        read_stack_pointer().abs_diff(before)
    }

    #[test]
    fn preserves_stack_pointer_across_call_and_callback() {
        let mut table = [0, set_event_callback as *const () as usize];
        let driver_address = table[1];
        adapt_table(&mut table, |name| {
            usize::from(name == c"clSetEventCallback") * driver_address
        });
        assert_eq!(table[0], 0);
        // SAFETY: `table[1]` is the adapter of `set_event_callback`, and has this signature.
        let call: extern "C" fn(usize, usize, Callback, &mut usize) -> usize =
            unsafe { mem::transmute(table[1]) };
        let (mut sum, before) = (0, read_stack_pointer());
        for _ in 0..2 * MAX_ADAPTERS {
            assert_eq!(black_box(call)(1, 2, add_to_sum, &mut sum), 0);
        }
        assert_eq!((sum, read_stack_pointer()), (6 * MAX_ADAPTERS, before));
    }
}
