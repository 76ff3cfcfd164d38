//! A loop that allocates one large temporary buffer in each iteration stays within the arena's
//! capacity. If the loop leaks the buffers, the error and the report name the line that allocated
//! them.

use clarena::{Arena, Buffer, Kernel, Result};

const MB: usize = 1_000_000;
const ITERATION_COUNT: u32 = 1000;
const MARK_COUNT: usize = 1024;

const SOURCE: &str = "
    kernel void write_marks(global uint *xs, uint stride, uint value) {
        xs[get_global_id(0) * stride] = value;
    }";

fn main() -> Result<()> {
    let arena = Arena::new(256 << 20)?;
    let kernel = arena.kernel(SOURCE, "write_marks")?;
    println!("on {}", arena.device().name);

    let mut rng = fastrand::Rng::with_seed(1);
    for iteration in 1..=ITERATION_COUNT {
        let temporary = create_marked_buffer(&arena, &kernel, rng.usize(50..=200) * MB, iteration)?;
        let words = temporary.read()?;
        let mut marks = words
            .iter()
            .step_by(words.len() / MARK_COUNT)
            .take(MARK_COUNT);
        assert!(marks.all(|&mark| mark == iteration));

        let stats = arena.stats();
        assert!(stats.live_buffers == 1 && stats.resident <= stats.capacity);
        if iteration % 200 == 0 {
            let (live, resident) = (stats.live >> 20, stats.resident >> 20);
            println!("iteration {iteration:4}: {live:3} MiB live, {resident} MiB resident");
        }
    }

    println!("\nThe same loop, leaking its temporaries:");
    let mut leaked = Vec::new();
    let error = loop {
        match create_marked_buffer(&arena, &kernel, 50 * MB, 0) {
            Ok(temporary) => leaked.push(temporary),
            Err(error) => break error,
        }
    };
    let report = arena.report();
    println!("{error}\n\n{report}");
    assert_eq!(report.holdings[0].buffers, leaked.len());
    Ok(())
}

/// Allocates a buffer of `bytes`, and writes `value` to `MARK_COUNT` evenly spaced elements.
fn create_marked_buffer(
    arena: &Arena,
    kernel: &Kernel,
    bytes: usize,
    value: u32,
) -> Result<Buffer<u32>> {
    let len = bytes / size_of::<u32>();
    let mut temporary = arena.alloc(len)?.label("temporary");
    let launch = arena.launch(kernel).arg(&mut temporary);
    let launch = launch.arg((len / MARK_COUNT) as u32).arg(value);
    // SAFETY: the largest index, `(MARK_COUNT - 1) * stride`, is less than `len`.
    unsafe { launch.global([MARK_COUNT]).run()? };
    Ok(temporary)
}
