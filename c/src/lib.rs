//! The C API. cargo-c generates `clarena.h` from this crate, with its doc comments.
#![expect(non_camel_case_types, reason = "these are the C names")]
#![allow(
    clippy::missing_safety_doc,
    reason = "the header describes each pointer"
)]

mod handles;
mod statistics;
mod status;

use std::ffi::c_char;

use clarena::ReleasePolicy;
use clarena::internals::create_binding_builder;
use clarena::opencl3::command_queue::CommandQueue;
use opencl_sys::*;

use handles::ArenaEntry;
pub use statistics::clarena_statistics;
use status::{ApiError, check_not_null, return_handle, return_status};

/// Never defined: an arena's handle is only an identifier.
#[derive(Debug)]
pub struct clarena_arena_s(());

/// The handle of an arena.
pub type clarena_arena = *mut clarena_arena_s;

/// A flag for a buffer that other code may retain past its release. Its memory is reused only once
/// `CL_MEM_REFERENCE_COUNT` shows no other reference. Many drivers count pending commands too, and
/// Intel's GPU driver does not count sub-buffers and images.
pub const CLARENA_BUFFER_SHARED: u32 = 1;

/// A flag for a buffer that is used on undeclared queues. Its memory is reused only once the driver
/// has destroyed it. Mesa's rusticl does that too early, and gets `CL_INVALID_OPERATION`.
pub const CLARENA_BUFFER_ANY_QUEUE: u32 = 2;

/// Creates an arena, which retains `context` and `queue`. Returns NULL on failure.
///
/// `queue` is where its buffers are used. If it is NULL, a buffer without flags is
/// `CLARENA_BUFFER_ANY_QUEUE`, and a shared one needs `clarena_record_queue` for each of its queues.
///
/// The arena commits `capacity_bytes`, rounded up to pages, at once, and never exceeds it. With 0 it
/// starts empty and grows.
/// `errcode_ret` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clarena_create_arena(
    context: cl_context,
    queue: cl_command_queue,
    capacity_bytes: usize,
    errcode_ret: *mut cl_int,
) -> clarena_arena {
    let create = || {
        check_not_null(context, "context", CL_INVALID_CONTEXT)?;
        let builder = create_binding_builder((capacity_bytes > 0).then_some(capacity_bytes));
        // SAFETY: `context` is a valid context, as OpenCL's own calls require.
        let mut builder = unsafe { builder.raw_context(context) }?;
        let has_queue = !queue.is_null();
        if has_queue {
            // SAFETY: a `queue` that is not null is a valid queue.
            builder = unsafe { builder.raw_queue(queue) }?;
        }
        let arena = builder.build()?;
        Ok(handles::insert_arena(ArenaEntry { arena, has_queue }))
    };
    // SAFETY: `errcode_ret` is null or writable.
    return_handle(unsafe { errcode_ret.as_mut() }, create)
}

/// Creates a read-write buffer of `size_bytes`, with unspecified contents. Returns NULL on failure.
///
/// `flags` is 0 or a `CLARENA_BUFFER_` flag. The status is `CL_INVALID_BUFFER_SIZE` for 0 bytes or more
/// than the device allows, and `CL_MEM_OBJECT_ALLOCATION_FAILURE` if the arena is full. The call waits
/// for the device only if it needs the memory of released buffers that are still busy, and never for one of
/// its own size that had no flag and no recorded queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clarena_create_buffer(
    arena: clarena_arena,
    flags: u32,
    size_bytes: usize,
    errcode_ret: *mut cl_int,
) -> cl_mem {
    let create = || {
        let entry = handles::find_arena(arena)?;
        let policy = match flags {
            0 if entry.has_queue => ReleasePolicy::AfterQueues,
            CLARENA_BUFFER_SHARED => ReleasePolicy::AfterReferences,
            0 | CLARENA_BUFFER_ANY_QUEUE => ReleasePolicy::AfterDestruction,
            _ => {
                let message = format!(
                    "flags is {flags:#x}: pass 0, CLARENA_BUFFER_SHARED or CLARENA_BUFFER_ANY_QUEUE"
                );
                return Err(ApiError::new(CL_INVALID_VALUE, message));
            }
        };
        if size_bytes == 0 {
            return Err(ApiError::new(
                CL_INVALID_BUFFER_SIZE,
                "size_bytes is 0: request at least 1",
            ));
        }
        let buffer = entry.arena.alloc_raw(size_bytes, policy)?;
        Ok(handles::insert_buffer(buffer))
    };
    // SAFETY: `errcode_ret` is null or writable.
    return_handle(unsafe { errcode_ret.as_mut() }, create)
}

/// Returns a buffer to its arena, in place of `clReleaseMemObject`, and does not wait.
///
/// Commands that are already enqueued still run. The next buffer of this size may be the same `cl_mem`,
/// so unless it had a flag, enqueue nothing more on it, or on a sub-buffer or an image made from it.
#[unsafe(no_mangle)]
pub extern "C" fn clarena_release_buffer(buffer: cl_mem) -> cl_int {
    return_status(|| handles::remove_buffer(buffer).map(drop))
}

/// Declares that commands on `queue` use `buffer`. Call it before the first of them.
///
/// They then run after those of the memory's previous buffer, and the memory is not reused until the
/// commands that are in `queue` at the release are complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clarena_record_queue(buffer: cl_mem, queue: cl_command_queue) -> cl_int {
    return_status(|| {
        let buffer = handles::find_buffer(buffer)?;
        check_not_null(queue, "queue", CL_INVALID_COMMAND_QUEUE)?;
        // The wrapper borrows the caller's reference, and no kernel is enqueued through it.
        let queue = std::mem::ManuallyDrop::new(CommandQueue::new(queue, 1));
        Ok(buffer.record_queue(&queue)?)
    })
}

/// Gets the size of the largest buffer that can be created now. Released buffers count as free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clarena_get_available_bytes(
    arena: clarena_arena,
    available_bytes: *mut usize,
) -> cl_int {
    return_status(|| {
        let entry = handles::find_arena(arena)?;
        check_not_null(available_bytes, "available_bytes", CL_INVALID_VALUE)?;
        // SAFETY: the pointer is not null, and the caller passes one that is writable.
        unsafe { available_bytes.write(entry.arena.available()) };
        Ok(())
    })
}

/// Gets a snapshot of the arena's use, with no call to the driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clarena_get_statistics(
    arena: clarena_arena,
    statistics: *mut clarena_statistics,
) -> cl_int {
    return_status(|| {
        let entry = handles::find_arena(arena)?;
        check_not_null(statistics, "statistics", CL_INVALID_VALUE)?;
        // SAFETY: the pointer is not null, and the caller passes one that is writable.
        unsafe { statistics.write((&entry.arena).into()) };
        Ok(())
    })
}

/// Decommits the arena's free memory, and stores the byte count in `trimmed_bytes` unless it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clarena_trim_arena(
    arena: clarena_arena,
    trimmed_bytes: *mut usize,
) -> cl_int {
    return_status(|| {
        let bytes = handles::find_arena(arena)?.arena.trim()?;
        // SAFETY: the pointer is null or writable.
        if let Some(trimmed_bytes) = unsafe { trimmed_bytes.as_mut() } {
            *trimmed_bytes = bytes;
        }
        Ok(())
    })
}

/// Returns the message of this thread's last failed call, or "". It is valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn clarena_get_last_error() -> *const c_char {
    status::get_last_message()
}

/// Releases an arena. Its live buffers stay valid, and keep it alive. Whichever release comes last
/// waits for the device, and frees the memory.
#[unsafe(no_mangle)]
pub extern "C" fn clarena_release_arena(arena: clarena_arena) -> cl_int {
    return_status(|| handles::remove_arena(arena).map(drop))
}
