//! Shared test helpers. The tests need one OpenCL device of any kind, and fail without one.
#![allow(dead_code, reason = "each test binary uses a subset")]

mod blocking;
pub mod history;
pub mod instructions;
mod skip;
pub mod workload;

use std::process::Command;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clarena::aligned_vec::{AVec, RuntimeAlign};
use clarena::{Arena, Buffer, Builder, Kernel, Lent};
use opencl3::command_queue::CommandQueue;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};

#[allow(unused_imports, reason = "each test binary uses a subset")]
pub use blocking::{spawn_blocked, spawn_until_blocked, wait_for_unrelated_launches};
#[allow(unused_imports, reason = "each test binary uses a subset")]
pub use skip::*;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

const CONDITION_TIMEOUT: Duration = Duration::from_secs(20);
const OPERATION_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

const SOURCE: &str = "
    kernel void add(global uint *words, uint value) { words[get_global_id(0)] += value; }
    kernel void set(global uint *words, uint value) { words[get_global_id(0)] = value; }
    kernel void copy(global const uint *source, global uint *target) {
        target[get_global_id(0)] = source[get_global_id(0)];
    }";

/// Returns the path of the `clarena` executable, in a bundle's directory or in cargo's output.
pub fn get_command_path() -> std::path::PathBuf {
    let bundled = std::env::var_os("CLARENA_TEST_ARTIFACTS").map(std::path::PathBuf::from);
    (bundled.map(|directory| directory.join("clarena")))
        .or_else(|| option_env!("CARGO_BIN_EXE_clarena").map(Into::into))
        .expect("only the tests of the clarena package call this")
}

pub fn get_page_size() -> usize {
    region::page::size()
}

pub fn print_device() {
    static PRINT_ONCE: Once = Once::new();
    PRINT_ONCE.call_once(|| {
        let device = clarena::default_device().unwrap();
        println!("device: {} ({})", device.name, device.driver);
    });
}

pub fn create_builder(capacity_bytes: usize) -> Builder {
    print_device();
    Arena::builder(capacity_bytes)
}

pub fn create_arena(capacity_bytes: usize) -> Arena {
    create_builder(capacity_bytes).build().unwrap()
}

/// Selects the reserved backing, for tests that need pages to be decommitted or remapped.
pub fn create_reserved_builder(capacity_bytes: usize) -> Builder {
    create_builder(capacity_bytes).backing(clarena::Backing::Reserved)
}

/// Selects the heap backing, for tests that dereference a buffer's address without mapping it.
pub fn create_heap_builder(capacity_bytes: usize) -> Builder {
    create_builder(capacity_bytes).backing(clarena::Backing::Heap)
}

/// Returns the largest alignment that `alloc_aligned` supports on every driver.
pub fn get_max_alignment(arena: &Arena) -> usize {
    match arena.backing() {
        clarena::Backing::Driver => 64,
        _ => 1 << 30,
    }
}

/// Whether the default device accesses host memory without copying it.
pub fn is_device_zero_copy() -> bool {
    let device = clarena::default_device().unwrap();
    device
        .sharing_on(clarena::Backing::Heap)
        .unwrap()
        .is_zero_copy()
}

pub fn is_zink(device: &clarena::DeviceInfo) -> bool {
    device.name.starts_with("zink")
}

pub fn is_zink_26(device: &clarena::DeviceInfo) -> bool {
    is_zink(device) && device.driver.starts_with("rusticl 26")
}

/// Leaks `arena`, which will have images, where its drop would crash a later arena's kernel.
pub fn keep_alive_on_zink_26(arena: &Arena) {
    if is_zink_26(arena.device()) {
        report_skip("the arena's drop: see reproductions/zink_image_queues.c");
        std::mem::forget(arena.clone());
    }
}

/// Fills the arena with buffers of `block_bytes` and frees every second one. Returns each live
/// buffer with its index, which is also the value of its elements.
pub fn fragment_arena(arena: &Arena, block_bytes: usize) -> Vec<(u32, Buffer<u32>)> {
    let block_count = arena.stats().capacity / block_bytes;
    let buffers: Vec<_> = (0..block_count as u32)
        .map(|index| (index, create_filled_buffer(arena, block_bytes / 4, index)))
        .collect();
    buffers.into_iter().step_by(2).collect()
}

/// Builds the kernel `name`, which is `add`, `set` or `copy`.
pub fn build_kernel(arena: &Arena, name: &str) -> Kernel {
    arena.kernel(SOURCE, name).unwrap()
}

/// Launches `add` or `set` over all of `buffer`, on the arena's queue.
pub fn launch_kernel(arena: &Arena, kernel: &Kernel, buffer: &mut Buffer<u32>, value: u32) {
    launch_kernel_on(arena, arena.queue(), kernel, buffer, value);
}

/// Launches `add` or `set` over all of `buffer`, on `queue`.
pub fn launch_kernel_on(
    arena: &Arena,
    queue: &CommandQueue,
    kernel: &Kernel,
    buffer: &mut Buffer<u32>,
    value: u32,
) {
    let launch = arena.launch(kernel).on(queue).global([buffer.len()]);
    // SAFETY: there is one work-item for each element.
    unsafe { launch.arg(buffer).arg(value).run() }.unwrap();
}

/// Launches `copy` over all of `target`.
pub fn launch_copy(arena: &Arena, kernel: &Kernel, source: &Buffer<u32>, target: &mut Buffer<u32>) {
    assert!(source.len() >= target.len());
    let launch = arena.launch(kernel).global([target.len()]);
    // SAFETY: there is one work-item for each element.
    unsafe { launch.arg(source).arg(target).run() }.unwrap();
}

/// Lends `buffer` to `queue`, and enqueues `add` or `set` there with `clEnqueueNDRangeKernel`.
pub fn lend_and_enqueue_kernel(
    queue: &CommandQueue,
    kernel: &Kernel,
    buffer: &mut Buffer<u32>,
    value: u32,
    wait_list: &[&BlockingEvent],
) {
    let len = buffer.len();
    enqueue_kernel_on_loan(
        queue,
        kernel,
        &buffer.lend(queue).unwrap(),
        len,
        value,
        wait_list,
    );
}

/// Enqueues `add` or `set` with `clEnqueueNDRangeKernel`. `lent` must have `len` elements and be
/// lent to `queue`.
pub fn enqueue_kernel_on_loan(
    queue: &CommandQueue,
    kernel: &Kernel,
    lent: &Lent<u32>,
    len: usize,
    value: u32,
    wait_list: &[&BlockingEvent],
) {
    let wait_list: Vec<_> = wait_list
        .iter()
        .map(|event| event.as_event().get())
        .collect();
    let null = std::ptr::null();
    // SAFETY: there is one work-item for each element, and the loan is active during the enqueue.
    unsafe {
        kernel.set_arg(0, lent).unwrap();
        kernel.set_arg(1, &value).unwrap();
        queue
            .enqueue_nd_range_kernel(kernel.get(), 1, null, &len, null, &wait_list)
            .unwrap();
    }
}

pub fn create_filled_buffer(arena: &Arena, len: usize, value: u32) -> Buffer<u32> {
    let mut buffer = arena.alloc(len).unwrap();
    buffer.write().unwrap().fill(value);
    buffer
}

/// Imports page-aligned host memory that holds `len` copies of `value`.
pub fn import_filled_buffer(arena: &Arena, len: usize, value: u32) -> Buffer<u32> {
    let mut vec =
        AVec::<_, RuntimeAlign>::from_iter(get_page_size(), std::iter::repeat_n(value, len));
    arena.import(&mut vec).unwrap()
}

#[track_caller]
pub fn assert_all_equal(buffer: &mut Buffer<u32>, expected: u32) {
    let first_mismatch = buffer
        .read()
        .unwrap()
        .iter()
        .enumerate()
        .find(|(_, element)| **element != expected);
    assert_eq!(
        first_mismatch, None,
        "the element at (index, value) differs from the expected {expected}"
    );
}

pub fn create_queue(arena: &Arena, properties: u64) -> CommandQueue {
    require_queue_properties(arena.device(), properties);
    // SAFETY: the device belongs to the arena's context.
    unsafe { CommandQueue::create(arena.context(), arena.device().device.id(), properties) }
        .unwrap()
}

/// A user event that blocks commands. It completes when dropped, so a failed test cannot hang.
pub struct BlockingEvent {
    user_event: Event,
    /// Retained because PoCL 3.1 aborts when a command fails after its event is released.
    barrier_event: Option<Event>,
}

impl BlockingEvent {
    pub fn new(arena: &Arena) -> Self {
        require_queue_threads(arena.device());
        let event = create_user_event(arena.context().get()).unwrap();
        Self {
            user_event: Event::new(event),
            barrier_event: None,
        }
    }

    /// Creates an event that blocks all later commands on `queue`.
    pub fn block_queue(arena: &Arena, queue: &CommandQueue) -> Self {
        let mut blocking_event = Self::new(arena);
        // SAFETY: the event is live.
        let barrier =
            unsafe { queue.enqueue_barrier_with_wait_list(&[blocking_event.user_event.get()]) };
        blocking_event.barrier_event = Some(barrier.unwrap());
        blocking_event
    }

    pub fn as_event(&self) -> &Event {
        &self.user_event
    }

    /// Completes the event if it is still pending, which unblocks the commands that wait for it.
    pub fn complete(&self) {
        if self.user_event.command_execution_status().unwrap().0 > CL_COMPLETE {
            set_user_event_status(self.user_event.get(), CL_COMPLETE).unwrap();
        }
    }

    /// Sets the event's status to the error `code`, which fails the commands that wait for it.
    pub fn fail(&self, code: i32) {
        set_user_event_status(self.user_event.get(), code).unwrap();
    }
}

impl Drop for BlockingEvent {
    fn drop(&mut self) {
        self.complete();
    }
}

/// Sets `flag` when dropped, so that a failed test still stops the threads that poll it.
pub fn set_on_drop(flag: &AtomicBool) -> impl Sized {
    std::mem::DropGuard::new(flag, |flag| flag.store(true, Relaxed))
}

/// Polls until `condition` is true, and panics after a timeout.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(
            start_time.elapsed() < CONDITION_TIMEOUT,
            "`condition` is still false after {CONDITION_TIMEOUT:?}"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Asserts that `operation` returns while `blocker` is alive. Then drops `blocker`, even after a
/// timeout, so that a failed test cannot hang.
#[track_caller]
pub fn assert_completes_while_blocked<T: Send>(
    blocker: impl Sized,
    operation: impl FnOnce() -> T + Send,
) -> T {
    run_with_timeout(operation, |_| drop(blocker))
}

/// Asserts that `operation` returns while `events` are pending. Completes them only after a timeout.
#[track_caller]
pub fn assert_completes_before_events<T: Send>(
    events: &[BlockingEvent],
    operation: impl FnOnce() -> T + Send,
) -> T {
    run_with_timeout(operation, |is_timed_out| {
        if is_timed_out {
            events.iter().for_each(BlockingEvent::complete);
        }
    })
}

/// Runs `operation` on a new thread, and panics if it times out. `before_join` receives whether it
/// timed out, and must unblock it in that case.
#[track_caller]
fn run_with_timeout<T: Send>(
    operation: impl FnOnce() -> T + Send,
    before_join: impl FnOnce(bool),
) -> T {
    let (is_timed_out, result) = std::thread::scope(|scope| {
        let (start_time, thread) = (Instant::now(), scope.spawn(operation));
        while !thread.is_finished() && start_time.elapsed() < OPERATION_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
        }
        let is_timed_out = !thread.is_finished();
        before_join(is_timed_out);
        (is_timed_out, thread.join().unwrap())
    });
    assert!(
        !is_timed_out,
        "`operation` was still blocked after {OPERATION_TIMEOUT:?}"
    );
    result
}

/// The environment for [`limit_address_space`]. On a machine with many cores, glibc otherwise
/// reserves 64 MiB of address space for each thread that the driver starts.
pub const SINGLE_MALLOC_ARENA: (&str, &str) = ("MALLOC_ARENA_MAX", "1");

/// Sets `RLIMIT_AS` to the process's current address space plus `extra_bytes`.
#[cfg(target_os = "linux")]
pub fn limit_address_space(extra_bytes: usize) {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let page_count: usize = statm.split(' ').next().unwrap().parse().unwrap();
    let limit_bytes = (page_count * get_page_size() + extra_bytes) as _;
    let limit = libc::rlimit {
        rlim_cur: limit_bytes,
        rlim_max: limit_bytes,
    };
    // SAFETY: `limit` outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

/// Runs the calling test alone in a subprocess with `environment`, to isolate process-wide state.
pub fn run_in_subprocess(environment: &[(&str, &str)], test: impl FnOnce()) {
    if let Some(output) = get_subprocess_output(environment, test) {
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && text.contains("1 passed"),
            "{text}"
        );
    }
}

/// Runs the calling test alone in a subprocess, and returns its output and exit status without
/// checking them. Returns `None` inside the subprocess.
pub fn get_subprocess_output(
    environment: &[(&str, &str)],
    test: impl FnOnce(),
) -> Option<std::process::Output> {
    const SUBPROCESS_VARIABLE: &str = "CLARENA_TEST_SUBPROCESS";
    if std::env::var_os(SUBPROCESS_VARIABLE).is_some() {
        test();
        return None;
    }
    let test_name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &test_name, "--include-ignored", "--nocapture"]);
    command
        .env(SUBPROCESS_VARIABLE, "1")
        .envs(environment.iter().copied());
    let output = command.output().unwrap();
    (String::from_utf8_lossy(&output.stderr).lines())
        .filter(|line| line.starts_with(SKIP_PREFIX))
        .for_each(print_uncaptured);
    Some(output)
}

/// Asserts that the OS counts `expected_bytes` as resident in `start..end`. With Linux's native
/// reserved backing, they must also form one mapping.
#[track_caller]
pub fn assert_resident(start: usize, end: usize, expected_bytes: usize) {
    let (mapping_count, resident_bytes) = measure_mappings_and_resident_bytes(start, end);
    assert_eq!(resident_bytes, expected_bytes);
    if cfg!(all(target_os = "linux", not(clarena_portable_pages))) {
        assert_eq!(mapping_count, usize::from(expected_bytes > 0));
    }
}

/// Returns the number of accessible mappings in `start..end`, and their committed bytes in that range.
#[cfg(not(target_os = "linux"))]
pub fn measure_mappings_and_resident_bytes(start: usize, end: usize) -> (usize, usize) {
    let regions = region::query_range(start as *const u8, end - start).unwrap();
    let accessible = regions
        .map_while(Result::ok)
        .filter(|mapping| mapping.is_readable());
    let sizes = accessible
        .map(|mapping| mapping.as_range().end.min(end) - mapping.as_range().start.max(start));
    sizes.fold((0, 0), |(count, sum), size| (count + 1, sum + size))
}

/// Returns the number of accessible mappings that overlap `start..end`, and their resident bytes
/// according to `/proc/self/smaps`.
#[cfg(target_os = "linux")]
pub fn measure_mappings_and_resident_bytes(start: usize, end: usize) -> (usize, usize) {
    let (mut is_in_range, mut mapping_count, mut resident_kib) = (false, 0, 0);
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let mut words = line.split_whitespace();
        let first_word = words.next().unwrap();
        if let Some((mapping_start, mapping_end)) = first_word.split_once('-') {
            let parse_hex = |text| usize::from_str_radix(text, 16).unwrap();
            is_in_range = parse_hex(mapping_start) < end && parse_hex(mapping_end) > start;
            mapping_count += usize::from(is_in_range && words.next() != Some("---p"));
        } else if is_in_range && first_word == "Rss:" {
            resident_kib += words.next().unwrap().parse::<usize>().unwrap();
        }
    }
    (mapping_count, resident_kib * KIB)
}
