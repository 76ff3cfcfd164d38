//! A blur kernel with an off-by-one error writes one row out of bounds. Without guards, that
//! silently corrupts the next buffer. With guards, the launch fails with an error that names the
//! buffer.

use clarena::{Arena, Error, Result};

const WIDTH: usize = 256;
/// The image fills whole pages, so that the next buffer starts where it ends.
const HEIGHT: usize = 256;
const PIXEL_COUNT: usize = WIDTH * HEIGHT;
const MASK_VALUE: u8 = 255;

/// One work-item blurs one column. The bug is `y <= height`.
const SOURCE: &str = "
    kernel void blur(global const uchar *input, global uchar *output, int height) {
        int x = get_global_id(0), width = get_global_size(0);
        for (int y = 0; y <= height; y++) {
            int sum = 0;
            for (int d = -1; d <= 1; d++)
                sum += input[clamp(y + d, 0, height - 1) * width + x];
            output[y * width + x] = sum / 3;
        }
    }";

fn main() -> Result<()> {
    println!("Device: {}", clarena::default_device()?.name);
    println!("\nWithout guards, as in plain OpenCL:");
    run_overrunning_blur(&Arena::new(1 << 20)?)?;
    println!("\nWith guards:");
    run_overrunning_blur(&Arena::builder(1 << 20).guards(true).build()?)
}

fn run_overrunning_blur(arena: &Arena) -> Result<()> {
    let kernel = arena.kernel(SOURCE, "blur")?;
    let input = arena.from_slice(&vec![100u8; PIXEL_COUNT])?;
    let mut blurred = arena.sub_buffer(PIXEL_COUNT)?.label("blurred");
    let mask = arena.from_slice(&vec![MASK_VALUE; PIXEL_COUNT])?;

    let launch = arena.launch(&kernel).arg(&input).arg(&mut blurred);
    // SAFETY: the kernel writes out of bounds on purpose, but inside the arena. The extra row is in
    // a red zone or in `mask`, which nothing refers to until the kernel completes.
    match unsafe { launch.arg(HEIGHT as i32).global([WIDTH]).run() } {
        Ok(()) => println!("  the launch reports no error"),
        Err(error @ Error::Overrun(_)) => println!("  {error}"),
        Err(error) => return Err(error),
    }
    blurred.read()?;

    let corrupted_bytes = mask
        .read()?
        .iter()
        .filter(|&&byte| byte != MASK_VALUE)
        .count();
    println!("  {corrupted_bytes} bytes changed in the mask, which is not a kernel argument");
    Ok(())
}
