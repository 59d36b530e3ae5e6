//! The element types of arrays and tables. One list gives each its DLPack code, its size and its
//! NumPy name.

use std::fmt;

use self::sealed::Sealed;
use crate::error::{Result, error};

/// The type of an array's or a table's elements. It is displayed by its NumPy name.
///
/// ```
/// use rowfeed::DType;
///
/// assert_eq!(DType::BF16.size(), 2);
/// assert_eq!(DType::BF16.to_string(), "bfloat16");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// `bool`
    Bool,
    /// `int8`
    I8,
    /// `int16`
    I16,
    /// `int32`
    I32,
    /// `int64`
    I64,
    /// `uint8`
    U8,
    /// `uint16`
    U16,
    /// `uint32`
    U32,
    /// `uint64`
    U64,
    /// `float8_e4m3fn`
    F8E4M3,
    /// `float8_e4m3fnuz`
    F8E4M3Fnuz,
    /// `float8_e5m2`
    F8E5M2,
    /// `float8_e5m2fnuz`
    F8E5M2Fnuz,
    /// `float8_e8m0fnu`
    F8E8M0,
    /// `float16`
    F16,
    /// `bfloat16`
    BF16,
    /// `float32`
    F32,
    /// `float64`
    F64,
    /// `complex64`
    C64,
    /// `complex128`
    C128,
}

/// Each type with its DLPack code, its bits and its NumPy name, in the order of the enum.
const TYPES: [(DType, u8, u8, &str); 20] = [
    (DType::Bool, 6, 8, "bool"),
    (DType::I8, 0, 8, "int8"),
    (DType::I16, 0, 16, "int16"),
    (DType::I32, 0, 32, "int32"),
    (DType::I64, 0, 64, "int64"),
    (DType::U8, 1, 8, "uint8"),
    (DType::U16, 1, 16, "uint16"),
    (DType::U32, 1, 32, "uint32"),
    (DType::U64, 1, 64, "uint64"),
    (DType::F8E4M3, 10, 8, "float8_e4m3fn"),
    (DType::F8E4M3Fnuz, 11, 8, "float8_e4m3fnuz"),
    (DType::F8E5M2, 12, 8, "float8_e5m2"),
    (DType::F8E5M2Fnuz, 13, 8, "float8_e5m2fnuz"),
    (DType::F8E8M0, 14, 8, "float8_e8m0fnu"),
    (DType::F16, 2, 16, "float16"),
    (DType::BF16, 4, 16, "bfloat16"),
    (DType::F32, 2, 32, "float32"),
    (DType::F64, 2, 64, "float64"),
    (DType::C64, 5, 64, "complex64"),
    (DType::C128, 5, 128, "complex128"),
];

impl DType {
    pub(crate) fn from_dlpack(code: u8, bits: u8) -> Result<Self> {
        let found = TYPES.iter().find(|entry| (entry.1, entry.2) == (code, bits));
        found.map(|entry| entry.0).ok_or_else(|| {
            error!(BadDtype, "dtype code {code} with {bits} bits is not a supported type")
        })
    }

    /// The DLPack code and the number of bits.
    pub(crate) fn to_dlpack(self) -> (u8, u8) {
        let (_, code, bits, _) = TYPES[self as usize];
        (code, bits)
    }

    pub(crate) fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        usize::from(self.to_dlpack().1 / 8)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(TYPES[*self as usize].3)
    }
}

/// A Rust type that is the element of an array: an integer, `f32`, `f64`, or one of the `half`
/// crate's floats.
///
/// ```
/// use rowfeed::{DType, Element};
///
/// assert_eq!(f32::DTYPE, DType::F32);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Element: bytemuck::Pod + Send + Sync + Sealed {
    /// The dtype of an array of this type.
    const DTYPE: DType;
}

mod sealed {
    /// No other crate can implement it. Arrays rely on an element having the size of its dtype.
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {
        $(impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl Sealed for $type {})+
    };
}

elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32);
elements!(u64 => U64, half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_follows_the_enum_and_has_no_code_twice() {
        for (position, &(dtype, code, bits, _)) in TYPES.iter().enumerate() {
            assert_eq!(dtype as usize, position);
            assert_eq!(DType::from_dlpack(code, bits).unwrap(), dtype);
        }
    }
}
