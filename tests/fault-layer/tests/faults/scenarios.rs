//! Short workloads that together use every feature. Each step may fail once.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use clarena::aligned_vec::{AVec, RuntimeAlign};
use clarena::opencl3::memory::{CL_RGBA, CL_UNORM_INT8};
use clarena::{Arena, Buffer, Error, Result};

use crate::test_case::{
    CAPACITY, FaultTestCase, SHORT_TIMEOUT, SOURCE, Scenario, WORK_GROUP_SIZE, check_elements,
    retry_once,
};

const LEN: usize = 2048;

macro_rules! define_scenarios {
    ($($name:ident $has_guards:literal),*) => {
        pub const SCENARIOS: &[(&str, Scenario)] =
            &[$((stringify!($name), Scenario { run: $name, has_guards: $has_guards })),*];
    };
}
define_scenarios!(
    reuse_buffers false, lend_buffers false, launch_on_slices false, grow_vector false,
    import_memory false, stream_chunks false, launch_time_sliced false, build_kernel false,
    build_arenas false, detect_overrun true, lend_buffers true, access_ranges false,
    access_images false, wait_for_completions false
);

fn create_filled_buffer(case: &FaultTestCase, len: usize, value: u32) -> Result<Buffer<u32>> {
    retry_once(|| case.arena.from_slice(&vec![value; len]))
}

/// Slab chunks and whole pages, fills, reuse, and eviction.
fn reuse_buffers(case: &FaultTestCase) -> Result<()> {
    let arena = &case.arena;
    for len in [WORK_GROUP_SIZE, 512, LEN, LEN] {
        let (mut source, mut target) = (
            retry_once(|| arena.zeroed(len))?,
            create_filled_buffer(case, len, 0)?,
        );
        check_elements(&mut source, 0)?;
        retry_once(|| source.fill(4))?;
        // SAFETY: one work-item for each element.
        retry_once(|| unsafe { case.create_launch(&source, &mut target, len).run() })?;
        check_elements(&mut target, 5)?;
    }
    retry_once(|| arena.sub_buffer(arena.available())).map(drop)
}

fn lend_buffers(case: &FaultTestCase) -> Result<()> {
    case.has_lent.set(true);
    let (mut source, mut target) = (
        create_filled_buffer(case, LEN, 0)?,
        create_filled_buffer(case, LEN, 0)?,
    );
    let queue = &case.other_queue;
    retry_once(|| source.fill(1))?;
    retry_once(|| {
        let mut lent = source.lend(queue)?;
        // SAFETY: `lent` is live, and has `4 * LEN` bytes.
        let fill_event =
            unsafe { queue.enqueue_fill_buffer(lent.as_mut(), &[2], 0, 4 * LEN, &[]) }?;
        // Suspend the fault: the test owns this event, and opencl3 panics if its release fails.
        let fault = fault_layer::with_fault_plan(|plan| plan.fault.take());
        drop(fill_event);
        fault_layer::with_fault_plan(|plan| plan.fault = fault);
        Ok(())
    })?;
    // SAFETY: one work-item for each element.
    retry_once(|| unsafe { case.create_launch(&source, &mut target, LEN).run() })?;
    check_elements(&mut target, 3)?;
    retry_once(|| target.lend(queue).map(drop))?;
    check_elements(&mut target, 3)?;
    retry_once(|| source.lend(queue).map(drop))
}

fn access_ranges(case: &FaultTestCase) -> Result<()> {
    let (source, mut target) = (
        create_filled_buffer(case, LEN, 1)?,
        create_filled_buffer(case, 2 * LEN, 0)?,
    );
    let (mut front, mut back) = target.split_at_mut(LEN)?;
    // SAFETY: one work-item for each element.
    retry_once(|| unsafe { case.create_launch(&source, &mut front, LEN).run() })?;
    retry_once(|| back.write().map(|elements| elements.fill(2)))?;
    retry_once(|| {
        target
            .read_range(1..)
            .map(|elements| assert!(elements.iter().all(|&element| element == 2)))
    })
}

fn access_images(case: &FaultTestCase) -> Result<()> {
    for value in [1, 2] {
        let mut image = retry_once(|| case.arena.image::<u32>([9, 9], CL_RGBA, CL_UNORM_INT8))?;
        retry_once(|| image.write().map(|rows| rows.into_buf().fill(value)))?;
        retry_once(|| image.lend(&case.other_queue).map(drop))?;
        retry_once(|| {
            image
                .read()
                .map(|rows| assert!(rows.pixels().all(|pixel| pixel == value)))
        })?;
    }
    Ok(())
}

fn wait_for_completions(case: &FaultTestCase) -> Result<()> {
    let (source, mut target) = (
        create_filled_buffer(case, LEN, 1)?,
        create_filled_buffer(case, LEN, 0)?,
    );
    // SAFETY: one work-item for each element.
    let first = retry_once(|| unsafe {
        case.create_launch(&source, &mut target, LEN)
            .timed()
            .submit()
    })?;
    // SAFETY: one work-item for each element.
    let second = retry_once(|| unsafe {
        case.create_launch(&source, &mut target, LEN)
            .after(&first)
            .submit()
    })?;
    retry_once(|| second.wait().and(first.duration()))?;
    check_elements(&mut target, 2)
}

fn launch_on_slices(case: &FaultTestCase) -> Result<()> {
    case.has_lent.set(true);
    let (source, mut target) = (
        create_filled_buffer(case, LEN, 1)?,
        create_filled_buffer(case, 2 * LEN, 0)?,
    );
    let (mut front, mut back) = target.split_at_mut(LEN)?;
    // SAFETY: one work-item for each element.
    unsafe {
        retry_once(|| case.create_launch(&source, &mut front, LEN).run())?;
        retry_once(|| {
            case.create_launch(&source, &mut back, LEN)
                .on(&case.other_queue)
                .run()
        })?;
    }
    retry_once(|| front.lend(&case.other_queue).map(drop))?;
    check_elements(&mut target, 2)
}

/// The vector is too large to copy within the capacity, so its pages move past the adjacent buffer.
fn grow_vector(case: &FaultTestCase) -> Result<()> {
    let vector_bytes = match case.arena.backing() {
        clarena::Backing::Reserved => CAPACITY / 8 * 3,
        // The other backings copy the vector, so the old and the new range must both fit.
        _ => CAPACITY / 8,
    };
    let (mut vector, len) = (case.arena.vec::<u32>(), vector_bytes / 4);
    retry_once(|| vector.push(1))?;
    retry_once(|| vector.resize(len, 1))?;
    let mut adjacent_buffer = create_filled_buffer(case, LEN, 0)?;
    let old_address = retry_once(|| Ok(vector.read()?.as_ptr()))?;
    let resize_result = retry_once(|| vector.resize(2 * len, 1));
    if resize_result.is_err() && fault_layer::with_fault_plan(|plan| plan.failed_release.is_some())
    {
        assert!(vector.read().unwrap() == vec![1; len]);
    }
    resize_result?;
    // After a fault, `adjacent_buffer` may be in another free range, so the vector can grow in
    // place.
    let has_moved = retry_once(|| Ok(vector.read()?.as_ptr()))? != old_address;
    assert!(has_moved || fault_layer::with_fault_plan(|plan| plan.was_injected));
    // SAFETY: one work-item for each element of `adjacent_buffer`, and `vector` is longer.
    retry_once(|| unsafe {
        case.create_launch(vector.slice(..)?, &mut adjacent_buffer, LEN)
            .run()
    })?;
    retry_once(|| vector.shrink_to_fit())?;
    assert!(retry_once(|| Ok(vector.read()? == vec![1; 2 * len]))?);
    check_elements(&mut adjacent_buffer, 2)
}

fn import_memory(case: &FaultTestCase) -> Result<()> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&1u32.to_ne_bytes().repeat(LEN)).unwrap();
    // SAFETY: the file is private to this test, which does not modify it again.
    let source = retry_once(|| unsafe { case.arena.import_file::<u32>(&file, ..) })?;
    let create_zeros = || AVec::<u32, RuntimeAlign>::from_slice(1 << 16, &[0; LEN]);
    let mut target = retry_once(|| case.arena.import(&mut create_zeros()))?;
    // SAFETY: one work-item for each element.
    retry_once(|| unsafe { case.create_launch(&source, &mut target, LEN).run() })?;
    check_elements(&mut target, 2)
}

fn stream_chunks(case: &FaultTestCase) -> Result<()> {
    let input = vec![1u32; CAPACITY / 16];
    let mut output = vec![0u32; input.len()];
    retry_once(|| {
        let stream = case
            .arena
            .stream(input.len() / WORK_GROUP_SIZE, WORK_GROUP_SIZE);
        stream.run_slices(&input, &mut output, |chunk| {
            let len = chunk.output.len();
            // SAFETY: one work-item for each element.
            unsafe { case.create_launch(chunk.input, chunk.output, len).run() }
        })
    })?;
    assert!(output.iter().all(|&element| element == 2));
    Ok(())
}

fn launch_time_sliced(case: &FaultTestCase) -> Result<()> {
    let len = 3 * WORK_GROUP_SIZE;
    let (source, mut target) = (
        create_filled_buffer(case, len, 1)?,
        create_filled_buffer(case, len, 0)?,
    );
    // SAFETY: one work-item for each element.
    retry_once(|| unsafe {
        case.create_launch(&source, &mut target, len)
            .time_sliced(Duration::ZERO)
            .run()
    })?;
    check_elements(&mut target, 2)
}

fn build_kernel(case: &FaultTestCase) -> Result<()> {
    let kernel = retry_once(|| case.arena.kernel(SOURCE, "increment"))?;
    let empty_buffer = case.arena.alloc::<u32>(0)?;
    let launch = || {
        case.arena
            .launch(&kernel)
            .arg(&empty_buffer)
            .arg(&empty_buffer)
    };
    // SAFETY: there are no work-items.
    retry_once(|| unsafe { launch().global([0]).run() })
}

/// Builds one arena with a new context, and one with an existing queue's context.
fn build_arenas(case: &FaultTestCase) -> Result<()> {
    let queue_builder = Arena::builder(CAPACITY).queue(Arc::clone(&case.other_queue));
    for builder in [Arena::builder(CAPACITY), queue_builder] {
        let builder = builder.wait_limit(SHORT_TIMEOUT);
        assert_eq!(
            retry_once(|| builder.clone().build())?.stats().capacity,
            CAPACITY
        );
    }
    Ok(())
}

fn detect_overrun(case: &FaultTestCase) -> Result<()> {
    let (source, mut target) = (
        create_filled_buffer(case, LEN + WORK_GROUP_SIZE, 1)?,
        create_filled_buffer(case, LEN, 0)?,
    );
    // SAFETY: the work-items past the end write to a red zone.
    let launch = |target: &mut Buffer<u32>| unsafe {
        case.create_launch(&source, target, LEN + WORK_GROUP_SIZE)
            .run()
    };
    retry_once(|| match launch(&mut target) {
        Ok(()) => panic!("the overrun was not detected"),
        Err(Error::Overrun(_)) => Ok(()),
        error => error,
    })?;
    check_elements(&mut target, 2)
}
