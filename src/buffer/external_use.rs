//! Begins an external use (a loan), with a handle that works in every OpenCL command.

use std::sync::Arc;

use opencl_sys::cl_mem;

use crate::allocator::get_import_flags;
use crate::arena::OwnedAllocation;
use crate::device::DriverWorkarounds;
use crate::error::Result;
use crate::host::HostRange;
use crate::opencl::{MemObject, query_sub_buffer_offset};
use crate::sync::{AccessKind, Export, ExternalUse, FenceList, HandleKind, Timeline};

impl OwnedAllocation {
    /// Lends `range` to the queue of `timeline`, until its handle is returned.
    pub(super) fn begin_external_use(
        &self,
        range: HostRange,
        kind: AccessKind,
        timeline: &Arc<Timeline>,
    ) -> Result<cl_mem> {
        let mut dependencies = FenceList::new();
        let mut arg = self.acquire_device_access(range, [kind; 2], timeline, &mut dependencies)?;
        let mut loan = ExternalUse {
            timeline: Arc::clone(timeline),
            access: arg.access,
            dependencies: FenceList::new(),
            sub_buffer: arg.mem as usize,
            _slice: arg.slice.clone(),
            export: self.create_export(range, arg.mem, kind, timeline)?,
            is_returned: false,
            prefetch: None,
        };
        if let Some(copy) = loan.enqueue_copy(true, &dependencies)? {
            // The copy is recorded now, because a later step of the loan may fail.
            let hazards = &mut self.get_shared().lock().mapping.hazards;
            let version = arg.version.unwrap_or_default();
            let is_current = hazards.version == version;
            hazards.record_command(&copy, arg.access, version);
            arg.version = Some(if is_current { hazards.version } else { version });
            dependencies = [copy].into();
        }
        loan.dependencies = timeline.order_after(dependencies)?;
        loan.end_batch()?;
        let (mem, mut state) = (loan.get_handle(), self.get_shared().lock());
        loan.register(self.get_shared());
        state.flags.has_unchecked_loan = true;
        let mode = state.mapping.predict_map(kind);
        loan.prefetch = mode.zip(arg.get_prefetch_target());
        state
            .mapping
            .hazards
            .record_loan(loan, arg.version.take().unwrap_or_default());
        arg.unbind(&mut state);
        Ok(mem)
    }

    fn create_export(
        &self,
        range: HostRange,
        sub_buffer: cl_mem,
        kind: AccessKind,
        timeline: &Timeline,
    ) -> Result<Export> {
        let context = self.get_device_context().handle.get();
        let rules = &self.get_device_context().rules;
        let needs = |workaround| rules.workarounds.contains(workaround);
        // `KEEPS_UNALIGNED_ENDS` rounds a sub-buffer's size up, but a loan's size must be exact.
        let needs_aligned_size = needs(DriverWorkarounds::FAILS_ON_UNALIGNED_SUB_BUFFERS)
            || needs(DriverWorkarounds::KEEPS_UNALIGNED_ENDS);
        let has_siblings = range != self.get_buffer_range()
            || rules.shares_segments() && !self.get_shared().is_import();
        let fails_at_any_offset = needs(DriverWorkarounds::FAILS_ON_SUB_BUFFERS)
            || needs(DriverWorkarounds::REORDERS_TRANSFERS) && has_siblings
            || needs_aligned_size && !range.bytes.is_multiple_of(rules.alignment);
        if !(fails_at_any_offset || needs(DriverWorkarounds::DOUBLES_SUB_BUFFER_OFFSET))
            || self.get_shared().is_image()
        {
            return Ok(Export::SubBuffer);
        }
        // Only read-only loans of one range can be on several queues at once.
        let queue_key = (needs(DriverWorkarounds::REORDERS_TRANSFERS) && kind == AccessKind::Read)
            .then(|| timeline.queue.as_raw() as usize);
        let mut state = self.get_shared().lock();
        if self.is_host_memory() && self.is_zero_copy() && rules.can_share_from(range.address) {
            // SAFETY: `sub_buffer` is bound, so it is valid, and it covers `range`. The alias
            // retains it, and therefore the pages, until the alias is destroyed. Each loan is
            // ordered with the sub-buffer's commands.
            let create = || unsafe {
                let sub_buffer = Arc::new(MemObject::retain_raw(sub_buffer)?);
                let alias = MemObject::wrap_host_memory(
                    context,
                    range,
                    get_import_flags(self.is_read_only()),
                )?;
                alias
                    .keep_until_destroyed(sub_buffer, rules.workarounds.get_destruction_signal())
                    .map(|()| alias)
            };
            return self
                .get_or_create_handle(&mut state, range, HandleKind::Alias(queue_key), create)
                .map(Export::Alias);
        }
        // SAFETY: `sub_buffer` is bound, so it is valid.
        if !fails_at_any_offset && unsafe { query_sub_buffer_offset(sub_buffer) }? == 0 {
            return Ok(Export::SubBuffer);
        }
        // SAFETY: `context` is valid, and the null pointer requests no initial contents.
        let create =
            || unsafe { MemObject::allocate_driver_memory(context, range.bytes, std::ptr::null()) };
        // The staging buffer is cached, because a kernel's argument may still refer to it at the
        // next loan.
        let staging =
            self.get_or_create_handle(&mut state, range, HandleKind::Staging(queue_key), create)?;
        if let Some(handles) = &mut state.handles {
            handles.trim_staging(self.get_buffer_range().bytes.saturating_mul(2));
        }
        Ok(Export::Staging(staging, range.bytes))
    }
}
