//! The growable vector.

mod common;

use clarena::{ArenaVec, Backing, Error};
use common::*;

#[track_caller]
fn assert_sequential(vector: &mut ArenaVec<u32>) {
    assert!(
        vector
            .read()
            .unwrap()
            .iter()
            .zip(0..)
            .all(|(&element, index)| element == index)
    );
}

fn append_sequence(vector: &mut ArenaVec<u32>, count: usize) -> clarena::Result<()> {
    let len = vector.len() as u32;
    vector.extend(len..len + count as u32)
}

#[test]
fn matches_std_vec_on_every_backing() {
    for (seed, builder) in [
        create_builder(16 * MIB),
        create_builder(16 * MIB).backing(Backing::Heap),
        create_builder(16 * MIB).backing(Backing::Driver),
        create_builder(16 * MIB)
            .backing(Backing::Driver)
            .strict_capacity(true),
    ]
    .into_iter()
    .enumerate()
    {
        let arena = builder.build().unwrap();
        let (add_kernel, mut random) = (
            build_kernel(&arena, "add"),
            fastrand::Rng::with_seed(seed as u64),
        );
        let (mut vector, mut model, mut other_buffers) =
            (arena.vec::<u32>(), Vec::new(), Vec::new());
        for step in 0..150 {
            let max_count = 1 << random.u32(0..19);
            let count = random.usize(..max_count);
            match random.u8(..7) {
                0 => {
                    vector.push(step).unwrap();
                    model.push(step);
                }
                1 => {
                    vector.resize(count, step).unwrap();
                    model.resize(count, step);
                }
                2 => {
                    let generate_odd_values = || (0..count as u32).filter(|value| value % 2 == 1);
                    vector.extend(generate_odd_values()).unwrap();
                    model.extend(generate_odd_values());
                }
                3 => {
                    vector.shrink_to_fit().unwrap();
                    assert_eq!(vector.capacity(), model.len());
                }
                4 => {
                    vector.reserve(count).unwrap();
                    assert!(vector.capacity() >= model.len() + count);
                }
                5 => other_buffers = vec![arena.sub_buffer(count).unwrap()],
                _ => {
                    let launch = arena
                        .launch(&add_kernel)
                        .arg(vector.slice_mut(..).unwrap())
                        .arg(1u32);
                    // SAFETY: the elements exist.
                    unsafe { launch.global([model.len().min(3)]).run() }.unwrap();
                    model.iter_mut().take(3).for_each(|element| *element += 1);
                    continue;
                }
            }
            assert!(vector.read().unwrap() == model, "seed {seed}, step {step}");
        }
        drop((vector, other_buffers));
        assert_eq!((arena.available(), arena.stats().live), (16 * MIB, 0));
    }
}

#[test]
fn amortises_growth_by_copy_and_shrinks_in_full_arena() {
    let arena = create_builder(MIB).guards(true).build().unwrap();
    let mut vector = arena.vec::<u32>();
    while vector.push(vector.len() as u32).is_ok() {}
    assert!(4 * vector.len() > MIB / 3 && arena.stats().misses < 60);
    let _rest = arena.sub_buffer(arena.available()).unwrap();
    vector.resize(1000, 0).unwrap();
    vector.shrink_to_fit().unwrap();
    assert_sequential(&mut vector);
}

#[test]
fn grows_in_place_into_free_pages() {
    let arena = create_arena(64 * MIB);
    let mut vector = arena.vec::<u32>();
    append_sequence(&mut vector, MIB).unwrap();
    let address = vector.read().unwrap().as_ptr();
    append_sequence(&mut vector, 14 * MIB).unwrap();
    // Two copies exceed the capacity. On the driver backing, a map may return any address.
    assert!(vector.read().unwrap().as_ptr() == address || arena.backing() == Backing::Driver);
    assert_sequential(&mut vector);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn amortises_growth_to_capacity_and_keeps_contents_on_failure() {
    let arena = create_builder(8 * MIB)
        .backing(Backing::Reserved)
        .build()
        .unwrap();
    let mut vector = arena.vec::<u32>().label("samples");
    vector.reserve(MIB / 8).unwrap();
    let error = loop {
        if let Err(error) = vector.push(vector.len() as u32) {
            break error;
        }
    };
    assert!(
        matches!(error, Error::OutOfMemory { available, .. } if available == 8 * MIB),
        "{error}"
    );
    assert!(
        error.to_string().contains("\"samples\" from tests/vec.rs"),
        "{error}"
    );
    assert!(arena.stats().misses < 30);
    assert!(matches!(
        vector.reserve(usize::MAX),
        Err(Error::Overflow { .. })
    ));
    vector.resize(2 * MIB - 5, 0).unwrap();
    assert!(vector.extend((0..20).filter(|_| true)).is_err());
    assert_eq!(vector.len(), 2 * MIB - 5);
    assert_sequential(&mut vector);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn remaps_pages_past_small_buffers_to_near_capacity() {
    run_in_subprocess(&[], || {
        let arena = create_builder(1024 * MIB)
            .backing(Backing::Reserved)
            .build()
            .unwrap();
        let start = arena.sub_buffer(get_page_size()).unwrap().address();
        let end = start + 32 * arena.stats().capacity;
        let (mut vector, mut small_buffers, mut addresses) =
            (arena.vec::<u32>(), Vec::new(), Vec::new());
        while 4 * vector.len() < 960 * MIB {
            append_sequence(&mut vector, 8 * MIB / 4).unwrap();
            addresses.push(vector.read().unwrap().as_ptr());
            small_buffers.push(create_filled_buffer(&arena, 10_000, 7));
        }
        addresses.dedup();
        assert!(addresses.len() > 1, "the vector was never relocated");
        assert_sequential(&mut vector);
        small_buffers
            .iter_mut()
            .for_each(|buffer| assert_all_equal(buffer, 7));
        assert!(measure_mappings_and_resident_bytes(start, end).1 <= 1024 * MIB);

        drop(vector);
        assert_all_equal(
            &mut create_filled_buffer(&arena, arena.available() / 4, 1),
            1,
        );
        assert_resident(start, end, 1024 * MIB);
    });
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn alternating_growth_of_two_vectors_stays_within_capacity() {
    run_in_subprocess(&[], || {
        let arena = create_builder(64 * MIB)
            .backing(Backing::Reserved)
            .build()
            .unwrap();
        let start = arena.sub_buffer(get_page_size()).unwrap().address();
        let mut vectors = [arena.vec::<u32>(), arena.vec::<u32>()];
        for _ in 0..31 {
            for vector in &mut vectors {
                append_sequence(vector, MIB / 4 + 77).unwrap();
                vector.shrink_to_fit().unwrap();
                assert_sequential(vector);
            }
            assert!(measure_mappings_and_resident_bytes(start, start + 2048 * MIB).1 <= 64 * MIB);
        }
        drop(vectors);
        arena.trim().unwrap();
        assert_resident(start, start + 2048 * MIB, 0);
    });
}

#[test]
fn does_not_free_shrunk_vector_as_slab_chunk() {
    let arena = create_arena(MIB);
    drop(arena.sub_buffer(100).unwrap());
    let mut vector = arena.vec::<u8>();
    vector.resize(2 * get_page_size(), 1).unwrap();
    let rest = arena.sub_buffer(arena.available()).unwrap();
    vector.resize(100, 0).unwrap();
    vector.shrink_to_fit().unwrap();
    assert_eq!(
        (vector.capacity(), arena.available()),
        (100, get_page_size())
    );
    drop((vector, rest));
    drop(arena.sub_buffer(MIB).unwrap());

    let (first, mut second) = (
        arena.sub_buffer(100).unwrap(),
        create_filled_buffer(&arena, 25, 7),
    );
    drop(first);
    let _third = create_filled_buffer(&arena, get_page_size() / 4, 9);
    assert_all_equal(&mut second, 7);
}
