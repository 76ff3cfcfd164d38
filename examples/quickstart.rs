//! Fills a buffer on the host, doubles it on the device and reads it back, with no copy.

use clarena::Arena;

const SOURCE: &str = "
    kernel void scale(global float *xs, float factor) { xs[get_global_id(0)] *= factor; }";

fn main() -> clarena::Result<()> {
    let arena = Arena::growing()?;
    let scale = arena.kernel(SOURCE, "scale")?;

    let len = 1_000_000;
    let mut xs = arena.alloc::<f32>(len)?;
    xs.write()?.fill(1.0);
    let launch = arena.launch(&scale).arg(&mut xs).arg(2.0f32);
    // SAFETY: there is one work-item for each element.
    unsafe { launch.global([len]).run()? };
    assert!(xs.read()?.iter().all(|&x| x == 2.0));

    let (device, zero_copy) = (&arena.device().name, arena.is_zero_copy());
    println!("doubled {len} floats on {device} (zero-copy: {zero_copy})");
    Ok(())
}
