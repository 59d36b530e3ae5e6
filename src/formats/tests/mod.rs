//! Files that the tests write byte by byte. Those that NumPy, PyTorch and safetensors write are
//! tested from Python.

mod extents;
mod files;
mod folders;
mod saves;
mod writer;

use crate::array::Array;
use crate::table::{Form, Table, Tensor};

/// A .npy file of version 1 with this header and no values.
fn npy_with(header: &str) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat()
}

/// `descr` and `shape` are Python literals.
fn npy(descr: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n");
    [&npy_with(&header), values].concat()
}

/// A .npy file of rows of two `f32`.
fn npy_f32(values: &[f32]) -> Vec<u8> {
    npy("'<f4'", &format!("({}, 2)", values.len() / 2), bytemuck::cast_slice(values))
}

/// A tensor of rows of two `f32`.
fn tensor_f32(values: &[f32]) -> Tensor {
    Tensor::copy(&Array::from_slice("rows", values, &[values.len() / 2, 2])).unwrap()
}

fn all_bytes(table: &Table) -> Vec<u8> {
    let mut bytes = vec![0; table.len() * table.row_bytes()];
    table.read(&Vec::from_iter(0..table.len() as i64), Form::Decoded, &mut bytes).unwrap();
    bytes
}

fn all_f32(table: &Table) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&all_bytes(table))
}
