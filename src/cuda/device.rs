//! What the driver says of itself and its GPUs. Nothing here makes a context.
//!
//! Callers name a GPU by its ordinal, which depends on `CUDA_VISIBLE_DEVICES`. Other processes name
//! it by its UUID. The driver's own calls take a `CUdevice`, which [`get`] gives.

use std::ffi::CStr;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
use cudarc::driver::sys::{CUdevice, CUuuid};
use serde::Serialize;

use super::driver::{Driver, cuda};
use crate::error::{Result, ensure};

/// The latest CUDA that the driver supports, such as "12.4".
pub(crate) fn driver_version() -> Result<String> {
    let driver = Driver::get()?;
    let mut code = 0;
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDriverGetVersion(&mut code))? };
    Ok(format!("{}.{}", code / 1000, code % 1000 / 10))
}

/// How many GPUs this process sees.
pub(crate) fn count() -> Result<i32> {
    let driver = Driver::get()?;
    let mut count = 0;
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceGetCount(&mut count))? };
    Ok(count)
}

pub(super) fn get(ordinal: i32) -> Result<CUdevice> {
    let driver = Driver::get()?;
    let count = count()?;
    ensure!(
        (0..count).contains(&ordinal),
        Device,
        "there is no GPU {ordinal}: this process sees {count}, numbered from 0"
    );
    let mut device = 0;
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceGet(&mut device, ordinal))? };
    Ok(device)
}

pub(super) fn uuid(device: CUdevice) -> Result<[u8; 16]> {
    let driver = Driver::get()?;
    let mut uuid = CUuuid { bytes: [0; 16] };
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceGetUuid_v2(&mut uuid, device))? };
    Ok(bytemuck::cast(uuid.bytes))
}

pub(super) fn multiprocessors(device: CUdevice) -> Result<usize> {
    let driver = Driver::get()?;
    let attribute = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    let mut count = 0;
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceGetAttribute(&mut count, attribute, device))? };
    Ok(count as usize)
}

/// The ordinal of the GPU with that UUID, if this process sees it.
pub(crate) fn with_uuid(wanted: [u8; 16]) -> Result<Option<i32>> {
    for ordinal in 0..count()? {
        if uuid(get(ordinal)?)? == wanted {
            return Ok(Some(ordinal));
        }
    }
    Ok(None)
}

/// The ordinal of the GPU that holds an address.
pub(crate) fn holding(address: u64) -> Result<i32> {
    let driver = Driver::get()?;
    let attribute = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    let mut ordinal = 0i32;
    let out = (&raw mut ordinal).cast();
    // SAFETY: the attribute is an int, and the output a live local.
    let unknown = unsafe {
        cuda!(driver, cuPointerGetAttribute(out, attribute, address), unless CUDA_ERROR_INVALID_VALUE)?
    };
    ensure!(unknown.is_none(), InvalidArgument, "{address:#x} is not CUDA memory");
    Ok(ordinal)
}

/// Whether kernels on `device` could read the memory of `peer`. It need not hold both ways.
pub(super) fn can_access_peer(device: CUdevice, peer: CUdevice) -> Result<bool> {
    let driver = Driver::get()?;
    let mut can = 0;
    // SAFETY: the output is a live local.
    unsafe { cuda!(driver, cuDeviceCanAccessPeer(&mut can, device, peer))? };
    Ok(can != 0)
}

/// The ordinals of all GPUs, in groups within which each can read every other.
pub(crate) fn peer_groups() -> Result<Vec<Vec<i32>>> {
    let mut groups: Vec<Vec<i32>> = Vec::new();
    'gpus: for ordinal in 0..count()? {
        let device = get(ordinal)?;
        'groups: for group in &mut groups {
            for &member in group.iter() {
                let member = get(member)?;
                if !(can_access_peer(device, member)? && can_access_peer(member, device)?) {
                    continue 'groups;
                }
            }
            group.push(ordinal);
            continue 'gpus;
        }
        groups.push(vec![ordinal]);
    }
    Ok(groups)
}

/// A GPU as `rowfeed doctor` lists it. The fields' names are the keys of its JSON.
#[derive(Serialize)]
pub(crate) struct DeviceProperties {
    device: i32,
    name: String,
    memory_bytes: usize,
}

pub(crate) fn properties(ordinal: i32) -> Result<DeviceProperties> {
    let driver = Driver::get()?;
    let device = get(ordinal)?;
    let mut name = [0u8; 256];
    let mut memory_bytes = 0;
    // SAFETY: the outputs are live locals, and the name has that length.
    unsafe {
        cuda!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        cuda!(driver, cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
    Ok(DeviceProperties { device: ordinal, name, memory_bytes })
}
