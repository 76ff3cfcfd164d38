//! Device enumeration and selection.

use std::env;
use std::sync::Mutex;

use opencl_sys::CL_DEVICE_TYPE_ALL;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;

use super::DeviceInfo;
use crate::error::{Error, Result};
use crate::wait::lock;

/// Returns every usable OpenCL device, in the loader's order. A numeric `CLARENA_DEVICE` is an
/// index into this list.
///
/// ```
/// for (index, device) in clarena::devices()?.iter().enumerate() {
///     println!("{index}: {} ({})", device.name, device.driver);
/// }
/// # Ok::<(), clarena::Error>(())
/// ```
///
/// # Errors
/// - [`Error::NoLibrary`] if the OpenCL loader is not installed.
/// - [`Error::NoDevice`] if no driver reports a usable device.
#[doc(alias = "clGetDeviceIDs")]
pub fn devices() -> Result<Vec<DeviceInfo>> {
    // PoCL reports no devices to a thread while another thread initialises the driver.
    static ENUMERATION_LOCK: Mutex<()> = Mutex::new(());
    let _guard = lock(&ENUMERATION_LOCK);
    #[cfg(any(target_os = "linux", target_os = "android"))]
    crate::opencl::add_fallback_library_names();
    if !cl3::is_opencl_runtime_available() {
        return Err(Error::NoLibrary);
    }
    // One broken or empty platform must not hide the others.
    let platforms = opencl3::platform::get_platforms().unwrap_or_default();
    let devices: Vec<_> = platforms
        .iter()
        .flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default())
        .filter_map(|id| {
            // SAFETY: the platform has just listed this device.
            let info = unsafe { DeviceInfo::query(id) };
            info.inspect_err(|error| log::warn!("skipping a device whose query failed: {error}"))
                .ok()
        })
        .collect();
    if devices.is_empty() {
        return Err(Error::NoDevice);
    }
    Ok(devices)
}

/// Returns the device that [`Arena::new`](crate::Arena::new) uses.
///
/// The order of preference is a zero-copy GPU, any zero-copy device, any GPU, and the first device.
/// A [discrete](DeviceInfo::is_discrete) GPU is a candidate only if there is no integrated GPU. The
/// environment variable `CLARENA_DEVICE` restricts the candidates. Its value is `gpu`, `cpu`, an
/// index into [`devices`], or a substring of a device's or a driver's name.
///
/// # Errors
/// - [`Error::NoLibrary`] if the OpenCL loader is not installed.
/// - [`Error::NoDevice`] if no driver reports a usable device.
/// - [`Error::NoSuchDevice`] if no device matches `CLARENA_DEVICE`.
pub fn default_device() -> Result<DeviceInfo> {
    select_device(&devices()?, None)
}

impl DeviceInfo {
    /// Returns the device that `queue` submits commands to.
    ///
    /// # Errors
    /// Returns [`Error::Driver`] if a query of the queue or the device fails.
    pub fn from_queue(queue: &CommandQueue) -> Result<Self> {
        // SAFETY: the queue keeps its device alive.
        unsafe { Self::query(queue.device()?) }
    }

    /// Returns the device that an arena on `context` uses. It is selected from the context's
    /// devices in the same order of preference as in [`default_device`], but `CLARENA_DEVICE` is
    /// ignored.
    ///
    /// # Errors
    /// - [`Error::Driver`] if a device query fails.
    /// - [`Error::NoSuchDevice`] if `context` lists no devices.
    pub fn from_context(context: &Context) -> Result<Self> {
        select_device(&list_devices(context)?, Some(""))
    }
}

pub(crate) fn list_devices(context: &Context) -> Result<Vec<DeviceInfo>> {
    let ids = context.devices().iter();
    // SAFETY: the context keeps its devices alive.
    ids.map(|&id| unsafe { DeviceInfo::query(id) }).collect()
}

/// Returns the preferred device among the `candidates` that match `selector`, which defaults to
/// `CLARENA_DEVICE`.
pub(crate) fn select_device(
    candidates: &[DeviceInfo],
    selector: Option<&str>,
) -> Result<DeviceInfo> {
    let default_selector = env::var_os("CLARENA_DEVICE").unwrap_or_default();
    let default_selector = default_selector.to_string_lossy();
    let selector = selector.unwrap_or(&default_selector).trim();
    find_preferred_device(candidates, selector, DeviceInfo::is_zero_copy)
        .cloned()
        .ok_or_else(|| Error::NoSuchDevice {
            wanted: selector.to_owned(),
            found: candidates.iter().map(|info| info.name.clone()).collect(),
        })
}

fn find_preferred_device<'a>(
    candidates: &'a [DeviceInfo],
    selector: &str,
    is_zero_copy: impl Fn(&DeviceInfo) -> bool,
) -> Option<&'a DeviceInfo> {
    // A number that is not a valid index can still be a substring of a name, such as 5500.
    if let Some(info) = selector
        .parse()
        .ok()
        .and_then(|index: usize| candidates.get(index))
    {
        return Some(info);
    }
    let selector = selector.to_lowercase();
    let is_match = |info: &&DeviceInfo| match selector.as_str() {
        "gpu" => info.is_gpu,
        "cpu" => info.is_cpu,
        digits if digits.len() < 3 && digits.parse::<u8>().is_ok() => false,
        substring => [&info.name, &info.driver]
            .iter()
            .any(|name| name.to_lowercase().contains(substring)),
    };
    let mut matching: Vec<_> = candidates.iter().filter(is_match).collect();
    if matching.iter().any(|info| info.is_gpu && !info.is_discrete) {
        matching.retain(|info| !info.is_discrete);
    }
    matching.sort_by_key(|info| !info.is_gpu);
    let zero_copy_device = matching.iter().find(|info| is_zero_copy(info));
    zero_copy_device.or(matching.first()).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_name(names: &[&str], selector: &str) -> Option<String> {
        let template = devices().unwrap().remove(0);
        let create_device_info = |name: &&str| DeviceInfo {
            name: (*name).to_owned(),
            driver: "Driver 2.1".to_owned(),
            is_gpu: name.contains("gpu"),
            is_cpu: name.contains("cpu"),
            is_discrete: name.contains("discrete"),
            ..template.clone()
        };
        let candidates: Vec<_> = names.iter().map(create_device_info).collect();
        find_preferred_device(&candidates, selector, |info| info.name.contains("shared"))
            .map(|info| info.name.clone())
    }

    #[test]
    fn prefers_zero_copy_devices_then_gpus() {
        let names = ["cpu", "gpu", "shared cpu", "shared gpu"];
        assert_eq!(select_name(&names, "").unwrap(), "shared gpu");
        assert_eq!(select_name(&names[..3], "").unwrap(), "shared cpu");
        assert_eq!(select_name(&names[..2], "").unwrap(), "gpu");
    }

    #[test]
    fn prefers_integrated_gpu_to_discrete_gpu() {
        let discrete = "shared discrete gpu";
        assert_eq!(
            select_name(&[discrete, "shared gpu"], "").unwrap(),
            "shared gpu"
        );
        assert_eq!(select_name(&[discrete, "gpu"], "gpu").unwrap(), "gpu");
        assert_eq!(
            select_name(&["shared cpu", discrete], "").unwrap(),
            discrete
        );
        assert_eq!(
            select_name(&[discrete, "shared gpu"], "discrete").unwrap(),
            discrete
        );
    }

    #[test]
    fn selects_by_type_index_or_name() {
        let names = ["shared cpu", "HD 5500 gpu"];
        for selector in ["GPU", "1", "hd", "5500"] {
            assert_eq!(select_name(&names, selector).unwrap(), "HD 5500 gpu");
        }
        assert_eq!(select_name(&names, "2"), None);
        assert_eq!(select_name(&names, "mali"), None);
    }
}
