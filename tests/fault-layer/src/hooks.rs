//! Hooks that record calls and inject faults, for the OpenCL functions that clarena calls.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr, slice, thread};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::fault_plan::{FAULT_PLAN, Fault, FaultPlan};
use crate::reference_counts::ObjectKind::{self, *};
use CallKind::*;

const INJECTED_ERROR: cl_int = CL_OUT_OF_RESOURCES;

/// What a function does, which determines the indices of the arguments that the layer reads.
#[derive(Clone, Copy)]
enum CallKind {
    Other,
    /// Returns an object. The last argument points to the status.
    Create(ObjectKind),
    Retain(ObjectKind),
    Release(ObjectKind),
    /// The last argument points to the event.
    Enqueue,
    /// The last two arguments point to the event and the status.
    Map,
    Unmap,
    /// The last arguments are `param_name`, `param_value_size`, `param_value` and
    /// `param_value_size_ret`.
    LimitQuery,
    EventInfo,
    Wait,
}

static NEXT_TABLE: AtomicPtr<cl_icd_dispatch> = AtomicPtr::new(ptr::null_mut());

fn get_next_table() -> &'static cl_icd_dispatch {
    // SAFETY: `create_dispatch_table` stores a leaked table before it returns any hook.
    unsafe { &*NEXT_TABLE.load(Ordering::Acquire) }
}

fn with_fault_plan<T>(visit: impl FnOnce(&mut FaultPlan) -> T) -> T {
    FAULT_PLAN.with_borrow_mut(visit)
}

/// Every argument and result in OpenCL is an integer or a pointer.
fn convert_to_word<T>(value: &T) -> u64 {
    const { assert!(size_of::<T>() <= size_of::<u64>()) };
    let mut bits = 0u64;
    // SAFETY: `T` is no larger than `bits`, and integers and pointers have no padding.
    unsafe { (&raw mut bits).cast::<T>().copy_from(value, 1) };
    bits
}

/// Installs a hook for each function. Argument types are inferred from the table's entries.
macro_rules! install_hooks {
    ($table:ident: $($name:ident($($arg:ident)*) $call_kind:expr;)*) => {$({
        #[allow(non_camel_case_types, reason = "each argument names its own type")]
        extern "C" fn hook<$($arg,)* Output>($($arg: $arg),*) -> Output {
            // SAFETY: the hook has the type of the entry that it replaces, and forwards arguments
            // that are valid for that function. The result is the low bytes of a `u64`.
            unsafe {
                let next: extern "C" fn($($arg),*) -> Output =
                    mem::transmute(get_next_table().$name);
                let words = [$(convert_to_word(&$arg)),*];
                let call = || convert_to_word(&next($($arg),*));
                let result = intercept_call(stringify!($name), $call_kind, &words, call);
                mem::transmute_copy(&result)
            }
        }
        $table.$name = Some(hook);
    })*};
}

/// Returns the layer's dispatch table, whose hooks forward calls to `next`.
pub(crate) fn create_dispatch_table(next: cl_icd_dispatch) -> &'static cl_icd_dispatch {
    NEXT_TABLE.store(Box::into_raw(Box::new(next)), Ordering::Release);
    // SAFETY: a table is nullable function pointers. The loader forwards null entries.
    let mut table: cl_icd_dispatch = unsafe { mem::zeroed() };
    install_hooks! { table:
        clGetPlatformInfo(a b c d e) Other;
        clGetDeviceIDs(a b c d e) Other;
        clGetDeviceInfo(a b c d e) LimitQuery;
        clCreateContext(a b c d e f) Create(Context);
        clRetainContext(a) Retain(Context);
        clReleaseContext(a) Release(Context);
        clGetContextInfo(a b c d e) Other;
        clCreateCommandQueue(a b c d) Create(Queue);
        clRetainCommandQueue(a) Retain(Queue);
        clReleaseCommandQueue(a) Release(Queue);
        clGetCommandQueueInfo(a b c d e) Other;
        clFlush(a) Other;
        clFinish(a) Other;
        clCreateBuffer(a b c d e) Create(Mem);
        clCreateSubBuffer(a b c d e) Create(Mem);
        clCreateImage(a b c d e f) Create(Mem);
        clRetainMemObject(a) Retain(Mem);
        clReleaseMemObject(a) Release(Mem);
        clCreateProgramWithSource(a b c d e) Create(Program);
        clBuildProgram(a b c d e f) Other;
        clGetProgramInfo(a b c d e) Other;
        clGetProgramBuildInfo(a b c d e f) Other;
        clReleaseProgram(a) Release(Program);
        clCreateKernel(a b c) Create(Kernel);
        clGetKernelInfo(a b c d e) Other;
        clGetKernelArgInfo(a b c d e f) Other;
        clGetKernelWorkGroupInfo(a b c d e f) LimitQuery;
        clSetKernelArg(a b c d) Other;
        clReleaseKernel(a) Release(Kernel);
        clEnqueueNDRangeKernel(a b c d e f g h i) Enqueue;
        clEnqueueFillBuffer(a b c d e f g h i) Enqueue;
        clEnqueueCopyBuffer(a b c d e f g h i) Enqueue;
        clEnqueueReadBuffer(a b c d e f g h i) Enqueue;
        clEnqueueWriteBuffer(a b c d e f g h i) Enqueue;
        clEnqueueMigrateMemObjects(a b c d e f g) Enqueue;
        clEnqueueMarkerWithWaitList(a b c d) Enqueue;
        clEnqueueBarrierWithWaitList(a b c d) Enqueue;
        clEnqueueMapBuffer(a b c d e f g h i j) Map;
        clEnqueueMapImage(a b c d e f g h i j k l) Map;
        clEnqueueUnmapMemObject(a b c d e f) Unmap;
        clGetEventInfo(a b c d e) EventInfo;
        clWaitForEvents(a b) Wait;
        clSetEventCallback(a b c d) Other;
        clGetEventProfilingInfo(a b c d e) Other;
        clRetainEvent(a) Retain(Event);
        clReleaseEvent(a) Release(Event);
    }
    table.clSetMemObjectDestructorCallback = Some(set_destructor_callback);
    Box::leak(Box::new(table))
}

/// Runs `call` unless the fault plan fails it, and returns the result.
///
/// # Safety
/// `args` are valid arguments of a function with this `call_kind`.
unsafe fn intercept_call(
    name: &'static str,
    call_kind: CallKind,
    args: &[u64],
    call: impl FnOnce() -> u64,
) -> u64 {
    let get_arg_from_end = |index: usize| args[args.len() - 1 - index];
    let returns_pointer = matches!(call_kind, Create(_) | Map);
    let call_number = with_fault_plan(|plan| plan.record_call(name));
    let caller = with_fault_plan(|plan| plan.reference_owner.clone());
    // With reference count polling, a thread can release the segment of another plan's arena.
    let is_foreign_release =
        matches!(call_kind, Release(kind) if caller.resolve_owner((kind, args[0])) != caller);
    if !is_foreign_release
        && with_fault_plan(|plan| plan.should_inject(Fault::FailCall(name, call_number)))
    {
        if let Release(kind) = call_kind {
            with_fault_plan(|plan| plan.failed_release = Some(kind));
        }
        if returns_pointer && get_arg_from_end(0) != 0 {
            // SAFETY: the last argument is a non-null pointer to a writable status.
            unsafe { *(get_arg_from_end(0) as *mut cl_int) = INJECTED_ERROR };
        }
        return if returns_pointer {
            0
        } else {
            convert_to_word(&INJECTED_ERROR)
        };
    }

    let released_handle = match call_kind {
        Release(kind) => Some((kind, args[0])),
        Unmap => Some((Mapping, args[1])),
        _ => None,
    };
    // Remove the reference first: after the call, the driver may reuse the handle on another
    // thread.
    let removed_reference = released_handle.map(|handle| (caller.remove_reference(handle), handle));
    let mut result = call();
    if (result != 0) != returns_pointer {
        if let Some((owner, handle)) = removed_reference {
            owner.add_reference(handle);
        }
        return result;
    }
    // SAFETY: each pointer in `args` is null or valid for its parameter, and the call succeeded, so
    // the driver has initialised the outputs.
    with_fault_plan(|plan| unsafe {
        match call_kind {
            Other => {}
            Create(kind) => caller.add_reference((kind, result)),
            Retain(kind) => caller.add_reference((kind, args[0])),
            Release(_) => {
                plan.failed_event
                    .take_if(|event| *event == args[0] as usize);
            }
            Enqueue | Map | Unmap => {
                let commands = plan.commands_by_queue.entry(args[0] as usize);
                commands.or_default().insert(name);
                if name == "clEnqueueFillBuffer" {
                    plan.fill_repetition_count += (args[5] / args[3]) as usize;
                }
                let owner = caller.resolve_owner((Queue, args[0]));
                if matches!(call_kind, Map) {
                    owner.add_reference((Mapping, args[1]));
                    plan.map_flags.push(args[3]);
                    plan.map_flags.truncate(1000);
                }
                if let Some(&event) =
                    (get_arg_from_end(returns_pointer.into()) as *const usize).as_ref()
                {
                    owner.add_reference((Event, event as u64));
                    // Another thread may have released the failed event, whose address this reuses.
                    plan.failed_event.take_if(|failed| *failed == event);
                    if plan.should_inject(Fault::FailCommand(name, call_number)) {
                        plan.failed_event = Some(event);
                    }
                }
            }
            LimitQuery => {
                if let Some(Fault::OverrideProperty(_, value)) = plan.fault
                    && get_arg_from_end(1) != 0
                    && plan
                        .should_inject(Fault::OverrideProperty(get_arg_from_end(3) as u32, value))
                {
                    let value_bytes = slice::from_raw_parts_mut(
                        get_arg_from_end(1) as *mut u8,
                        get_arg_from_end(2) as _,
                    );
                    let pattern = value.to_le_bytes().into_iter().cycle();
                    for (byte, replacement) in value_bytes.iter_mut().zip(pattern) {
                        *byte = replacement;
                    }
                }
            }
            EventInfo => {
                let status = args[3] as *mut cl_int;
                let is_status_query = args[1] == u64::from(CL_EVENT_COMMAND_EXECUTION_STATUS);
                plan.status_query_count += usize::from(is_status_query);
                if is_status_query
                    && plan.failed_event == Some(args[0] as usize)
                    && *status == CL_COMPLETE
                {
                    *status = INJECTED_ERROR;
                }
            }
            Wait => {
                let events = slice::from_raw_parts(args[1] as *const usize, args[0] as usize);
                if plan
                    .failed_event
                    .is_some_and(|event| events.contains(&event))
                {
                    result = convert_to_word(&CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST);
                }
            }
        }
    });
    result
}

type Destructor = Option<unsafe extern "C" fn(cl_mem, *mut c_void)>;

unsafe extern "C" fn set_destructor_callback(
    mem: cl_mem,
    callback: Destructor,
    user_data: *mut c_void,
) -> cl_int {
    type DelayedCallback = Box<dyn FnOnce() + Send>;
    extern "C" fn spawn_delayed_callback(_: cl_mem, delayed_callback: *mut c_void) {
        // SAFETY: the pointer is the `Box<DelayedCallback>` that `set_destructor_callback` leaked,
        // and the driver calls back once.
        thread::spawn(*unsafe { Box::from_raw(delayed_callback.cast::<DelayedCallback>()) });
    }
    let (mut callback, mut user_data) = (callback, user_data);
    if let Some(fault @ Fault::DelayDestructorCallbacks(delay)) = with_fault_plan(|plan| plan.fault)
        && with_fault_plan(|plan| plan.should_inject(fault))
        && let Some(original_callback) = callback.replace(spawn_delayed_callback)
    {
        let (mem, original_user_data) = (mem as usize, user_data as usize);
        let delayed_callback: DelayedCallback = Box::new(move || {
            thread::sleep(delay);
            // SAFETY: the object is destroyed, and the callback runs once, with its own user data.
            unsafe { original_callback(mem as _, original_user_data as _) };
        });
        user_data = Box::into_raw(Box::new(delayed_callback)).cast();
    }
    let set_callback = get_next_table()
        .clSetMemObjectDestructorCallback
        .expect("the loader left a dispatch table entry null");
    // SAFETY: `mem` is live, `user_data` is what `callback` expects, and `Other` reads no argument.
    unsafe {
        let call = || convert_to_word(&set_callback(mem, callback, user_data));
        intercept_call("clSetMemObjectDestructorCallback", Other, &[], call) as cl_int
    }
}
