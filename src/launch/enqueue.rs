//! Enqueues a launch: as one command, in time slices, or on the profiling queue.

use std::borrow::Cow;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::arg::Value;
use super::check::LaunchValidator;
use super::check_cache::CheckedLaunch;
use super::time_slicer::{self, TimeSlicer};
use super::{Kernel, Launch};
use crate::buffer::BoundArg;
use crate::device::{ParameterKind, Signature};
use crate::error::{Error, LaunchFault, Result};
use crate::opencl::{self, NdRange};
use crate::sync::{AccessKind, Command, FAILED_EVENT_CALL, Fence, FenceList, Timeline};

/// The fences of a launch's first and last commands.
pub(super) struct LaunchFences {
    /// `None` unless the launch is time-sliced.
    pub(super) first: Option<Arc<Fence>>,
    pub(super) last: Arc<Fence>,
}

impl From<Arc<Fence>> for LaunchFences {
    #[inline]
    fn from(last: Arc<Fence>) -> Self {
        Self { first: None, last }
    }
}

impl<'a> Launch<'a> {
    #[inline(always)]
    pub(super) fn get_timeline(&self) -> Result<Cow<'a, Arc<Timeline>>> {
        let context = &self.arena.get_allocator()?.context;
        match self.queue {
            Some(queue) => context.get_timeline(queue).map(Cow::Owned),
            None => Ok(Cow::Borrowed(&context.main_queue)),
        }
    }

    /// Returns `None` if the range has no work-items.
    ///
    /// # Safety
    /// The kernel must meet the contract of [`Self::run`].
    pub(super) unsafe fn check_and_enqueue(
        &mut self,
        timeline: &Arc<Timeline>,
    ) -> Result<Option<LaunchFences>> {
        let signature = self.check(timeline)?;
        if self.range.count_work_items() == 0 {
            return Ok(None);
        }
        // SAFETY: the kernel stays in bounds, writes only writable arguments, and matches their
        // types.
        let result = unsafe {
            match self.time_slice {
                Some(time_slice) => self.run_time_sliced(signature, timeline, time_slice),
                None => (self.enqueue(self.kernel, signature, timeline, &self.range))
                    .map(|fence| Some(fence.into())),
            }
        };
        result.map_err(|error| self.arena.get_device_context().annotate_error(error))
    }

    /// Like [`Self::check_and_enqueue`], but enqueues a marker if the range has no work-items.
    ///
    /// # Safety
    /// The kernel must meet the contract of [`Self::run`].
    pub(super) unsafe fn enqueue_kernel_or_marker(
        &mut self,
        timeline: &Arc<Timeline>,
    ) -> Result<LaunchFences> {
        // SAFETY: the kernel stays in bounds, writes only writable arguments, and matches their
        // types.
        if let Some(fences) = unsafe { self.check_and_enqueue(timeline) }? {
            return Ok(fences);
        }
        let command = self.create_command(FenceList::new(), self.kernel.get_signature()?);
        let marker = if command.events.is_empty() && command.dependencies.is_empty() {
            timeline.enqueue_marker(command.dependencies)
        } else {
            // SAFETY: every event in `wait_list` is borrowed or is owned by a dependency.
            timeline.enqueue(command, |queue, wait_list| unsafe {
                queue.enqueue_marker(wait_list)
            })
        }?;
        self.arena.get_device_context().record_submission(timeline);
        self.check_events(timeline, Some(&marker))
            .map(|()| marker.into())
    }

    /// Enqueues the launch on the profiling queue, in the order that it would have on the main
    /// `timeline`.
    ///
    /// # Safety
    /// The kernel must meet the contract of [`Self::run`].
    pub(super) unsafe fn enqueue_on_profiling_queue(
        &mut self,
        timeline: &Arc<Timeline>,
    ) -> Result<LaunchFences> {
        let context = self.arena.get_device_context();
        Arc::ptr_eq(timeline, &context.main_queue).ok_or(Error::NotTimed)?;
        let profiling_timeline = context.get_profiling_timeline()?;
        self.predecessor = Some(timeline.enqueue_marker(FenceList::new())?);
        // SAFETY: the kernel stays in bounds, writes only writable arguments, and matches their
        // types.
        let fences = unsafe { self.enqueue_kernel_or_marker(profiling_timeline) }?;
        timeline.enqueue_barrier([Arc::clone(&fences.last)].into())?;
        context.record_submission(timeline);
        Ok(fences)
    }

    #[inline(always)]
    fn create_command<'s>(
        &'s self,
        mut dependencies: FenceList,
        signature: &'s Signature,
    ) -> Command<'s> {
        if let Some(fence) = &self.predecessor {
            dependencies.push(Arc::clone(fence));
        }
        Command {
            dependencies,
            events: &self.events,
            kernel: Some(&signature.name),
        }
    }

    #[inline(always)]
    fn check(&mut self, timeline: &Timeline) -> Result<&'a Signature> {
        let last_checked = self.kernel.last_checked.borrow();
        let checked = last_checked
            .as_ref()
            .filter(|checked| checked.matches(self, timeline));
        match checked {
            Some(checked) if !checked.needs_buffer_checks && self.events.is_empty() => {
                self.range.local = checked.local;
                self.kernel.get_signature()
            }
            _ => {
                let is_cached = checked.is_some();
                drop(last_checked);
                self.check_fully(timeline, is_cached)
            }
        }
    }

    /// If the launch `is_cached`, that is, it matches the last valid one, the check of its element
    /// types is skipped.
    #[inline(never)]
    fn check_fully(&mut self, timeline: &Timeline, is_cached: bool) -> Result<&'a Signature> {
        let key = self.get_key(timeline);
        let (context, signature) = (
            self.arena.get_device_context(),
            self.kernel.get_signature()?,
        );
        if signature.context != context.handle.get() as usize {
            return Err(Error::ForeignContext { object: "kernel" });
        }
        for &event in &self.events {
            // SAFETY: `event` is borrowed, so it is valid.
            if unsafe { opencl::query_event_context(event) }? != context.handle.get() {
                return Err(Error::ForeignContext { object: "event" });
            }
        }
        self.check_events(timeline, None)?;
        let (device, program) = (context.get_device(timeline), self.kernel.program.as_ref());
        let validator = LaunchValidator {
            signature,
            limits: self.kernel.get_limits(device)?,
            device,
            portable_constants: self.arena.has_portable_constants(),
            is_built_by_arena: program.is_some(),
            needs_whole_groups: program
                .is_some_and(|program| self.time_slice.is_some() || program.needs_whole_groups()),
        };
        if self.range.local.is_none() {
            self.range.local = validator.limits.required_work_group_size;
            self.dimensions.local = self.range.dimension_count;
        }
        let result = validator.check_arguments(&self.args);
        let result = result.and_then(|()| validator.check_range(&self.range, self.dimensions));
        let result = result.and_then(|()| {
            self.kernel
                .check_pointers(self.arena, signature, &mut self.args, !is_cached)
        });
        result.map_err(|fault| signature.create_launch_error(fault))?;
        if !is_cached {
            let needs_check =
                |(index, arg): (usize, &Value)| match (signature.parameters.get(index), arg) {
                    (Some((_, ParameterKind::Constant)), _) | (_, Value::Local(..)) => true,
                    (
                        Some((
                            _,
                            ParameterKind::Global {
                                is_const: false, ..
                            },
                        )),
                        Value::Buffer {
                            borrow: AccessKind::Read,
                            ..
                        },
                    ) => true,
                    (_, Value::Buffer { view, .. }) => view.is_import(),
                    _ => false,
                };
            self.kernel.last_checked.replace(Some(CheckedLaunch {
                key,
                arg_keys: self.args.iter().map(Value::get_key).collect(),
                local: self.range.local,
                max_work_items: validator.get_max_work_items(&self.range),
                global_multiple: self
                    .range
                    .local
                    .filter(|_| validator.needs_whole_groups)
                    .unwrap_or([1; 3]),
                needs_buffer_checks: self.dimensions.offset > 0
                    || self.args.iter().enumerate().any(needs_check),
            }));
        }
        Ok(signature)
    }

    /// Fails if an event in `self.events` has failed. Some drivers would run the kernel anyway, and
    /// others would stall the queue permanently. A command that is already `enqueued` is marked as
    /// failed, so that nothing waits for it.
    fn check_events(&self, timeline: &Timeline, enqueued: Option<&Fence>) -> Result<()> {
        // SAFETY: the events are borrowed, and belong to the queue's context.
        let mut statuses = self
            .events
            .iter()
            .flat_map(|&event| unsafe { timeline.query_event_status(event) });
        let Some(code) = statuses.find(|&status| status < 0) else {
            return Ok(());
        };
        if let Some(fence) = enqueued {
            fence.set_failed(code);
        }
        let call = FAILED_EVENT_CALL;
        Err(self
            .arena
            .get_device_context()
            .annotate_error(Error::Driver { call, code }))
    }

    /// # Safety
    /// `kernel` must meet the contract of [`Self::run`] over `range`.
    unsafe fn enqueue(
        &self,
        kernel: &Kernel,
        signature: &Signature,
        timeline: &Arc<Timeline>,
        range: &NdRange,
    ) -> Result<Arc<Fence>> {
        let allocator = self.arena.get_allocator()?;
        let context = &allocator.context;
        allocator.wait_for_drain();
        let to_launch_error = |error| match error {
            Error::Driver { call, code } if !opencl::is_device_failure(code) => {
                signature.create_launch_error(LaunchFault::Refused { call, code })
            }
            error => error,
        };
        let (mut dependencies, mut bound_args) = (FenceList::new(), SmallVec::<BoundArg, 4>::new());
        for (index, arg) in self.args.iter().enumerate() {
            let mut handle = ptr::null_mut();
            if let Value::Buffer {
                view, borrow, kind, ..
            }
            | Value::Image(view, borrow @ kind) = arg
                && let Some(buffer) =
                    view.bind_arg(context, timeline, [*borrow, *kind], &mut dependencies)?
            {
                handle = buffer.mem;
                bound_args.push(buffer);
            }
            let (size, value) = match arg {
                Value::Bytes(bytes, _) => (bytes.len(), bytes.as_ptr()),
                Value::Local(size, _) => (*size, ptr::null()),
                Value::Unmanaged(object, ..) | Value::Sampler(object) => {
                    (size_of_val(object), ptr::from_ref(object).cast())
                }
                Value::Buffer { .. } | Value::Image(..) | Value::Alias(_) => {
                    (size_of_val(&handle), (&raw const handle).cast())
                }
            };
            // SAFETY: `value` points to `size` bytes, or is null for local memory. Its type matches
            // the parameter.
            unsafe { opencl::set_kernel_arg(kernel, index, size, value) }
                .map_err(to_launch_error)?;
        }
        let command = self.create_command(dependencies, signature);
        // SAFETY: the kernel stays in bounds and writes only writable arguments. Its buffers are
        // unmapped, and `wait_list` has their conflicting commands.
        let fence = timeline.enqueue(command, |queue, wait_list| unsafe {
            queue
                .enqueue_kernel(kernel.get(), range, wait_list)
                .map_err(to_launch_error)
        })?;
        let is_awaited = bound_args.iter_mut().fold(false, |is_awaited, arg| {
            arg.record_command(&fence) | is_awaited
        });
        if is_awaited {
            // If this flush fails, the host's wait retries it.
            let _ = timeline.flush_new_commands();
        }
        context.record_submission(timeline);
        if !self.events.is_empty() {
            self.check_events(timeline, Some(&fence))?;
        }

        // Every buffer is checked even after an error, so that no overrun is attributed to the next
        // kernel.
        let mut result = Ok(());
        for arg in &bound_args {
            if let Err(error) = arg.check_red_zones(&fence, &signature.name) {
                result = result.and(Err(error));
            }
        }
        result.map(|()| fence)
    }

    /// # Safety
    /// The kernel must meet the contract of [`Self::run`].
    #[inline(never)]
    unsafe fn run_time_sliced(
        &mut self,
        signature: &Signature,
        timeline: &Arc<Timeline>,
        time_slice: Duration,
    ) -> Result<Option<LaunchFences>> {
        let (original, global) = (self.kernel, self.range.global);
        let program = (original.program.as_ref())
            .ok_or_else(|| signature.create_launch_error(LaunchFault::NoSource))?;
        let full_range = [self.range.offset, global];
        // The variant is taken out of its cell, because the progress callback may launch the same
        // kernel.
        let rebuilt = match original
            .time_sliced_variant
            .take()
            .filter(|(range, _)| *range == full_range)
        {
            Some((_, kernel)) => Some(kernel),
            None => time_slicer::generate_sliced_source(
                program.get_source(),
                program.get_options(),
                full_range,
            )
            .map(|source| {
                program
                    .rebuild(&source)?
                    .kernel(&signature.name)
                    .map(Box::new)
            })
            .transpose()?,
        };
        let kernel = rebuilt.as_deref().unwrap_or(original);
        let device = self.arena.get_device_context().get_device(timeline);
        let max_group_size = kernel.get_limits(device)?.max_work_group_items;
        let choose_local =
            || time_slicer::choose_work_group_size(global, device.max_work_items, max_group_size);
        let mut slicer = TimeSlicer::new(
            self.range,
            self.range.local.unwrap_or_else(choose_local),
            time_slice,
        );
        let (mut first, mut last) = (None, None);
        while let Some(sub_range) = slicer.get_next_range() {
            let start_time = Instant::now();
            // SAFETY: the kernel stays in bounds, writes only writable arguments, and matches their
            // types. A sub-range runs a subset of the same work-items.
            let fence = unsafe { self.enqueue(kernel, signature, timeline, &sub_range) }?;
            first.get_or_insert_with(|| Arc::clone(&fence));
            last.insert(fence).wait()?;
            let completed_items = slicer.record_completion(&sub_range, start_time.elapsed());
            if let Some(progress) = &mut self.progress {
                progress(completed_items, self.range.count_work_items());
            }
        }
        original
            .time_sliced_variant
            .replace(rebuilt.map(|kernel| (full_range, kernel)));
        Ok(last.map(|last| LaunchFences { first, last }))
    }
}
