//! One interface to clarena's allocators and the baselines, each baseline at its fastest settings.

use std::ops::Range;

use clarena::placement::{Block, Buddy, FirstFit};

/// Sizes are `u32`, because offset-allocator requires that, and the other baselines are faster with
/// it.
pub trait Allocator: 'static {
    const NAME: &str;
    type Handle;

    fn new(capacity_units: u32, max_live_count: u32) -> Self;

    /// Returns the handle and the offset.
    fn alloc(&mut self, size: u32) -> Option<(Self::Handle, u64)>;

    /// # Safety
    ///
    /// `handle` must come from this allocator. Some baselines are faster because they do not check
    /// that.
    unsafe fn free(&mut self, handle: Self::Handle);
}

macro_rules! impl_for_clarena {
    ($allocator:ident) => {
        impl Allocator for $allocator {
            const NAME: &str = stringify!($allocator);
            type Handle = Block;

            fn new(capacity_units: u32, _: u32) -> Self {
                $allocator::new(capacity_units.into())
            }

            #[inline(always)]
            fn alloc(&mut self, size: u32) -> Option<(Block, u64)> {
                let block = $allocator::alloc(self, size.into())?;
                let offset = block.offset();
                Some((block, offset))
            }

            #[inline(always)]
            unsafe fn free(&mut self, block: Block) {
                $allocator::free(self, block);
            }
        }
    };
}

impl_for_clarena!(FirstFit);
impl_for_clarena!(Buddy);

/// With pooled nodes reserved up front, and the unchecked free.
pub struct Xalloc(xalloc::SysTlsf<u32>);

impl Allocator for Xalloc {
    const NAME: &str = "xalloc";
    type Handle = xalloc::SysTlsfRegion;

    fn new(capacity_units: u32, max_live_count: u32) -> Self {
        Self(xalloc::SysTlsf::with_capacity(
            capacity_units,
            compute_max_node_count(max_live_count) as usize,
        ))
    }

    #[inline(always)]
    fn alloc(&mut self, size: u32) -> Option<(Self::Handle, u64)> {
        self.0
            .alloc(size)
            .map(|(region, offset)| (region, offset.into()))
    }

    #[inline(always)]
    unsafe fn free(&mut self, region: Self::Handle) {
        // SAFETY: `region` is a live allocation of this allocator, as `Allocator::free` requires.
        unsafe { self.0.dealloc_unchecked(region) }
    }
}

/// With a node table no larger than the workload needs.
pub struct OffsetAllocator(offset_allocator::Allocator);

impl Allocator for OffsetAllocator {
    const NAME: &str = "offset-allocator";
    type Handle = offset_allocator::Allocation;

    fn new(capacity_units: u32, max_live_count: u32) -> Self {
        Self(offset_allocator::Allocator::with_max_allocs(
            capacity_units,
            compute_max_node_count(max_live_count),
        ))
    }

    #[inline(always)]
    fn alloc(&mut self, size: u32) -> Option<(Self::Handle, u64)> {
        self.0
            .allocate(size)
            .map(|allocation| (allocation, allocation.offset.into()))
    }

    #[inline(always)]
    unsafe fn free(&mut self, allocation: Self::Handle) {
        self.0.free(allocation);
    }
}

/// One node per live block, one per free range around them, and extra nodes for a split in
/// progress.
fn compute_max_node_count(max_live_count: u32) -> u32 {
    2 * max_live_count + 3
}

pub struct RangeAlloc(range_alloc::RangeAllocator<u32>);

impl Allocator for RangeAlloc {
    const NAME: &str = "range-alloc";
    type Handle = Range<u32>;

    fn new(capacity_units: u32, _: u32) -> Self {
        Self(range_alloc::RangeAllocator::new(0..capacity_units))
    }

    #[inline(always)]
    fn alloc(&mut self, size: u32) -> Option<(Self::Handle, u64)> {
        let range = self.0.allocate_range(size).ok()?;
        Some((range.clone(), range.start.into()))
    }

    #[inline(always)]
    unsafe fn free(&mut self, range: Self::Handle) {
        self.0.free_range(range);
    }
}

/// The Vulkan Memory Allocator's virtual block, with its minimum-time strategy.
pub struct Vma(vk_mem::VirtualBlock);

impl Allocator for Vma {
    const NAME: &str = "VMA";
    type Handle = vk_mem::VirtualAllocation;

    fn new(capacity_units: u32, _: u32) -> Self {
        let info = vk_mem::VirtualBlockCreateInfo {
            size: capacity_units.into(),
            ..Default::default()
        };
        Self(vk_mem::VirtualBlock::new(info).expect("a virtual block needs only heap memory"))
    }

    #[inline(always)]
    fn alloc(&mut self, size: u32) -> Option<(Self::Handle, u64)> {
        use vk_mem::VirtualAllocationCreateFlags as Flags;
        let info = vk_mem::VirtualAllocationCreateInfo {
            size: size.into(),
            alignment: 1,
            user_data: 0,
            flags: Flags::VMA_VIRTUAL_ALLOCATION_CREATE_STRATEGY_MIN_TIME_BIT,
        };
        // SAFETY: the block is alive, and `&mut self` keeps other threads out.
        unsafe { self.0.allocate(info) }.ok()
    }

    #[inline(always)]
    unsafe fn free(&mut self, mut allocation: Self::Handle) {
        // SAFETY: `allocation` is live in this block, as `Allocator::free` requires.
        unsafe { self.0.free(&mut allocation) }
    }
}

impl Drop for Vma {
    fn drop(&mut self) {
        // SAFETY: no allocation is used after this. VMA requires a block to be empty when
        // destroyed.
        unsafe { self.0.clear() }
    }
}

/// The frame allocator, which has no lock and, like clarena's, stores its metadata outside the
/// managed range.
pub struct BuddySystem(buddy_system_allocator::FrameAllocator);

impl Allocator for BuddySystem {
    const NAME: &str = "buddy_system_allocator";
    /// Offset and size.
    type Handle = (u32, u32);

    fn new(capacity_units: u32, _: u32) -> Self {
        let mut frames = buddy_system_allocator::FrameAllocator::new();
        frames.add_frame(0, capacity_units as usize);
        Self(frames)
    }

    #[inline(always)]
    fn alloc(&mut self, size: u32) -> Option<(Self::Handle, u64)> {
        let offset = self.0.alloc(size as usize)?;
        Some(((offset as u32, size), offset as u64))
    }

    #[inline(always)]
    unsafe fn free(&mut self, (offset, size): Self::Handle) {
        self.0.dealloc(offset as usize, size as usize);
    }
}

/// An allocator with its live blocks, in numbered slots.
pub struct Slots<A: Allocator> {
    allocator: A,
    handles: Vec<Option<A::Handle>>,
}

impl<A: Allocator> Slots<A> {
    pub fn new(capacity_units: u32, slot_count: u32) -> Self {
        Self {
            allocator: A::new(capacity_units, slot_count),
            handles: (0..slot_count).map(|_| None).collect(),
        }
    }

    /// Allocates into an empty slot, and returns the offset.
    #[inline(always)]
    pub fn allocate_slot(&mut self, slot: u32, size: u32) -> u64 {
        let (handle, offset) = self
            .allocator
            .alloc(size)
            .expect("the capacity exceeds the workload's high-water mark");
        self.handles[slot as usize] = Some(handle);
        offset
    }

    /// Frees the block in a slot.
    #[inline(always)]
    pub fn free_slot(&mut self, slot: u32) {
        if let Some(handle) = self.handles[slot as usize].take() {
            // SAFETY: only `allocate_slot` stores handles, which come from this allocator.
            unsafe { self.allocator.free(handle) }
        }
    }
}
