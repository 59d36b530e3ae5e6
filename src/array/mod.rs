//! Checked views of the arrays that callers pass in and out.
//!
//! A view is a pointer, a dtype, a shape and strides in bytes, as in DLPack. Its constructor is the
//! unsafe step, and checks that no index overflows. The other methods lend or copy the elements.

mod rows;
mod slices;

use std::{fmt, marker::PhantomData, ops::Range, ptr, slice};

pub(crate) use self::rows::{Footprint, RowsMut};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};

pub(crate) const MAX_AXES: usize = 32;

/// The size in bytes of a contiguous array. Fails if it, or any part of its shape, overflows.
pub(crate) fn byte_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    let axes = shape.len();
    ensure!(axes <= MAX_AXES, InvalidArgument, "the shape has {axes} axes; at most {MAX_AXES} fit");
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &n| bytes.checked_mul(n.max(1)));
    match bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(bytes) => Ok(if shape.contains(&0) { 0 } else { bytes }),
        None => Err(error!(InvalidArgument, "shape {shape:?} of {dtype} is too large to address")),
    }
}

/// The strides in bytes of a row-major array whose shape has passed [`byte_size`].
fn row_major_strides(dtype: DType, shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![dtype.size() as isize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// An element's place in an array, which shows as `6, 2`.
#[derive(Clone, Copy)]
pub(crate) struct Position<'a> {
    flat: usize,
    shape: &'a [usize],
}

impl<'a> Position<'a> {
    /// `flat` counts the elements in row-major order. The length of the first axis is not used.
    pub(crate) fn new(flat: usize, shape: &'a [usize]) -> Self {
        Self { flat, shape }
    }
}

impl From<usize> for Position<'_> {
    /// In a vector.
    fn from(flat: usize) -> Self {
        Self { flat, shape: &[] }
    }
}

impl fmt::Display for Position<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.flat;
        let mut inner = Vec::new();
        for &length in self.shape.iter().skip(1).rev() {
            inner.push(rest % length);
            rest /= length;
        }
        write!(f, "{rest}")?;
        inner.iter().rev().try_for_each(|index| write!(f, ", {index}"))
    }
}

/// A view of an array in host memory that a call reads.
///
/// A slice, a vector or an array of [`Element`]s or of `bool` converts to an `Array` with one axis,
/// so most calls take `&ids` as it is. [`reshape`](Self::reshape) gives it more axes.
///
/// ```
/// use rowfeed::Array;
///
/// let values = vec![0.0f32; 12];
/// let rows = Array::from(&values).reshape(&[3, 4])?;
/// assert_eq!(rows.shape(), [3, 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Array<'a> {
    /// What error messages call it.
    pub(crate) name: &'static str,
    data: *const u8,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: an `Array` only reads, like the `&[u8]` that it stands for.
unsafe impl Sync for Array<'_> {}

impl<'a> Array<'a> {
    /// `strides` are in bytes; `None` means row-major.
    ///
    /// # Safety
    /// Every element that the shape and strides reach must be readable for `'a`, unless the array
    /// goes straight into a `DeviceArray`, which reads none.
    pub(crate) unsafe fn new(
        name: &'static str,
        data: *const u8,
        dtype: DType,
        shape: Vec<usize>,
        strides: Option<Vec<isize>>,
    ) -> Result<Self> {
        let empty = byte_size(dtype, &shape).map_err(|e| e.about(name))? == 0;
        ensure!(
            empty || !data.is_null(),
            InvalidArgument,
            "{name} has shape {shape:?}, but its data is NULL"
        );
        // An empty array may come with any pointer and any strides.
        let data = if empty { ptr::dangling::<u128>().cast() } else { data };
        let strides = strides.filter(|_| !empty);
        let strides = strides.unwrap_or_else(|| row_major_strides(dtype, &shape));
        let reach = shape.iter().zip(&strides).try_fold(0isize, |reach, (&n, &stride)| {
            stride.checked_mul(n.saturating_sub(1) as isize)?.checked_abs()?.checked_add(reach)
        });
        ensure!(reach.is_some(), InvalidArgument, "{name} has strides too large to address");
        Ok(Self { name, data, dtype, shape, strides, memory: PhantomData })
    }

    /// A column-major array over `bytes`, which must be exactly its size.
    pub(crate) fn column_major(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        assert_eq!(bytes.len(), byte_size(dtype, shape)?);
        let mut strides = row_major_strides(dtype, &Vec::from_iter(shape.iter().rev().copied()));
        strides.reverse();
        // SAFETY: these strides reach each element of `bytes` once, and nothing else.
        unsafe { Self::new("rows", bytes.as_ptr(), dtype, shape.to_vec(), Some(strides)) }
    }

    /// A row-major array over `values`.
    pub(crate) fn from_slice<T: Element>(
        name: &'static str,
        values: &'a [T],
        shape: &[usize],
    ) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        // SAFETY: the shape covers exactly the slice.
        unsafe { Self::new(name, values.as_ptr().cast(), T::DTYPE, shape.to_vec(), None) }
            .expect("a slice is addressable")
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of an array that must have one axis.
    pub(crate) fn vector_len(&self) -> Result<usize> {
        let Self { name, shape, .. } = self;
        ensure!(
            shape.len() == 1,
            InvalidArgument,
            "{name} has shape {shape:?}, but needs one axis"
        );
        Ok(shape[0])
    }

    /// The first axis from which on the elements lie side by side, and the bytes of such a run.
    fn contiguous_tail(&self) -> (usize, usize) {
        let mut axis = self.shape.len();
        let mut run = self.dtype.size();
        while axis > 0 && (self.shape[axis - 1] == 1 || self.strides[axis - 1] == run as isize) {
            axis -= 1;
            run *= self.shape[axis];
        }
        (axis, run)
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.contiguous_tail().0 == 0
    }

    /// The address of the first element.
    pub(crate) fn address(&self) -> *const u8 {
        self.data
    }

    /// The addresses from the lowest element's start to the highest one's end.
    pub(crate) fn span(&self) -> Range<*const u8> {
        if self.len() == 0 {
            return self.data..self.data;
        }
        let mut down = 0;
        let mut up = 0;
        for (&n, stride) in self.shape.iter().zip(&self.strides) {
            let reach = (n as isize - 1) * stride;
            down += reach.min(0);
            up += reach.max(0);
        }
        self.data.wrapping_offset(down)
            ..self.data.wrapping_offset(up).wrapping_add(self.dtype.size())
    }

    /// The same array over a copy of its [`Self::span`].
    ///
    /// # Safety
    /// That copy must be at `start` for as long as the result is used.
    pub(crate) unsafe fn moved_to(&self, start: *const u8) -> Self {
        Self {
            data: start.wrapping_add(self.data as usize - self.span().start as usize),
            ..self.clone()
        }
    }

    /// Whether the array is one contiguous axis with as many elements as that shape.
    fn is_flat_form_of(&self, shape: &[usize]) -> bool {
        let count = shape.iter().try_fold(1, |count: usize, &length| count.checked_mul(length));
        count.is_some_and(|count| self.shape == [count]) && self.is_contiguous()
    }

    /// Fails unless the array can take a result of that dtype and shape, as it is or flattened.
    fn check_result(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        let Self { name, dtype: has, shape: given, .. } = self;
        ensure!(*has == dtype, BadDtype, "{name} has dtype {has}, but the result is {dtype}");
        ensure!(
            given == shape || self.is_flat_form_of(shape),
            InvalidArgument,
            "{name} has shape {given:?}, but the result has shape {shape:?}"
        );
        Ok(())
    }

    /// The same, and unless it is contiguous.
    pub(crate) fn check_output(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        self.check_result(dtype, shape)?;
        ensure!(
            self.is_contiguous(),
            InvalidArgument,
            "{} is strided; an output must be contiguous",
            self.name
        );
        Ok(())
    }

    /// Fails if the array is in a read-only mapping, where a write would kill the process. PyTorch's
    /// tensors have no flag that says so. It costs a system call, so only one byte is tried.
    pub(crate) fn ensure_writable(&self) -> Result<()> {
        let writable = self.len() == 0 || is_writable(self.data);
        ensure!(writable, InvalidArgument, "{} is in read-only memory", self.name);
        Ok(())
    }

    /// All the bytes, if the array is contiguous and row-major.
    pub fn bytes(&self) -> Option<&'a [u8]> {
        let (axis, run) = self.contiguous_tail();
        // SAFETY: a contiguous array's elements are exactly these bytes.
        (axis == 0).then(|| unsafe { slice::from_raw_parts(self.data, run) })
    }

    /// The elements in place, if they are `T`s, contiguous and aligned.
    pub(crate) fn as_slice<T: Element>(&self) -> Option<&'a [T]> {
        bytemuck::try_cast_slice(self.bytes().filter(|_| self.dtype == T::DTYPE)?).ok()
    }

    /// The address of row 0 and the bytes from one row to the next, if each row is contiguous.
    pub(crate) fn contiguous_rows(&self) -> Option<(*const u8, isize)> {
        (self.contiguous_tail().0 <= 1).then_some((self.data, *self.strides.first()?))
    }

    /// One position of the first axis, as an array of the other axes. Panics past the end.
    pub(crate) fn row(&self, row: usize) -> Self {
        assert!(row < self.shape[0]);
        Self {
            data: self.data.wrapping_offset(row as isize * self.strides[0]),
            shape: self.shape[1..].to_vec(),
            strides: self.strides[1..].to_vec(),
            ..self.clone()
        }
    }

    /// Copies a range of the first axis to `out`, row-major. An array with no axes is one row.
    pub(crate) fn copy_rows(&self, rows: Range<usize>, out: &mut [u8]) {
        let row_bytes = self.shape.iter().skip(1).product::<usize>() * self.dtype.size();
        assert!(rows.end <= *self.shape.first().unwrap_or(&1));
        assert_eq!(out.len(), rows.len() * row_bytes);
        if let Some(bytes) = self.bytes() {
            return out.copy_from_slice(&bytes[rows.start * row_bytes..rows.end * row_bytes]);
        }
        let (tail, run) = self.contiguous_tail();
        // Going down a band of rows before moving along it reads a transposed array by whole
        // cache lines.
        const BAND: usize = 64;
        for (first, band) in rows.step_by(BAND).zip(out.chunks_mut(BAND * row_bytes)) {
            for piece in 0..row_bytes / run {
                let mut rest = piece;
                let mut offset = first as isize * self.strides[0];
                for axis in (1..tail).rev() {
                    offset += (rest % self.shape[axis]) as isize * self.strides[axis];
                    rest /= self.shape[axis];
                }
                for (i, row) in band.chunks_exact_mut(row_bytes).enumerate() {
                    let from = self.data.wrapping_offset(offset + i as isize * self.strides[0]);
                    // SAFETY: `from` is where an index within the shape leads, and `run` bytes
                    // of elements follow it.
                    let from = unsafe { slice::from_raw_parts(from, run) };
                    copy_short(from, &mut row[piece * run..][..run]);
                }
            }
        }
    }
}

/// Has the kernel add 0 to the byte's word, atomically. That changes nothing, or gives `EFAULT`.
///
/// `rustix` has this call only for a reference, which a word that may reach past the array is not.
fn is_writable(byte: *const u8) -> bool {
    let word = byte.wrapping_sub(byte as usize % size_of::<u32>());
    let no_waiters = 0u32;
    let command = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0x7ff);
    // SAFETY: the kernel checks both addresses, and leaves their values as they are.
    let status =
        unsafe { libc::syscall(libc::SYS_futex, &no_waiters, command, 0, 0usize, word, add_zero) };
    status >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// `copy_from_slice`, without a call for the size of one element.
#[inline(always)]
fn copy_short(from: &[u8], to: &mut [u8]) {
    match from.len() {
        1 => to[0] = from[0],
        2 => to[..2].copy_from_slice(from),
        4 => to[..4].copy_from_slice(from),
        8 => to[..8].copy_from_slice(from),
        _ => to.copy_from_slice(from),
    }
}

/// A view of an array in host memory that a call fills.
///
/// A mutable slice, vector or array of [`Element`]s converts to one. An output may have the shape
/// of its result, or one axis with as many elements, so it needs no reshaping.
///
/// ```
/// use rowfeed::{ArrayMut, DType, Tensor};
///
/// let flags = Tensor::new(&[true, false, true])?;
/// let mut bytes = [0u8; 2];
/// flags.gather(&[1, 2], ArrayMut::from_bytes(&mut bytes, DType::Bool, &[2])?)?;
/// assert_eq!(bytes, [0, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ArrayMut<'a>(Array<'a>);

impl<'a> ArrayMut<'a> {
    /// # Safety
    /// The array's elements must be writable, and not otherwise in use, for `'a`.
    pub(crate) unsafe fn new(array: Array<'a>) -> Self {
        Self(array)
    }

    /// A row-major array over `values`.
    pub(crate) fn from_slice<T: Element>(
        name: &'static str,
        values: &'a mut [T],
        shape: &[usize],
    ) -> Self {
        let data = values.as_mut_ptr().cast_const().cast();
        Self(Array { data, ..Array::from_slice(name, values, shape) })
    }

    pub(crate) fn reborrow(&mut self) -> ArrayMut<'_> {
        ArrayMut(self.0.clone())
    }

    pub(crate) fn span(&self) -> Range<*const u8> {
        self.0.span()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The length of an array that must have one axis.
    pub(crate) fn vector_len(&self) -> Result<usize> {
        self.0.vector_len()
    }

    pub(crate) fn name(&self) -> &'static str {
        self.0.name
    }

    /// The bytes to fill, after a check that the array is contiguous and is what the call makes.
    pub(crate) fn into_bytes(self, dtype: DType, shape: &[usize]) -> Result<&'a mut [u8]> {
        self.0.check_output(dtype, shape)?;
        let bytes = self.0.len() * dtype.size();
        // SAFETY: these bytes are the array's elements, which `new` was promised are writable.
        Ok(unsafe { slice::from_raw_parts_mut(self.0.data.cast_mut(), bytes) })
    }

    /// [`Self::into_bytes`] as elements.
    pub(crate) fn into_slice<T: Element>(self, shape: &[usize]) -> Result<&'a mut [T]> {
        let name = self.0.name;
        bytemuck::try_cast_slice_mut(self.into_bytes(T::DTYPE, shape)?)
            .map_err(|_| error!(InvalidArgument, "{name} is not aligned for {}", T::DTYPE))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_strides_copy_as_a_plain_loop_reads(
            shape in (0usize..150, 0usize..4, 0usize..5),
            steps in prop::array::uniform3(prop::sample::select(vec![-20isize, -1, 0, 1, 2, 4, 12])),
        ) {
            let memory: Vec<u16> = (0..8000).collect();
            let shape = [shape.0, shape.1, shape.2];
            let mut expected = Vec::new();
            for i in 0..shape[0] as isize {
                for j in 0..shape[1] as isize {
                    for k in 0..shape[2] as isize {
                        expected.push((4000 + i * steps[0] + j * steps[1] + k * steps[2]) as u16);
                    }
                }
            }
            let middle = memory.as_ptr().wrapping_add(4000);
            let strides = steps.map(|s| s * 2);
            // SAFETY: no index strays 4000 elements from the middle.
            let array = unsafe {
                Array::new("rows", middle.cast(), DType::U16, shape.into(), Some(strides.into()))
            };
            let mut copy = vec![0u16; expected.len()];
            let array = array.unwrap();
            let rows = array.shape().first().copied().unwrap_or(1);
            array.copy_rows(0..rows, bytemuck::cast_slice_mut(&mut copy));
            prop_assert_eq!(copy, expected);
        }
    }

    #[test]
    fn read_only_memory_is_told_from_writable_memory() {
        static CONSTANT: [u8; 3] = [1, 2, 3];
        let error = Array::from_slice("out", &CONSTANT, &[3]).ensure_writable().unwrap_err();
        assert_eq!(error.message, "out is in read-only memory");
        let on_heap = CONSTANT.to_vec();
        Array::from_slice("out", &on_heap[1..], &[2]).ensure_writable().unwrap();
        assert_eq!(on_heap, CONSTANT);
    }

    #[test]
    fn a_shape_that_overflows_is_refused_even_if_it_is_empty() {
        assert!(byte_size(DType::F32, &[0, 1 << 40, 1 << 40]).is_err());
        assert_eq!(byte_size(DType::F32, &[1 << 33, 3]).unwrap(), 12 << 33);
    }
}
