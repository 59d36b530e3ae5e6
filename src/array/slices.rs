//! Views of Rust's own slices, which is how a Rust caller passes arrays in and out.

use super::{Array, ArrayMut, byte_size, row_major_strides};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};

/// What messages call an array until a call has named it after its parameter.
const UNNAMED: &str = "the array";

impl<'a> Array<'a> {
    /// A row-major array of any dtype over `bytes`, which must be exactly its size.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        ensure_size(bytes, dtype, shape)?;
        // SAFETY: the shape covers exactly the slice.
        unsafe { Self::new(UNNAMED, bytes.as_ptr(), dtype, shape.to_vec(), None) }
    }

    /// The same elements, row-major, in a shape that has as many.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let Self { name, dtype, shape: old, .. } = &self;
        let fits = self.is_contiguous() && byte_size(*dtype, shape)? == byte_size(*dtype, old)?;
        ensure!(fits, InvalidArgument, "{name} of shape {old:?} cannot take the shape {shape:?}");
        Ok(Self { strides: row_major_strides(*dtype, shape), shape: shape.to_vec(), ..self })
    }

    /// The elements in place. Fails unless they are `T`s, contiguous and aligned.
    pub fn values<T: Element>(&self) -> Result<&'a [T]> {
        let Self { name, dtype, .. } = self;
        ensure!(*dtype == T::DTYPE, BadDtype, "{name} has dtype {dtype}, not {}", T::DTYPE);
        self.as_slice().ok_or_else(|| error!(InvalidArgument, "{name} is strided or misaligned"))
    }

    /// The same array, which messages now call `name`.
    pub(crate) fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }
}

impl<'a> ArrayMut<'a> {
    /// A row-major array of any dtype over `bytes`, which must be exactly its size.
    pub fn from_bytes(bytes: &'a mut [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        ensure_size(bytes, dtype, shape)?;
        // SAFETY: the shape covers exactly the slice, which is borrowed exclusively.
        unsafe { Array::new("out", bytes.as_mut_ptr(), dtype, shape.to_vec(), None) }.map(Self)
    }

    /// The same elements, row-major, in a shape that has as many.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// The same array, which messages now call `name`.
    pub(crate) fn named(self, name: &'static str) -> Self {
        Self(self.0.named(name))
    }
}

fn ensure_size(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<()> {
    let needed = byte_size(dtype, shape)?;
    ensure!(
        bytes.len() == needed,
        InvalidArgument,
        "shape {shape:?} of {dtype} has {needed} bytes, but the slice has {}",
        bytes.len()
    );
    Ok(())
}

impl<'a> From<&Array<'a>> for Array<'a> {
    fn from(array: &Array<'a>) -> Self {
        array.clone()
    }
}

impl<'a, T: Element> From<&'a [T]> for Array<'a> {
    fn from(values: &'a [T]) -> Self {
        Self::from_slice(UNNAMED, values, &[values.len()])
    }
}

impl<'a> From<&'a [bool]> for Array<'a> {
    fn from(values: &'a [bool]) -> Self {
        Self { dtype: DType::Bool, ..Self::from(bytemuck::cast_slice::<bool, u8>(values)) }
    }
}

impl<'a, T> From<&'a Vec<T>> for Array<'a>
where
    &'a [T]: Into<Self>,
{
    fn from(values: &'a Vec<T>) -> Self {
        values.as_slice().into()
    }
}

impl<'a, T, const N: usize> From<&'a [T; N]> for Array<'a>
where
    &'a [T]: Into<Self>,
{
    fn from(values: &'a [T; N]) -> Self {
        values.as_slice().into()
    }
}

// There is none for `bool`: a table's bytes are copied as they are, and may be neither 0 nor 1.
impl<'a, T: Element> From<&'a mut [T]> for ArrayMut<'a> {
    fn from(values: &'a mut [T]) -> Self {
        let shape = [values.len()];
        Self::from_slice(UNNAMED, values, &shape)
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for ArrayMut<'a> {
    fn from(values: &'a mut Vec<T>) -> Self {
        values.as_mut_slice().into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for ArrayMut<'a> {
    fn from(values: &'a mut [T; N]) -> Self {
        values.as_mut_slice().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::fuzz::assert_fails;

    #[test]
    fn no_view_reaches_past_its_slice() {
        let values = [0u16; 6];
        for shape in [&[7][..], &[2, 4], &[0], &[], &[usize::MAX, 2]] {
            assert_fails(
                Array::from(&values).reshape(shape),
                ErrorKind::InvalidArgument,
                &["shape"],
            );
        }
        let short = Array::from_bytes(&[0; 7], DType::F32, &[2]);
        assert_fails(short, ErrorKind::InvalidArgument, &["has 8 bytes, but the slice has 7"]);
        assert_fails(Array::from(&values).values::<f32>(), ErrorKind::BadDtype, &["uint16"]);
    }
}
