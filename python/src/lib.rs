//! The arena for the `clarena` Python package, which adds the PyOpenCL types.

use std::mem::ManuallyDrop;

use clarena::internals::{create_binding_builder, format_binding_error};
use clarena::opencl3::command_queue::CommandQueue;
use clarena::opencl3::memory::ClMem;
use clarena::{Error, RawBuffer, ReleasePolicy};
use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyRuntimeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

#[pymodule(module = "clarena")]
mod _native {
    #[pymodule_export]
    use super::{Allocation, Allocator, Statistics, load_opencl};
}

fn convert_error(error: Error) -> PyErr {
    let create_exception = match error {
        _ if error.is_memory_shortage() => PyMemoryError::new_err,
        Error::ZeroCapacity | Error::ForeignContext { .. } => PyValueError::new_err,
        _ => PyRuntimeError::new_err,
    };
    create_exception(format_binding_error(error))
}

fn convert_size(size_bytes: &Bound<PyAny>) -> PyResult<usize> {
    size_bytes.extract().or_else(|error: PyErr| {
        let message = format!(
            "size_bytes is {size_bytes}, and must be from 0 to {}",
            usize::MAX
        );
        Err(
            if !error.is_instance_of::<PyOverflowError>(size_bytes.py()) {
                error
            } else if size_bytes.lt(0)? {
                PyValueError::new_err(message)
            } else {
                PyMemoryError::new_err(message)
            },
        )
    })
}

/// Loads the OpenCL library now, while `OPENCL_DYLIB_PATH` names it. A failure is reported when
/// an arena is created.
#[pyfunction]
fn load_opencl() {
    let _ = cl3::load_library();
}

/// The base class of `clarena.Allocator`. A call through Python code would slow small arrays by a tenth.
#[pyclass(frozen, subclass)]
struct Allocator {
    /// `None` only during the drop.
    arena: Option<clarena::Arena>,
    /// `pyopencl.Buffer.from_int_ptr`.
    wrap_handle: Py<PyAny>,
    buffer_class: Py<PyType>,
}

#[pymethods]
impl Allocator {
    #[new]
    fn new(
        queue_address: usize,
        capacity_bytes: Option<usize>,
        buffer_class: Bound<PyType>,
    ) -> PyResult<Self> {
        let py = buffer_class.py();
        let builder = create_binding_builder(capacity_bytes);
        // SAFETY: the package passes the address of a queue that it keeps alive during the call.
        let arena = py.detach(|| unsafe { builder.raw_queue(queue_address as _) }?.build());
        Ok(Self {
            arena: Some(arena.map_err(convert_error)?),
            wrap_handle: buffer_class.getattr("from_int_ptr")?.unbind(),
            buffer_class: buffer_class.unbind(),
        })
    }

    fn __call__<'py>(
        this: &Bound<'py, Self>,
        size_bytes: &Bound<PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, owner, size_bytes) = (this.py(), this.get(), convert_size(size_bytes)?);
        if size_bytes == 0 {
            return Ok(None);
        }
        let buffer = owner.allocate_buffer(py, size_bytes)?;
        let wrapper = owner.wrap_handle.bind(py).call1((buffer.get().addr(),))?;
        // PyOpenCL cannot wrap an existing handle in a subclass.
        wrapper.setattr(intern!(py, "__class__"), &owner.buffer_class)?;
        let _allocator = this.clone().unbind();
        wrapper.setattr(
            intern!(py, "_allocation"),
            Allocation { buffer, _allocator },
        )?;
        Ok(Some(wrapper))
    }

    /// Decommit free memory, and return the number of bytes decommitted.
    fn trim(&self, py: Python) -> PyResult<usize> {
        py.detach(|| self.get_arena().trim()).map_err(convert_error)
    }

    /// Return the size of the largest buffer that can be allocated now.
    fn get_available_bytes(&self, py: Python) -> usize {
        py.detach(|| self.get_arena().available())
    }

    /// Return whether the device accesses the arena's host memory without a copy.
    fn is_zero_copy(&self) -> bool {
        self.get_arena().is_zero_copy()
    }

    /// Return a snapshot of the arena's use.
    fn get_statistics(&self) -> Statistics {
        let stats = self.get_arena().stats();
        Statistics {
            capacity_bytes: stats.capacity,
            resident_bytes: stats.resident,
            live_bytes: stats.live,
            live_buffer_count: stats.live_buffers,
            peak_bytes: stats.peak,
            pending_bytes: stats.pending,
            cached_bytes: stats.cached,
            withheld_bytes: stats.withheld,
            hit_count: stats.hits,
            miss_count: stats.misses,
        }
    }
}

impl Allocator {
    fn get_arena(&self) -> &clarena::Arena {
        self.arena.as_ref().expect("only the drop takes the arena")
    }

    fn allocate_buffer(&self, py: Python, size_bytes: usize) -> PyResult<RawBuffer> {
        let arena = self.get_arena();
        // A mapped array keeps the `cl_mem`, but not the Python object that owns the allocation.
        let allocate = || py.detach(|| arena.alloc_raw(size_bytes, ReleasePolicy::AfterUnmap));
        match allocate() {
            Err(error) if error.is_memory_shortage() => {
                // Reference cycles may hold buffers.
                py.import("gc")?.call_method0("collect")?;
                allocate().map_err(convert_error)
            }
            result => result.map_err(convert_error),
        }
    }
}

impl Drop for Allocator {
    /// The arena's last drop waits for the device, whose work may wait for another Python thread.
    fn drop(&mut self) {
        Python::try_attach(|py| py.detach(|| drop(self.arena.take())));
    }
}

/// The fields drop in this order, so that the arena's last drop is not the buffer's.
#[pyclass(frozen)]
struct Allocation {
    buffer: RawBuffer,
    _allocator: Py<Allocator>,
}

#[pymethods]
impl Allocation {
    fn record_derived_object(&self) {
        self.buffer.record_derived_object();
    }

    fn record_queue(&self, py: Python, queue_address: usize) -> PyResult<()> {
        // The wrapper borrows PyOpenCL's reference, and no kernel is enqueued through it.
        let queue = ManuallyDrop::new(CommandQueue::new(queue_address as _, 1));
        py.detach(|| self.buffer.record_queue(&queue))
            .map_err(convert_error)
    }
}

/// How an allocator's memory is used.
#[pyclass(frozen, get_all, module = "clarena")]
#[derive(Debug)]
struct Statistics {
    capacity_bytes: usize,
    resident_bytes: usize,
    live_bytes: usize,
    live_buffer_count: usize,
    peak_bytes: usize,
    pending_bytes: usize,
    cached_bytes: usize,
    withheld_bytes: usize,
    hit_count: u64,
    miss_count: u64,
}

#[pymethods]
impl Statistics {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}
