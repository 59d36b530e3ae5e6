//! Arrays at the boundary, laid out as DLPack lays them out.

use std::ffi::c_void;

use super::ptr;
use crate::array::{Array, ArrayMut, Footprint, MAX_AXES};
use crate::cuda::Stream;
use crate::cuda::array::{DeviceArray, HostCopy, Input, Output};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::table::Table;

/// Signed integers of 8, 16, 32 or 64 bits.
pub const ROWFEED_DTYPE_INT: u8 = 0;
/// Unsigned integers of 8, 16, 32 or 64 bits.
pub const ROWFEED_DTYPE_UINT: u8 = 1;
/// IEEE 754 numbers of 16, 32 or 64 bits.
pub const ROWFEED_DTYPE_FLOAT: u8 = 2;
/// bfloat16, of 16 bits.
pub const ROWFEED_DTYPE_BFLOAT: u8 = 4;
/// Complex numbers of 64 or 128 bits.
pub const ROWFEED_DTYPE_COMPLEX: u8 = 5;
/// Booleans of 8 bits.
pub const ROWFEED_DTYPE_BOOL: u8 = 6;
/// PyTorch's float8_e4m3fn.
pub const ROWFEED_DTYPE_FLOAT8_E4M3FN: u8 = 10;
/// PyTorch's float8_e4m3fnuz.
pub const ROWFEED_DTYPE_FLOAT8_E4M3FNUZ: u8 = 11;
/// PyTorch's float8_e5m2.
pub const ROWFEED_DTYPE_FLOAT8_E5M2: u8 = 12;
/// PyTorch's float8_e5m2fnuz.
pub const ROWFEED_DTYPE_FLOAT8_E5M2FNUZ: u8 = 13;
/// PyTorch's float8_e8m0fnu.
pub const ROWFEED_DTYPE_FLOAT8_E8M0FNU: u8 = 14;

/// Host memory.
pub const ROWFEED_DEVICE_CPU: i32 = 1;
/// The memory of the GPU whose ordinal is device_id.
pub const ROWFEED_DEVICE_CUDA: i32 = 2;
/// Host memory that CUDA has pinned.
pub const ROWFEED_DEVICE_CUDA_HOST: i32 = 3;
/// CUDA's managed memory, which is used as that of the GPU whose ordinal is device_id.
pub const ROWFEED_DEVICE_CUDA_MANAGED: i32 = 13;

/// An element type. It has the layout and the codes of DLPack's DLDataType.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_dtype {
    /// A ROWFEED_DTYPE_ code.
    pub code: u8,
    /// Bits in one element.
    pub bits: u8,
    /// Always 1.
    pub lanes: u16,
}

/// Where memory is. It has the layout and the codes of DLPack's DLDevice.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_device {
    /// A ROWFEED_DEVICE_ code.
    pub device_type: i32,
    /// A GPU's ordinal in this process; 0 for host memory.
    pub device_id: i32,
}

/// A view of the caller's memory. It has the layout of DLPack's DLTensor, so a pointer to one of
/// those can be cast to it. Where it is an output, rowfeed writes the data and not the struct.
#[repr(C)]
pub struct rowfeed_array {
    /// May be NULL if the array has no elements.
    pub data: *mut c_void,
    /// Where the data is.
    pub device: rowfeed_device,
    /// The number of axes, at most 32.
    pub ndim: i32,
    /// The element type.
    pub dtype: rowfeed_dtype,
    /// The length of each axis.
    pub shape: *const i64,
    /// The step along each axis, in elements, or NULL for contiguous row-major.
    pub strides: *const i64,
    /// Bytes from data to the first element.
    pub byte_offset: u64,
}

impl rowfeed_dtype {
    pub(super) fn of(dtype: DType) -> Self {
        let (code, bits) = dtype.to_dlpack();
        Self { code, bits, lanes: 1 }
    }

    pub(super) fn parse(self) -> Result<DType> {
        ensure!(self.lanes == 1, BadDtype, "the dtype has {} lanes, but must have 1", self.lanes);
        DType::from_dlpack(self.code, self.bits)
    }
}

pub(super) unsafe fn read_shape(shape: *const i64, ndim: i32) -> Result<Vec<usize>> {
    let fits = (0..=MAX_AXES as i32).contains(&ndim);
    ensure!(fits, InvalidArgument, "ndim is {ndim}, but must be from 0 to {MAX_AXES}");
    let shape = ptr::list(shape, ndim as usize, "shape")?;
    ensure!(
        shape.iter().all(|&n| n >= 0),
        InvalidArgument,
        "shape {shape:?} has a negative length"
    );
    Ok(shape.iter().map(|&n| n as usize).collect())
}

/// The array's geometry, over memory that may not be the host's.
unsafe fn view<'a>(array: &rowfeed_array, name: &'static str) -> Result<Array<'a>> {
    let dtype = array.dtype.parse().map_err(|error| error.about(name))?;
    let shape = read_shape(array.shape, array.ndim).map_err(|error| error.about(name))?;
    // The stride of an axis of length 1 may be anything; `Array` refuses a large one that counts.
    let in_bytes = |stride: &i64| (*stride as isize).saturating_mul(dtype.size() as isize);
    let strides = ptr::list(array.strides, shape.len(), "strides").ok();
    let strides = strides.map(|strides| strides.iter().map(in_bytes).collect());
    let offset = if array.data.is_null() { 0 } else { array.byte_offset as usize };
    let data =
        (array.data as usize).checked_add(offset).map(|_| array.data.wrapping_byte_add(offset));
    let data =
        data.ok_or_else(|| error!(InvalidArgument, "{name} has a byte_offset of {offset}"))?;
    Array::new(name, data.cast_const().cast(), dtype, shape, strides)
}

/// An array on the host or on a GPU.
pub(super) unsafe fn any_input<'a>(
    array: *const rowfeed_array,
    name: &'static str,
) -> Result<Input<'a>> {
    any_input_on(array, name, None)
}

/// [`any_input`] for a call that can be captured on its `stream`.
pub(super) unsafe fn any_input_on<'a>(
    array: *const rowfeed_array,
    name: &'static str,
    stream: Option<Stream>,
) -> Result<Input<'a>> {
    let array = ptr::get(array, name)?;
    match array.device.device_type {
        ROWFEED_DEVICE_CPU | ROWFEED_DEVICE_CUDA_HOST => view(array, name).map(Input::Host),
        ROWFEED_DEVICE_CUDA | ROWFEED_DEVICE_CUDA_MANAGED => {
            DeviceArray::new(view(array, name)?, array.device.device_id, stream).map(Input::Device)
        }
        other => Err(error!(
            InvalidArgument,
            "{name} is on device type {other}, which is not a ROWFEED_DEVICE_ code"
        )),
    }
}

unsafe fn writable(array: Array) -> Result<ArrayMut> {
    array.ensure_writable()?;
    Ok(ArrayMut::new(array))
}

pub(super) unsafe fn any_output<'a>(
    array: *const rowfeed_array,
    name: &'static str,
) -> Result<Output<'a>> {
    any_output_on(array, name, None)
}

/// [`any_output`] for a call that can be captured on its `stream`.
pub(super) unsafe fn any_output_on<'a>(
    array: *const rowfeed_array,
    name: &'static str,
    stream: Option<Stream>,
) -> Result<Output<'a>> {
    Ok(match any_input_on(array, name, stream)? {
        Input::Host(array) => Output::Host(writable(array)?),
        Input::Device(array) => Output::Device(array),
    })
}

/// An optional array anywhere, for a call that has no stream and reads it on the host.
pub(super) unsafe fn optional_on_host<'a>(
    array: *const rowfeed_array,
    name: &'static str,
) -> Result<Option<HostCopy<'a>>> {
    (!array.is_null()).then(|| any_input(array, name)?.settled_on_host()).transpose()
}

/// An array that must be on the host.
pub(super) unsafe fn input<'a>(
    array: *const rowfeed_array,
    name: &'static str,
) -> Result<Array<'a>> {
    match any_input(array, name)? {
        Input::Host(array) => Ok(array),
        Input::Device(array) => Err(error!(
            InvalidArgument,
            "{name} is on GPU {}, but must be in host memory", array.gpu.ordinal
        )),
    }
}

pub(super) unsafe fn optional_input<'a>(
    array: *const rowfeed_array,
    name: &'static str,
) -> Result<Option<Array<'a>>> {
    (!array.is_null()).then(|| input(array, name)).transpose()
}

pub(super) unsafe fn output<'a>(
    array: *const rowfeed_array,
    name: &'static str,
) -> Result<ArrayMut<'a>> {
    writable(input(array, name)?)
}

pub(super) unsafe fn optional_output<'a>(
    out: *const rowfeed_array,
    name: &'static str,
) -> Result<Option<ArrayMut<'a>>> {
    (!out.is_null()).then(|| output(out, name)).transpose()
}

/// An array that may be NULL, and what messages call it.
pub(super) type Named = (*const rowfeed_array, &'static str);

/// The addresses of each array that has any. CUDA gives the host and its GPUs one address space.
unsafe fn footprints(arrays: &[Named]) -> Result<Vec<(Footprint, &'static str)>> {
    let mut found = Vec::new();
    for &(array, name) in arrays {
        let Some(array) = array.as_ref() else { continue };
        let footprint = view(array, name)?.footprint();
        found.extend((!footprint.span.is_empty()).then_some((footprint, name)));
    }
    Ok(found)
}

/// Fails if an output overlaps another output, or an input.
pub(super) unsafe fn ensure_apart(outputs: &[Named], inputs: &[Named]) -> Result<()> {
    let mut arrays = Vec::from_iter(footprints(outputs)?.into_iter().map(|output| (output, true)));
    arrays.extend(footprints(inputs)?.into_iter().map(|input| (input, false)));
    arrays.sort_by_key(|((footprint, _), _)| footprint.span.start);
    for (i, ((one, name), is_output)) in arrays.iter().enumerate() {
        let near =
            arrays[i + 1..].iter().take_while(|((other, _), _)| other.span.start < one.span.end);
        for ((other, other_name), other_is_output) in near {
            let message = match (is_output, other_is_output) {
                (false, false) => continue,
                _ if !one.overlaps(other) => continue,
                (true, true) => format!("{name} and {other_name} overlap"),
                (true, false) => format!("{name} overlaps {other_name}"),
                (false, true) => format!("{other_name} overlaps {name}"),
            };
            return Err(error!(InvalidArgument, "{message}"));
        }
    }
    Ok(())
}

/// Fails if an output overlaps rows that the table reads.
pub(super) unsafe fn ensure_apart_from_table(outputs: &[Named], table: &Table) -> Result<()> {
    footprints(outputs)?
        .into_iter()
        .try_for_each(|(output, name)| table.ensure_apart(output.span, name))
}
