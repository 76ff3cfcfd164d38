//! Generated traces, shaped like those of ML runtimes and frame loops.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;

use super::{Lifetime, Trace};

pub fn generate_seeded_traces(seed: u64) -> Result<Vec<Trace>> {
    let rng = &mut Rng::with_seed(seed);
    Ok(vec![
        Trace::new("inference", &generate_inference(rng, 400))?,
        Trace::new("training, 60 layers", &generate_training(rng, 60))?,
        Trace::new("training, 600 layers", &generate_training(rng, 600))?,
        Trace::new("frames", &generate_frames(rng, 200))?,
        Trace::new(
            "mixed lifetimes, short",
            &generate_mixed_lifetimes(rng, 250),
        )?,
        Trace::new(
            "mixed lifetimes, long",
            &generate_mixed_lifetimes(rng, 5000),
        )?,
    ])
}

/// Returns a random number whose logarithm is uniformly distributed over `range`.
pub fn sample_log_uniform(rng: &mut Rng, range: Range<u64>) -> u64 {
    let (low, high) = (range.start as f64, range.end as f64);
    (low * (high / low).powf(rng.f64())) as u64
}

/// Draws sizes from a small set, since a network repeats a few tensor shapes.
fn create_size_sampler(rng: &mut Rng, count: usize) -> impl FnMut() -> u64 + use<> {
    let mut rng = rng.fork();
    let sizes: Vec<_> = (0..count)
        .map(|_| sample_log_uniform(&mut rng, 1 << 10..16 << 20))
        .collect();
    move || sizes[rng.usize(..count)]
}

/// Each output feeds the next operator, and some feed a skip connection too.
fn generate_inference(rng: &mut Rng, operator_count: u64) -> Vec<Lifetime> {
    let mut sample_size = create_size_sampler(rng, 8);
    let output = |step| {
        let step_count = if rng.u8(..4) == 0 { rng.u64(3..20) } else { 2 };
        Lifetime {
            lower: step,
            upper: step + step_count,
            bytes: sample_size(),
        }
    };
    (0..operator_count).map(output).collect()
}

/// Activations live until the backward pass, gradients until the update, and scratch buffers for up
/// to three steps.
fn generate_training(rng: &mut Rng, layer_count: u64) -> Vec<Lifetime> {
    let mut sample_size = create_size_sampler(rng, 24);
    let update_step = 2 * layer_count;
    let mut lifetimes = Vec::new();
    for forward_step in 0..layer_count {
        let backward_step = update_step - 1 - forward_step;
        let mut push_lifetime = |lower, upper| {
            lifetimes.push(Lifetime {
                lower,
                upper,
                bytes: sample_size(),
            })
        };
        push_lifetime(forward_step, backward_step + 1);
        push_lifetime(backward_step, update_step + forward_step);
        for step in [
            forward_step,
            forward_step,
            backward_step,
            backward_step,
            backward_step,
        ] {
            push_lifetime(step, step + rng.u64(1..4));
        }
    }
    lifetimes
}

/// Three frames in flight, each with the same stages and one buffer of varying size.
fn generate_frames(rng: &mut Rng, frame_count: u64) -> Vec<Lifetime> {
    let mut sizes: Vec<_> = (0..7)
        .map(|_| sample_log_uniform(rng, 256..8 << 20))
        .collect();
    let mut lifetimes = Vec::new();
    for frame in 0..frame_count {
        sizes[0] = sample_log_uniform(rng, 4 << 10..1 << 20);
        lifetimes.extend(sizes.iter().map(|&bytes| Lifetime {
            lower: frame,
            upper: frame + 3,
            bytes,
        }));
    }
    lifetimes
}

/// Sizes that never repeat and lifetimes of every scale, which cause fragmentation.
fn generate_mixed_lifetimes(rng: &mut Rng, buffer_count: u64) -> Vec<Lifetime> {
    let buffer = |step| Lifetime {
        lower: step,
        upper: step + sample_log_uniform(rng, 1..buffer_count / 2),
        bytes: sample_log_uniform(rng, 1 << 10..4 << 20),
    };
    (0..buffer_count).map(buffer).collect()
}
