//! Grows a vector until the arena is full, runs a kernel on it, and returns the memory to the OS.

use clarena::{Arena, Error, Result};

const ELEMENTS_PER_STEP: u32 = 1 << 20;

const SOURCE: &str = "kernel void double_elements(global uint *xs) { xs[get_global_id(0)] *= 2; }";

fn main() -> Result<()> {
    let arena = Arena::new(128 << 20)?;
    let kernel = arena.kernel(SOURCE, "double_elements")?;
    println!("on {}", arena.device().name);
    let print_usage = |stage: &str| {
        let (available, resident) = (arena.available() >> 20, arena.stats().resident >> 20);
        println!("{stage:<12} {available:3} MiB available, {resident:3} MiB resident");
    };
    print_usage("new");

    let mut numbers = arena.vec::<u32>().label("numbers");
    let allocation_error = loop {
        let next = numbers.len() as u32;
        match numbers.extend(next..next + ELEMENTS_PER_STEP) {
            Ok(()) => {}
            Err(error @ (Error::OutOfMemory { .. } | Error::Fragmented { .. })) => break error,
            Err(error) => return Err(error),
        }
    };
    let len = numbers.len();
    println!("\nallocation failed after {len} elements: {allocation_error}\n");
    print_usage("full");

    // The failed `extend` left the vector unchanged.
    let launch = arena.launch(&kernel).arg(numbers.slice_mut(..)?);
    // SAFETY: there is one work-item for each element.
    unsafe { launch.global([len]).run()? };
    assert!(
        numbers
            .read()?
            .iter()
            .copied()
            .eq((0..len as u32).map(|value| 2 * value))
    );

    numbers.resize(len / 4, 0)?;
    numbers.shrink_to_fit()?;
    print_usage("shrunk");
    drop(numbers);
    print_usage("dropped");
    arena.trim()?;
    print_usage("trimmed");
    Ok(())
}
