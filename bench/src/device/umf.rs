//! oneAPI's Unified Memory Framework as a baseline: its disjoint pool, at its defaults, over `clSVMAlloc`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::raw::Driver;

/// The path of `libumf`, which `scripts/bench` installs.
const LIBRARY_VARIABLE: &str = "UMF_LIBRARY";

const SUCCESS: c_int = 0;
const OUT_OF_HOST_MEMORY: c_int = 1;
const PROVIDER_OPS_VERSION: u32 = 1 << 16 | 2;

type Handle = *mut c_void;

/// `umf_memory_provider_ops_t`, version 1.2. The provider's state is a [`Driver`].
#[repr(C)]
struct ProviderOps {
    version: u32,
    initialize: extern "C" fn(Handle, &mut Handle) -> c_int,
    finalize: extern "C" fn(&Driver) -> c_int,
    alloc: extern "C" fn(&Driver, usize, usize, &mut Handle) -> c_int,
    free: extern "C" fn(&Driver, Handle, usize) -> c_int,
    get_last_native_error: extern "C" fn(Handle, &mut *const c_char, &mut i32) -> c_int,
    get_recommended_page_size: extern "C" fn(Handle, usize, &mut usize) -> c_int,
    get_min_page_size: extern "C" fn(Handle, usize, &mut usize) -> c_int,
    get_name: extern "C" fn(Handle, &mut *const c_char) -> c_int,
    extensions: [Option<extern "C" fn()>; 12],
    get_cache_line_size: extern "C" fn(Handle, &mut usize) -> c_int,
}

static PROVIDER_OPS: ProviderOps = {
    extern "C" fn initialize(driver: Handle, provider: &mut Handle) -> c_int {
        *provider = driver;
        SUCCESS
    }
    extern "C" fn finalize(driver: &Driver) -> c_int {
        driver.finish();
        SUCCESS
    }
    extern "C" fn alloc(driver: &Driver, bytes: usize, _: usize, pointer: &mut Handle) -> c_int {
        *pointer = driver.allocate_svm(bytes);
        if pointer.is_null() {
            OUT_OF_HOST_MEMORY
        } else {
            SUCCESS
        }
    }
    extern "C" fn free(driver: &Driver, pointer: Handle, _: usize) -> c_int {
        driver.enqueue_svm_free(pointer);
        SUCCESS
    }
    extern "C" fn get_last_native_error(
        _: Handle,
        text: &mut *const c_char,
        code: &mut i32,
    ) -> c_int {
        (*text, *code) = (c"clSVMAlloc failed".as_ptr(), 0);
        SUCCESS
    }
    /// What `clSVMAlloc` aligns to by default.
    extern "C" fn get_alignment(_: Handle, _: usize, bytes: &mut usize) -> c_int {
        *bytes = 128;
        SUCCESS
    }
    extern "C" fn get_name(_: Handle, name: &mut *const c_char) -> c_int {
        *name = c"opencl-svm".as_ptr();
        SUCCESS
    }
    extern "C" fn get_cache_line_size(_: Handle, bytes: &mut usize) -> c_int {
        *bytes = 64;
        SUCCESS
    }
    ProviderOps {
        version: PROVIDER_OPS_VERSION,
        initialize,
        finalize,
        alloc,
        free,
        get_last_native_error,
        get_recommended_page_size: get_alignment,
        get_min_page_size: get_alignment,
        get_name,
        extensions: [None; 12],
        get_cache_line_size,
    }
};

/// Calls a function of the library that returns a status, with pointer-sized arguments.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        let function = $library.get::<extern "C" fn($(call!(@word $argument)),*) -> c_int>(stringify!($name))?;
        let status = function($($argument as usize),*);
        ensure!(status == SUCCESS, "{} returned {status}", stringify!($name));
    }};
    (@word $argument:expr) => { usize };
}

pub struct Umf(Library);

pub struct UmfPool<'a> {
    library: &'a Library,
    _driver: &'a Driver,
    provider: Handle,
    pool: Handle,
    malloc: extern "C" fn(Handle, usize) -> Handle,
    free: extern "C" fn(Handle, Handle) -> c_int,
}

impl Umf {
    /// The error explains why this baseline cannot run.
    pub fn load(device: &clarena::DeviceInfo) -> Result<Self> {
        ensure!(
            device.device.svm_mem_capability() != 0,
            "the device has no SVM"
        );
        let path = std::env::var_os(LIBRARY_VARIABLE)
            .with_context(|| format!("{LIBRARY_VARIABLE} is not set: run scripts/bench"))?;
        // SAFETY: the library's initialisers only set up its own state.
        Ok(Self(unsafe { Library::new(&path) }?))
    }

    pub fn create_pool<'a>(&'a self, driver: &'a Driver) -> Result<UmfPool<'a>> {
        let library = &self.0;
        let [mut provider, mut parameters, mut pool]: [Handle; 3] = [null_mut(); 3];
        // SAFETY: these are the signatures in UMF's headers, and `driver` outlives the provider.
        unsafe {
            let pool_ops = library.get::<extern "C" fn() -> Handle>("umfDisjointPoolOps")?();
            let (ops, state) = (&raw const PROVIDER_OPS, std::ptr::from_ref(driver));
            call!(
                library,
                umfMemoryProviderCreate(ops, state, &raw mut provider)
            );
            call!(library, umfDisjointPoolParamsCreate(&raw mut parameters));
            call!(
                library,
                umfPoolCreate(pool_ops, provider, parameters, 0, &raw mut pool)
            );
            call!(library, umfDisjointPoolParamsDestroy(parameters));
            Ok(UmfPool {
                library,
                _driver: driver,
                provider,
                pool,
                malloc: *library.get("umfPoolMalloc")?,
                free: *library.get("umfPoolFree")?,
            })
        }
    }
}

impl UmfPool<'_> {
    pub fn allocate(&self, bytes: usize) -> *mut c_void {
        let pointer = (self.malloc)(self.pool, bytes);
        assert!(!pointer.is_null(), "umfPoolMalloc failed for {bytes} bytes");
        pointer
    }

    /// # Safety
    /// `pointer` is from [`Self::allocate`], and only commands that are already enqueued use it.
    pub unsafe fn free(&self, pointer: *mut c_void) {
        assert_eq!((self.free)(self.pool, pointer), SUCCESS);
    }

    fn destroy(&mut self) -> Result<()> {
        // SAFETY: these are the signatures in UMF's headers, and nothing uses the handles after this.
        unsafe {
            call!(self.library, umfPoolDestroy(self.pool));
            call!(self.library, umfMemoryProviderDestroy(self.provider));
        }
        Ok(())
    }
}

impl Drop for UmfPool<'_> {
    fn drop(&mut self) {
        self.destroy().unwrap();
    }
}
