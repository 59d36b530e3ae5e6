//! The C ABI: one module for each kind of handle. Doc comments here become `include/rowfeed.h`.
//!
//! Every export is a thin shim over safe Rust inside [`guard::guard`]. Each has the same safety
//! contract: its pointers are NULL or are what the header says. A shim only hands them to the
//! functions of [`ptr`], [`handle`], [`sized`] and [`array`], which do all the casting.

#![allow(non_camel_case_types, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)]

mod guard;
mod handle;
mod kept;
mod ptr;
mod sized;
mod table;
mod thread_text;

pub mod status;

pub mod array;

pub mod strings;

pub mod gather_options;

pub mod library;

pub mod system;

pub mod gpu;

pub mod tensor;

pub mod files;

pub mod builder;

pub mod buffer;

pub mod store;

pub mod store_ids;

pub mod writer;

pub mod ipc;

pub mod serial;

pub mod comm;

pub mod comm_nccl;
pub mod comm_root;

pub mod book;

pub mod partitioned;

pub mod fetch;

pub mod fetch_queue;

pub mod split;

pub mod assigner;

pub mod kmeans;

pub mod kmeans_result;

pub mod duplicates;

pub mod index;

pub mod index_builder;

pub mod index_add;

pub mod graph;

pub mod graph_sample;

pub mod sampler;

pub mod group_sampler;

pub mod stream_samplers;

pub mod sequence_sampler;

pub mod loader;

pub mod batch;

pub mod retain;
