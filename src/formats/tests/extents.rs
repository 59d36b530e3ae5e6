//! Rows that a caller has found in a file.

use super::{all_bytes, npy_f32};
use crate::dtype::DType;
use crate::error::{ErrorKind, Result};
use crate::formats::raw::RawExtent;
use crate::fuzz::{TempFolder, assert_fails};
use crate::table::Tensor;

/// Rows of two bytes.
fn open(file: &[u8], extents: &[(i64, Option<i64>, i64)]) -> Result<Tensor> {
    let raw = |&(offset, rows, stride)| RawExtent { offset, rows, stride };
    let extents = Vec::from_iter(extents.iter().map(raw));
    Tensor::open_extents(TempFolder::new().put("dump", file), DType::U8, &[2], &extents)
}

#[test]
fn extents_are_read_in_their_order_and_with_their_strides() {
    let file = Vec::from_iter(0..20);
    let tensor = open(&file, &[(10, Some(2), 0), (3, Some(0), 0), (0, Some(2), 5), (15, None, 3)]);
    assert_eq!(all_bytes(&tensor.unwrap()), [10, 11, 12, 13, 0, 1, 5, 6, 15, 16, 18, 19]);
}

#[test]
fn an_extent_must_fit_its_file() {
    let file = [0; 9];
    assert_fails(open(&file, &[(0, None, 0)]), ErrorKind::BadFormat, &["1 are left over"]);
    assert_fails(open(&file, &[(-1, None, 0)]), ErrorKind::InvalidArgument, &["offset is -1"]);
    assert_fails(open(&file, &[(0, Some(2), 1)]), ErrorKind::InvalidArgument, &["stride is 1"]);
    assert_fails(open(&file, &[(0, Some(-2), 0)]), ErrorKind::InvalidArgument, &["-2 rows"]);
    for rows in [5, i64::MAX] {
        assert!(open(&file, &[(0, Some(rows), 0)]).is_err());
    }
    assert!(open(&file, &[(0, Some(3), i64::MAX)]).is_err());
}

#[test]
fn the_header_of_a_npy_file_is_not_taken_for_rows() {
    assert_fails(
        open(&npy_f32(&[1.0, 2.0]), &[(0, None, 0)]),
        ErrorKind::BadFormat,
        &["a .npy file"],
    );
}
