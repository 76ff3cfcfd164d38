//! Runs a kernel that takes several seconds, first as one launch, which a display watchdog would
//! abort, and then in time slices. The argument is the number of work dimensions: 1, 2 (the
//! default) or 3.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clarena::{Arena, Result};

const WORK_ITEM_COUNT: usize = 1 << 18;
const TARGET_DURATION: Duration = Duration::from_secs(3);
const SLICE_DURATION: Duration = Duration::from_millis(100);

const SOURCE: &str = "
    kernel void compute_hash(global uint *output, uint width, uint height, uint round_count) {
        uint index = (get_global_id(2) * height + get_global_id(1)) * width + get_global_id(0);
        uint hash = index;
        for (uint round = 0; round < round_count; round++)
            hash = (hash ^ hash >> 15) * 2654435761u + round;
        output[index] = hash;
    }";

fn main() -> Result<ExitCode> {
    let arena = Arena::new(16 << 20)?;
    println!("Device: {}", arena.device().name);
    let is_identical = match std::env::args().nth(1).as_deref() {
        Some("1") => compare_launches(&arena, [WORK_ITEM_COUNT]),
        Some("3") => compare_launches(&arena, [64, 64, 64]),
        _ => compare_launches(&arena, [512, 512]),
    }?;
    let comparison = if is_identical {
        "identical"
    } else {
        "DIFFERENT"
    };
    println!("  the output is {comparison}");
    Ok(ExitCode::from(u8::from(!is_identical)))
}

fn compare_launches<const N: usize>(arena: &Arena, global: [usize; N]) -> Result<bool> {
    let kernel = arena.kernel(SOURCE, "compute_hash")?;
    let (width, height) = (global[0] as u32, *global.get(1).unwrap_or(&1) as u32);
    let run_kernel =
        |round_count: u32, progress: Option<&mut dyn FnMut(usize, usize)>| -> Result<_> {
            let mut output = arena.zeroed::<u32>(WORK_ITEM_COUNT)?;
            let start_time = Instant::now();
            let launch = arena.launch(&kernel).arg(&mut output).global(global);
            let mut launch = launch.arg(width).arg(height).arg(round_count);
            if let Some(progress) = progress {
                launch = launch.time_sliced(SLICE_DURATION).on_progress(progress);
            }
            // SAFETY: there is one work-item for each element.
            unsafe { launch.run()? };
            Ok((output.read()?.to_vec(), start_time.elapsed()))
        };

    // Warm up, because some drivers compile the kernel at the first launch of each work size.
    run_kernel(1, None)?;
    run_kernel(1, Some(&mut |_, _| ()))?;
    // Calibrate `round_count` so that one launch takes about `TARGET_DURATION`.
    let (mut round_count, mut time) = (16, Duration::ZERO);
    while time < TARGET_DURATION / 20 {
        round_count *= 2;
        time = run_kernel(round_count, None)?.1;
    }
    let round_count = (f64::from(round_count) * TARGET_DURATION.div_duration_f64(time)) as u32;

    println!("\nAs one launch of {global:?}:");
    let whole = run_kernel(round_count, None);
    match &whole {
        Ok((_, time)) => println!(
            "  completed after {time:.2?} without a watchdog reset.\n  On a GPU that drives a \
             display, a watchdog can reset the device, and a later call then fails."
        ),
        Err(error) => println!("  {error}"),
    }

    println!("\nIn slices of {SLICE_DURATION:?}:");
    let (mut slice_times, mut reported_quarters, mut slice_start_time) =
        (Vec::new(), 0, Instant::now());
    let mut progress = |completed: usize, total: usize| {
        slice_times.push(slice_start_time.elapsed());
        if 4 * completed / total > reported_quarters {
            reported_quarters = 4 * completed / total;
            println!("  {:3}% done", 100 * completed / total);
        }
        slice_start_time = Instant::now();
    };
    let (sliced, sliced_time) = run_kernel(round_count, Some(&mut progress))?;
    let max_slice_time = slice_times.iter().max().copied().unwrap_or_default();
    println!(
        "  {} slices, the longest took {max_slice_time:.0?}",
        slice_times.len()
    );

    let (whole, whole_time) = whole?;
    let ratio = sliced_time.div_duration_f64(whole_time);
    println!("  {sliced_time:.2?} in total, {ratio:.2} times as long as one launch");
    Ok(sliced == whole)
}
