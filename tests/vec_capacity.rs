//! A vector's capacity: what it reserves, and what the arena reclaims.

mod common;

use clarena::{Arena, ArenaVec, Backing, Error};
use common::*;

const TOKEN_LEN: usize = KIB;

fn append_token(vector: &mut ArenaVec<u32>) -> clarena::Result<()> {
    let len = vector.len() as u32;
    vector.extend(len..len + TOKEN_LEN as u32)
}

/// Asserts that the first element is `first_offset`, and that every other element equals its index.
#[track_caller]
fn assert_contents(vector: &mut ArenaVec<u32>, first_offset: u32) {
    let mut offsets = vector
        .read()
        .unwrap()
        .iter()
        .zip(0..)
        .map(|(element, index)| element - index);
    assert_eq!(offsets.next(), Some(first_offset));
    assert!(offsets.all(|offset| offset == 0));
}

fn increment_first(arena: &Arena, add_kernel: &clarena::Kernel, vector: &mut ArenaVec<u32>) {
    let launch = arena
        .launch(add_kernel)
        .arg(vector.slice_mut(..).unwrap())
        .arg(1u32);
    // SAFETY: the vector is not empty.
    unsafe { launch.global([1]).run() }.unwrap();
}

/// 2.25 MiB of elements in 4 MiB of capacity.
fn create_half_full_vector(arena: &Arena) -> ArenaVec<u32> {
    let mut vector = ArenaVec::with_capacity(arena, MIB / 2).unwrap();
    (0..576).for_each(|_| append_token(&mut vector).unwrap());
    assert_eq!(vector.capacity(), MIB);
    vector
}

fn create_reserved_arenas() -> [Arena; 3] {
    let builder = create_reserved_builder(16 * MIB);
    [
        builder.clone(),
        builder.clone().lazy(true),
        builder.strict_capacity(true),
    ]
    .map(|builder| builder.build().unwrap())
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn vectors_that_grow_together_fill_the_arena() {
    for arena in create_reserved_arenas() {
        let add_kernel = build_kernel(&arena, "add");
        let mut vectors: Vec<_> = (0..16).map(|_| arena.vec::<u32>()).collect();
        for token_count in 1..=256 {
            for vector in &mut vectors {
                append_token(vector).unwrap();
                if token_count % 32 == 0 {
                    increment_first(&arena, &add_kernel, vector);
                }
            }
        }
        assert!(matches!(
            append_token(&mut vectors[0]),
            Err(Error::OutOfMemory { .. })
        ));
        vectors
            .iter_mut()
            .for_each(|vector| assert_contents(vector, 8));
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn reclaims_spare_capacity_during_borrows_and_launches() {
    for arena in create_reserved_arenas() {
        let add_kernel = build_kernel(&arena, "add");
        let [mut written, mut sliced] = [(); 2].map(|()| create_half_full_vector(&arena));
        increment_first(&arena, &add_kernel, &mut sliced);
        let (elements, slice) = (written.write().unwrap(), sliced.slice_mut(..).unwrap());
        assert_eq!(arena.available(), 16 * MIB - 2 * 2304 * KIB);
        let mut rest = create_filled_buffer(&arena, arena.available() / 4, 9);
        elements[0] = 4;
        // SAFETY: the slice is not empty.
        unsafe {
            arena
                .launch(&add_kernel)
                .arg(slice)
                .arg(1u32)
                .global([1])
                .run()
        }
        .unwrap();
        increment_first(&arena, &add_kernel, &mut written);
        assert_eq!(
            (written.capacity(), arena.stats().live),
            (written.len(), 16 * MIB)
        );
        assert!(matches!(written.push(0), Err(Error::OutOfMemory { .. })));
        assert_all_equal(&mut rest, 9);
        drop(rest);
        append_token(&mut written).unwrap();
        assert_contents(&mut written, 5);
        assert_contents(&mut sliced, 2);
        drop((written, sliced));
        assert_eq!((arena.available(), arena.stats().live), (16 * MIB, 0));
    }
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn reclaims_cleared_but_not_reserved_capacity() {
    let arena = create_reserved_builder(16 * MIB).build().unwrap();
    let mut vector = create_half_full_vector(&arena);
    vector.clear();
    assert_eq!((vector.capacity(), arena.available()), (MIB, 14 * MIB));
    vector.reserve(3 * MIB / 4).unwrap();
    let _rest = arena.sub_buffer(13 * MIB).unwrap();
    assert!(arena.sub_buffer(1).is_err());
    (0..768).for_each(|_| append_token(&mut vector).unwrap());
    assert_contents(&mut vector, 0);
}

#[test]
fn reclaims_spare_capacity_on_heap_backing() {
    let arena = create_builder(16 * MIB)
        .backing(Backing::Heap)
        .build()
        .unwrap();
    let mut vector = ArenaVec::with_capacity(&arena, 2 * MIB).unwrap();
    vector.shrink_to(0).unwrap();
    vector.resize(2 * MIB, 1u32).unwrap();
    vector.truncate(10);
    assert_all_equal(&mut create_filled_buffer(&arena, 3 * MIB, 2), 2);
    assert_eq!(vector.read().unwrap(), [1; 10]);
}

#[test]
fn supports_std_vec_methods() {
    let arena = create_arena(MIB);
    let mut vector = ArenaVec::<u32>::with_capacity(&arena, 1001).unwrap();
    assert_eq!((vector.len(), vector.capacity()), (0, 1001));
    assert_eq!(vector.pop().unwrap(), None);
    vector.extend(0..5).unwrap();
    vector.reserve_exact(2000).unwrap();
    assert_eq!(vector.capacity(), 2005);
    vector.insert(1, 9).unwrap();
    assert_eq!(
        (vector.remove(0).unwrap(), vector.pop().unwrap()),
        (0, Some(4))
    );
    assert!(matches!(vector.insert(5, 0), Err(Error::OutOfRange { .. })));
    assert!(matches!(vector.remove(4), Err(Error::OutOfRange { .. })));
    vector.truncate(9);
    vector.truncate(3);
    vector.shrink_to(100).unwrap();
    assert_eq!(
        (vector.capacity(), vector.read().unwrap()),
        (100, &[9, 1, 2][..])
    );
    vector.clear();
    assert!(vector.is_empty() && vector.capacity() == 100);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn unsatisfiable_request_reclaims_no_spare_capacity() {
    let arena = create_reserved_builder(16 * MIB).build().unwrap();
    let [idle, mut busy] = [(); 2].map(|()| create_half_full_vector(&arena));
    let add_kernel = build_kernel(&arena, "add");
    let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
    increment_first(&arena, &add_kernel, &mut busy);
    let error =
        assert_completes_while_blocked(blocking_event, || arena.sub_buffer(15 * MIB).unwrap_err());
    assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
    assert_eq!(idle.capacity(), MIB);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs the reserved backing")]
fn allocates_available_bytes_during_loan_and_blocked_read() {
    let arena = create_reserved_builder(16 * MIB).build().unwrap();
    let [mut lent, mut awaited] = [(); 2].map(|()| create_half_full_vector(&arena));
    let (add_kernel, second_queue) = (build_kernel(&arena, "add"), create_queue(&arena, 0));
    let mut slice = lent.slice_mut(..).unwrap();
    let _loan = slice.lend(&second_queue).unwrap();
    std::thread::scope(|scope| {
        let blocking_event = BlockingEvent::block_queue(&arena, arena.queue());
        increment_first(&arena, &add_kernel, &mut awaited);
        spawn_blocked(scope, || assert_contents(&mut awaited, 1));
        assert_eq!(arena.available(), 12 * MIB - 2304 * KIB);
        let request = spawn_blocked(scope, || arena.sub_buffer(arena.available()).map(drop));
        blocking_event.complete();
        request.join().unwrap().unwrap();
    });
}
