//! Generated requests to a BERT-like encoder, whose activations change size with every request.

use anyhow::Result;
use fastrand::Rng;

use super::{Lifetime, Trace};

const REQUEST_COUNT: usize = 24;
const LAYER_COUNT: usize = 4;
const BUFFERS_PER_LAYER: usize = 9;
const HIDDEN_SIZE: u64 = 768;
const HEAD_COUNT: u64 = 12;
const ELEMENT_BYTES: u64 = 4;
const MIN_SEQUENCE_LENGTH: u64 = 8;

/// The first is the request's input, and the last is its output.
pub const BERT_BUFFERS_PER_REQUEST: usize = 1 + LAYER_COUNT * BUFFERS_PER_LAYER;

pub fn generate_bert_requests(seed: u64) -> Result<Vec<Trace>> {
    let rng = &mut Rng::with_seed(seed);
    let generate_trace = |(max_batch_size, max_length): (u64, u64)| {
        let mut lifetimes = Vec::new();
        for _ in 0..REQUEST_COUNT {
            let batch_size = rng.u64(1..=max_batch_size);
            let length = rng.u64(MIN_SEQUENCE_LENGTH..=max_length);
            push_request(&mut lifetimes, batch_size, length);
        }
        let name = format!("batches up to {max_batch_size}, lengths up to {max_length}");
        Trace::new(&name, &lifetimes)
    };
    [(2, 128), (8, 256)]
        .into_iter()
        .map(generate_trace)
        .collect()
}

/// Each step allocates one buffer.
fn push_request(lifetimes: &mut Vec<Lifetime>, batch_size: u64, length: u64) {
    let hidden_bytes = batch_size * length * HIDDEN_SIZE * ELEMENT_BYTES;
    let score_bytes = batch_size * HEAD_COUNT * length * length * ELEMENT_BYTES;
    // A size, and the number of steps from the allocation to the last read.
    let layer_input = (hidden_bytes, 7);
    let layer: [(u64, u64); BUFFERS_PER_LAYER] = [
        (hidden_bytes, 3),     // Queries.
        (hidden_bytes, 2),     // Keys.
        (hidden_bytes, 3),     // Values.
        (score_bytes, 1),      // Attention scores.
        (score_bytes, 1),      // Their softmax.
        (hidden_bytes, 1),     // Context.
        (hidden_bytes, 2),     // Its projection, plus the layer's input.
        (4 * hidden_bytes, 1), // The feed-forward layer's intermediate.
        layer_input,
    ];
    let end_step = (lifetimes.len() + BERT_BUFFERS_PER_REQUEST) as u64;
    for (bytes, step_count) in [layer_input].into_iter().chain(layer.repeat(LAYER_COUNT)) {
        let lower = lifetimes.len() as u64;
        let upper = (lower + step_count + 1).min(end_step);
        lifetimes.push(Lifetime {
            lower,
            upper,
            bytes,
        });
    }
}
