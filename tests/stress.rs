//! Eight threads and three queues in a nearly full arena, with every byte checked against a model.
//!
//! Each thread takes a fixed number of steps, which `CLARENA_STRESS_SEED` selects. The scheduler
//! still decides how the threads interleave. `CLARENA_STRESS_ROUNDS` sets the number of rounds on each
//! kind of arena. With `--nocapture` it prints the memory in use as it goes.

mod common;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, RwLock};
use std::time::Duration;
use std::{env, mem, process, thread};

use clarena::{Arena, ArenaVec, Arg, Backing, Buffer, Error, Image, Kernel, Program, Result};
use common::*;
use fastrand::Rng;
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::memory::{CL_RGBA, CL_UNSIGNED_INT32};

const CAPACITY: usize = 4 * MIB;
const THREAD_COUNT: usize = 8;
const MAX_BUFFERS_PER_THREAD: usize = 24;
const MAX_VECTOR_LEN: usize = 1 << 17;
const DEFAULT_ROUND_COUNT: u64 = 10;
/// The number of steps that each thread runs in a round.
const STEPS_PER_ROUND: usize = 700;
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);

/// A driver's own pools and the C allocator's may still grow by this much after the first rounds.
const MAX_RESIDENT_GROWTH_BYTES: usize = 32 * MIB;

/// Each kernel uses one work-item, since PoCL recompiles for each work-group size. The result
/// depends on the order of launches. `last` keeps the extra load of Mesa 26's lavapipe in bounds:
/// see reproductions/lavapipe_masked_load.c.
const SOURCE: &str = "kernel void update_hash(global uint *hashes, uint len, uint value) {
    if (len == 0) return;
    volatile uint last = len - 1;
    for (uint i = 0; i < len; i++) hashes[i] = 3 * hashes[min(i, last)] + value;
}
kernel void hash_input(global const uint *input, global uint *hashes, uint len) {
    if (len == 0) return;
    volatile uint last = len - 1;
    for (uint i = 0; i < len; i++) hashes[i] = 3 * hashes[min(i, last)] + input[min(i, last)];
}
#ifdef __IMAGE_SUPPORT__
kernel void copy_to_image(global const uint *input, write_only image2d_t image) {
    for (int y = 0, i = 0; y < get_image_height(image); y++)
        for (int x = 0; x < get_image_width(image); x++, i += 4)
            write_imageui(image, (int2)(x, y), vload4(0, input + i));
}
#endif";

fn update_hash(model: &mut [u32], value: u32) {
    for hash in model {
        *hash = hash.wrapping_mul(3).wrapping_add(value);
    }
}

/// A buffer and its expected contents.
struct ModelledBuffer {
    buffer: Buffer<u32>,
    model: Vec<u32>,
}

impl ModelledBuffer {
    fn check_contents(&self) -> Result<()> {
        assert!(self.buffer.read()? == self.model, "{:?}", self.buffer);
        Ok(())
    }
}

struct SharedState {
    arena: Arena,
    program: Program,
    /// Every thread reads this buffer, and modifies it under the write lock.
    shared_input: RwLock<ModelledBuffer>,
    other_queues: [CommandQueue; 2],
    /// Transfers a buffer from one thread to another.
    exchange_slot: Mutex<Option<ModelledBuffer>>,
}

impl SharedState {
    fn select_queue(&self, random: &mut Rng) -> &CommandQueue {
        let other = self.other_queues.get(random.usize(..3));
        other.unwrap_or(self.arena.queue())
    }

    /// Applies `update_hash` to `argument` on a random queue, and to `model` on the host.
    fn launch_hash<'a>(
        &'a self,
        kernel: &'a Kernel,
        random: &mut Rng,
        argument: impl Into<Arg<'a>>,
        model: &mut [u32],
    ) -> Result<()> {
        let value = random.u32(..);
        update_hash(model, value);
        let launch = self.arena.launch(kernel).on(self.select_queue(random));
        let launch = launch.arg(argument).arg(model.len() as u32).arg(value);
        // SAFETY: `argument` is as long as its model.
        unsafe { launch.global([1]).run() }
    }
}

struct Worker<'a> {
    shared: &'a SharedState,
    random: Rng,
    hash_kernel: Kernel,
    hash_input_kernel: Kernel,
    /// `None` if the device has no images.
    image_kernel: Option<Kernel>,
    /// An image and its expected contents.
    image: Option<(Image<[u32; 4]>, Vec<u32>)>,
    buffers: Vec<ModelledBuffer>,
    vector: ArenaVec<u32>,
    vector_model: Vec<u32>,
    failed_allocation_count: u64,
}

impl<'a> Worker<'a> {
    fn new(shared: &'a SharedState, random: Rng) -> Self {
        Self {
            shared,
            random,
            hash_kernel: shared.program.kernel("update_hash").unwrap(),
            hash_input_kernel: shared.program.kernel("hash_input").unwrap(),
            image_kernel: supports_images(shared.arena.device())
                .then(|| shared.program.kernel("copy_to_image").unwrap()),
            image: None,
            buffers: Vec::new(),
            vector: shared.arena.vec(),
            vector_model: Vec::new(),
            failed_allocation_count: 0,
        }
    }

    fn run_round(&mut self) {
        for _ in 0..STEPS_PER_ROUND {
            match self.run_step() {
                Err(Error::OutOfMemory { .. } | Error::Fragmented { .. }) => {
                    self.failed_allocation_count += 1;
                    self.buffers.pop();
                }
                result => result.unwrap(),
            }
        }
        self.buffers
            .iter_mut()
            .for_each(|buffer| buffer.check_contents().unwrap());
        assert!(self.vector.read().unwrap() == self.vector_model);
        self.image = None;
    }

    fn run_step(&mut self) -> Result<()> {
        match self.random.usize(..11) {
            0 => self.resize_vector(),
            1..=2 if self.buffers.len() < MAX_BUFFERS_PER_THREAD => self.allocate_buffer(),
            _ if self.buffers.is_empty() => self.allocate_buffer(),
            3 | 4 => self.access_shared_input(),
            5 if self.random.usize(..4) == 0 => self.replace_image(),
            _ => self.access_random_buffer(),
        }
    }

    /// Hashes a slice of `shared_input` into a buffer, while the host and other threads read it
    /// too. One call in eight modifies `shared_input` instead.
    fn access_shared_input(&mut self) -> Result<()> {
        let (shared, random) = (self.shared, &mut self.random);
        if random.usize(..8) == 0 {
            let ModelledBuffer { buffer, model } = &mut *shared.shared_input.write().unwrap();
            if random.bool() {
                return shared.launch_hash(&self.hash_kernel, random, buffer, model);
            }
            let range = random.usize(..2000)..random.usize(2000..model.len());
            let value = random.u32(..);
            update_hash(buffer.write_range(range.clone())?, value);
            update_hash(&mut model[range], value);
            return Ok(());
        }
        let (shared_input, alignment_len) = (
            shared.shared_input.read().unwrap(),
            shared.arena.alignment() / 4,
        );
        let start = random.usize(..4) * alignment_len;
        let (input, input_model) = (
            shared_input.buffer.slice(start..)?,
            &shared_input.model[start..],
        );
        let host_view = random.bool().then(|| input.read()).transpose()?;
        let index = random.usize(..self.buffers.len());
        let ModelledBuffer { buffer, model } = &mut self.buffers[index];
        let len = model.len().min(input_model.len());
        let launch = shared
            .arena
            .launch(&self.hash_input_kernel)
            .on(shared.select_queue(random));
        // SAFETY: `input` and `buffer` have at least `len` elements.
        unsafe {
            launch
                .arg(&input)
                .arg(buffer)
                .arg(len as u32)
                .global([1])
                .run()
        }?;
        (model.iter_mut().zip(input_model))
            .for_each(|(hash, &value)| update_hash(std::slice::from_mut(hash), value));
        assert!(host_view.is_none_or(|host_view| host_view == input_model));
        Ok(())
    }

    /// Checks or drops the previous image, and copies a buffer into a new one with a kernel.
    fn replace_image(&mut self) -> Result<()> {
        let (shared, random) = (self.shared, &mut self.random);
        if let Some((image, model)) = self.image.take().filter(|_| random.bool()) {
            assert!(image.read()?.pixels().flatten().eq(model), "{image:?}");
        }
        let ModelledBuffer { buffer, model } = &self.buffers[random.usize(..self.buffers.len())];
        let width = [1, 7, 64][random.usize(..3)];
        let height = (model.len() / 4 / width).min(16);
        if height > 0
            && let Some(image_kernel) = &self.image_kernel
        {
            let mut image = shared
                .arena
                .image([width, height], CL_RGBA, CL_UNSIGNED_INT32)?;
            let launch = shared
                .arena
                .launch(image_kernel)
                .on(shared.select_queue(random));
            // SAFETY: the buffer has four elements for each pixel.
            unsafe { launch.arg(buffer).arg(&mut image).global([1]).run() }?;
            self.image = Some((image, model[..4 * width * height].to_vec()));
        }
        Ok(())
    }

    /// Returns between one element and a sixteenth of the arena. Half of the lengths are powers of
    /// two, so that they repeat.
    fn generate_elements(&mut self) -> Vec<u32> {
        let max_len = 1 << self.random.u32(..=16);
        let len = if self.random.bool() {
            max_len
        } else {
            self.random.usize(1..=max_len)
        };
        let first = self.random.u32(..);
        (0..len as u32).map(|i| first.wrapping_add(i)).collect()
    }

    fn allocate_buffer(&mut self) -> Result<()> {
        let (arena, mut model) = (&self.shared.arena, self.generate_elements());
        let buffer = if self.random.bool() {
            arena.from_slice(&model)?
        } else {
            model.fill(0);
            arena.zeroed(model.len())?
        };
        self.buffers.push(ModelledBuffer { buffer, model });
        Ok(())
    }

    fn resize_vector(&mut self) -> Result<()> {
        let new_elements = self.generate_elements();
        let (vector, model) = (&mut self.vector, &mut self.vector_model);
        if model.len() > MAX_VECTOR_LEN || self.random.usize(..16) == 0 {
            assert!(vector.read()? == model);
            model.truncate(model.len() / 8);
            vector.resize(model.len(), 0)?;
            return vector.shrink_to_fit();
        }
        vector.extend_from_slice(&new_elements)?;
        model.extend(new_elements);
        let slice = vector.slice_mut(..)?;
        self.shared
            .launch_hash(&self.hash_kernel, &mut self.random, slice, model)
    }

    fn access_random_buffer(&mut self) -> Result<()> {
        let (shared, kernel, random) = (self.shared, &self.hash_kernel, &mut self.random);
        let index = random.usize(..self.buffers.len());
        let ModelledBuffer { buffer, model } = &mut self.buffers[index];
        match random.usize(..8) {
            0 | 1 => shared.launch_hash(kernel, random, buffer, model)?,
            2 => {
                let alignment_len = shared.arena.alignment() / 4;
                let split_index = random.usize(..=model.len() / alignment_len) * alignment_len;
                let (front, mut back) = buffer.split_at_mut(split_index)?;
                shared.launch_hash(kernel, random, front, &mut model[..split_index])?;
                if random.bool() {
                    assert!(back.read()? == &model[split_index..]);
                    update_hash(back.write()?, 1);
                    update_hash(&mut model[split_index..], 1);
                }
                shared.launch_hash(kernel, random, back, &mut model[split_index..])?;
            }
            3 if has_queue_threads(shared.arena.device()) => {
                let (queue, value) = (shared.select_queue(random), random.u32(..));
                let (lent, null_pointer) = (buffer.lend(queue)?, std::ptr::null());
                update_hash(model, value);
                // Let other threads begin loans between this loan and its command.
                thread::yield_now();
                // SAFETY: the buffer is as long as its model, and `lent` is live.
                unsafe {
                    kernel.set_arg(0, &lent)?;
                    kernel.set_arg(1, &(model.len() as u32))?;
                    kernel.set_arg(2, &value)?;
                    queue.enqueue_nd_range_kernel(
                        kernel.get(),
                        1,
                        null_pointer,
                        &1,
                        null_pointer,
                        &[],
                    )?;
                }
            }
            4 => self.buffers[index].check_contents()?,
            5 => {
                let outgoing = self.buffers.swap_remove(index);
                let incoming = shared.exchange_slot.lock().unwrap().replace(outgoing);
                self.buffers.extend(incoming);
            }
            // The buffer often has commands in flight.
            6 => drop(self.buffers.swap_remove(index)),
            _ => self.buffers.swap_remove(index).check_contents()?,
        }
        Ok(())
    }
}

fn get_env_setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// The mapping count and the resident bytes of the process.
fn measure_process_memory() -> (usize, usize) {
    measure_mappings_and_resident_bytes(0, usize::MAX)
}

/// Aborts the process unless the sender sends, or is dropped, within every `ROUND_TIMEOUT`. A panic
/// could not terminate deadlocked threads.
fn start_watchdog(seed: u64) -> mpsc::Sender<()> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let error = loop {
            if let Err(error) = receiver.recv_timeout(ROUND_TIMEOUT) {
                break error;
            }
        };
        if error == RecvTimeoutError::Timeout {
            print_uncaptured(&format!(
                "a round of seed {seed} exceeded {ROUND_TIMEOUT:?}"
            ));
            process::abort();
        }
    });
    sender
}

fn run_stress_test(arena: Arena) {
    let round_count = get_env_setting("CLARENA_STRESS_ROUNDS", DEFAULT_ROUND_COUNT);
    assert!(
        round_count >= 2,
        "CLARENA_STRESS_ROUNDS is {round_count}, but the leak check needs 2 or more"
    );
    let seed = get_env_setting("CLARENA_STRESS_SEED", 1);
    let (mut seeds, heartbeat) = (Rng::with_seed(seed), start_watchdog(seed));
    let supported_properties = arena.device().device.queue_on_host_properties().unwrap();
    let mut out_of_order = supported_properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
    if arena.device().is_cpu && arena.device().driver.contains("Intel") {
        report_skip("the out-of-order queue: it is not thread-safe on Intel's CPU runtime");
        out_of_order = 0;
    }
    if !supports_images(arena.device()) {
        report_skip("the image steps: the device does not support images");
    }
    if !has_queue_threads(arena.device()) {
        report_skip("the loans: the driver crashes if the test enqueues while the arena waits");
    }
    keep_alive_on_zink_26(&arena);
    let model: Vec<u32> = (0..4096).collect();
    let buffer = arena.from_slice(&model).unwrap();
    let shared = SharedState {
        program: arena.program(SOURCE, "").unwrap(),
        shared_input: RwLock::new(ModelledBuffer { buffer, model }),
        other_queues: [create_queue(&arena, 0), create_queue(&arena, out_of_order)],
        exchange_slot: Mutex::new(None),
        arena,
    };
    let arena = &shared.arena;
    let _failure_report = mem::DropGuard::new((), |()| {
        if thread::panicking() {
            println!("{:?}", arena.stats());
        }
    });
    let mut workers: Vec<_> = (0..THREAD_COUNT)
        .map(|_| Worker::new(&shared, seeds.fork()))
        .collect();

    let (mut resident_samples, mut failed_allocation_count) = (Vec::new(), 0);
    for _ in 0..round_count {
        thread::scope(|scope| {
            for worker in &mut workers {
                scope.spawn(|| worker.run_round());
            }
        });
        let (stats, (mapping_count, resident_bytes)) = (arena.stats(), measure_process_memory());
        let step_count = (resident_samples.len() + 1) * THREAD_COUNT * STEPS_PER_ROUND;
        failed_allocation_count = workers
            .iter()
            .map(|worker| worker.failed_allocation_count)
            .sum();
        println!(
            "{:?}: {step_count} steps, {failed_allocation_count} failed allocations, \
             {} KiB live; the process has {} KiB in {mapping_count} mappings",
            arena.backing(),
            stats.live / KIB,
            resident_bytes / KIB,
        );
        // Every buffer was just read, so no command keeps a pooled segment alive for long.
        wait_until(|| arena.stats().resident <= CAPACITY);
        resident_samples.push(resident_bytes);
        heartbeat.send(()).unwrap();
    }
    assert!(
        failed_allocation_count > 0,
        "seed {seed} never filled the arena"
    );
    let (early_samples, late_samples) = resident_samples.split_at(resident_samples.len() / 2);
    let [early_bytes, late_bytes] =
        [early_samples, late_samples].map(|samples| *samples.iter().max().unwrap());
    assert!(
        late_bytes <= early_bytes + MAX_RESIDENT_GROWTH_BYTES,
        "{resident_samples:?}"
    );

    drop((
        workers,
        mem::take(&mut *shared.exchange_slot.lock().unwrap()),
    ));
    shared.shared_input.write().unwrap().buffer = arena.alloc(0).unwrap();
    assert_eq!(arena.available(), CAPACITY);
    wait_until(|| {
        arena.trim().unwrap();
        let stats = arena.stats();
        stats.live_buffers + stats.pending + stats.cached + stats.withheld + stats.waste == 0
    });
    assert_all_equal(&mut create_filled_buffer(arena, CAPACITY / 4, 7), 7);
    for queue in &shared.other_queues {
        queue.finish().unwrap();
    }
}

/// This file has one test, so that no other test changes the process's resident memory.
#[test]
fn preserves_contents_under_concurrency_in_nearly_full_arena() {
    run_stress_test(create_arena(CAPACITY));
    run_stress_test(create_builder(CAPACITY).lazy(true).build().unwrap());
    run_stress_test(
        create_builder(CAPACITY)
            .strict_capacity(true)
            .build()
            .unwrap(),
    );
    let device = clarena::default_device().unwrap();
    if is_zink_26(&device) {
        report_skip("the driver backing: see reproductions/zink_concurrent_transfers.c");
    } else {
        let builder = create_builder(CAPACITY).backing(Backing::Driver);
        run_stress_test(builder.build().unwrap());
    }
    if !supports_host_pointers(&device) {
        return report_skip("the heap backing: the driver fails on host pointers");
    }
    run_stress_test(create_heap_builder(CAPACITY).build().unwrap());
}
