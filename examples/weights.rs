//! `weights [FILE]`: loads every `f32` matrix of a safetensors file, or of a generated sample, and
//! multiplies each by a vector on two threads. A tensor is mapped from the file if the device can
//! use it without a copy, and is otherwise read into the arena.

use std::error::Error;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::thread;

use clarena::{Arena, Program, ReadOnly, bytemuck};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

const SOURCE: &str = "
    kernel void multiply(global const float *matrix, global const float *xs, uint width,
                         global float *ys) {
        size_t row = get_global_id(0);
        float sum = 0;
        for (uint i = 0; i < width; i++)
            sum += matrix[row * width + i] * xs[i];
        ys[row] = sum;
    }";

struct Matrix {
    name: String,
    width: usize,
    weights: ReadOnly<f32>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let file = match std::env::args_os().nth(1) {
        Some(path) => File::open(path)?,
        None => create_sample_file()?,
    };
    let arena = Arena::growing()?;
    let (matrices, program) = (load_matrices(&arena, &file)?, arena.program(SOURCE, "")?);
    let copied_count = arena.stats().live_buffers;

    let (first_half, second_half) = matrices.split_at(matrices.len() / 2);
    thread::scope(|scope| {
        let worker = scope.spawn(|| verify_products(&arena, &program, first_half));
        verify_products(&arena, &program, second_half).and(worker.join().unwrap())
    })?;
    let (matrix_count, device) = (matrices.len(), &arena.device().name);
    println!("{matrix_count} matrices on {device} match the CPU reference");
    println!(
        "{} were mapped from the file, and {copied_count} were read into the arena",
        matrix_count - copied_count
    );
    Ok(())
}

fn load_matrices(arena: &Arena, mut file: &File) -> Result<Vec<Matrix>, Box<dyn Error>> {
    let mut header_len = [0; 8];
    file.rewind()?;
    file.read_exact(&mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
    let header = std::io::BufReader::new(file.take(header_len));
    let header: Metadata = serde_json::from_reader(header)?;

    let mut matrices = Vec::new();
    for (name, tensor) in header.tensors() {
        if let (Dtype::F32, &[(1..), width @ (1..)]) = (tensor.dtype, &tensor.shape[..]) {
            let [start, end] = <[usize; 2]>::from(tensor.data_offsets)
                .map(|offset| 8 + header_len + offset as u64);
            // SAFETY: nothing changes the file while this program runs.
            let weights = unsafe { arena.load_file(file, start..end) }?;
            matrices.push(Matrix {
                name,
                width,
                weights,
            });
        }
    }
    Ok(matrices)
}

fn verify_products(arena: &Arena, program: &Program, matrices: &[Matrix]) -> clarena::Result<()> {
    let kernel = program.kernel("multiply")?;
    for Matrix {
        name,
        width,
        weights,
    } in matrices
    {
        let xs: Vec<f32> = (0..*width).map(|index| (index % 3) as f32 - 1.0).collect();
        let vector = arena.from_slice(&xs)?;
        let mut ys = arena.alloc::<f32>(weights.len() / width)?;
        let launch = arena
            .launch(&kernel)
            .global([ys.len()])
            .local([1])
            .arg(weights);
        // SAFETY: there is one work-item for each row, and only `ys` is written.
        unsafe { launch.arg(&vector).arg(*width as u32).arg(&mut ys).run()? };
        for (row, y) in weights.read().chunks(*width).zip(ys.read()?) {
            let expected: f32 = row.iter().zip(&xs).map(|(weight, x)| weight * x).sum();
            assert!(
                (y - expected).abs() <= 1e-3 * (1.0 + expected.abs()),
                "{name}: got {y}, expected {expected}"
            );
        }
    }
    Ok(())
}

/// Creates a file whose tensors have odd sizes, and so unaligned offsets, as in real models.
fn create_sample_file() -> Result<File, Box<dyn Error>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let values: Vec<f32> = (0..1 << 16).map(|_| rng.f32()).collect();
    let tensors = (1..=64).map(|layer| {
        let bytes = bytemuck::cast_slice(&values[layer..][..layer * 257]);
        Ok((
            format!("layer{layer}"),
            TensorView::new(Dtype::F32, vec![layer, 257], bytes)?,
        ))
    });
    let tensors = tensors.collect::<Result<Vec<_>, Box<dyn Error>>>()?;
    let mut file = tempfile::tempfile()?;
    file.write_all(&safetensors::serialize(tensors, None)?)?;
    Ok(file)
}
