//! The data plane of a training job: one table of rows over GPU memory, host memory, files and
//! machines, with exact k-means, vector indexes, graph sampling and distributed samplers.
//!
//! ```
//! use rowfeed::{GroupOptions, Loader, LoaderOptions, Sampler, SamplerOptions, Stream, Tensor};
//!
//! let rows = Tensor::from_owner(vec![0.5f32; 1000 * 64], &[1000, 64])?;
//! let options = SamplerOptions::new(50, 1, 0)?;
//! let sampler = Sampler::group_of_count(1000, GroupOptions::default(), options)?;
//! let mut loader = Loader::from_sampler(sampler, LoaderOptions::default())?;
//! loader.add(&rows)?;
//! while let Some(batches) = loader.next(Stream::default())? {
//!     assert_eq!(batches[0].values::<f32>()?.len(), 50 * 64);
//! }
//! # Ok::<(), rowfeed::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Hold rows and look them up | [`Tensor`], [`Store`], and their common [`Table`] |
//! | Feed a training loop | [`Sampler`], [`SequenceSampler`], [`Loader`] |
//! | Cluster rows, and drop near-duplicates | [`KMeans`], [`Assigner`], [`Duplicates`] |
//! | Build and search a vector index | [`Index`], [`IndexBuilder`] |
//! | Sample a graph's neighbourhoods | [`Graph`] |
//! | Spread a job over ranks | [`Comm`], [`Partitioned`] |
//!
//! Each handle of the C library is one type here, with the same verbs: `rowfeed_store_save` is
//! [`Store::save`]. Slices and vectors pass as arrays; see [`Array`] and [`ArrayMut`]. A struct of
//! options may gain fields, so start from its default and set those that you need.

// The C ABI, from which `include/rowfeed.h` is generated.
#[doc(hidden)]
#[allow(unsafe_code, rustdoc::all)]
pub mod capi;

#[cfg(test)]
#[cfg_attr(fuzzing, allow(unsafe_code))]
mod fuzz;

mod loader;

mod cluster;
mod diagnosis;
mod graph;
mod index;
mod partitioned;
mod sampler;

#[allow(unsafe_code)]
mod distance;

mod fetch;
mod formats;
mod table;

#[allow(unsafe_code)]
mod comm;

#[allow(unsafe_code)]
mod cuda;

#[allow(unsafe_code)]
mod simd;

#[allow(unsafe_code)]
mod host;

#[allow(unsafe_code)]
mod array;

mod dtype;

mod error;

mod random;

pub use self::array::{Array, ArrayMut};
pub use self::cluster::duplicates::{
    Duplicates, DuplicatesOptions, DuplicatesProgress, DuplicatesStage,
};
pub use self::cluster::{
    AssignOutputs, Assigner, AssignerOptions, Ending, Init, KMeans, KMeansOptions,
    KMeansSaveOptions, KMeansStats,
};
pub use self::comm::{Collectives, Comm, CommStats};
pub use self::cuda::Stream;
pub use self::cuda::array::{DeviceArray, Input, Output};
pub use self::distance::Metric;
pub use self::dtype::{DType, Element};
pub use self::error::{Error, ErrorKind, Result};
pub use self::fetch::{Fetch, FetchQueue};
pub use self::formats::{RawExtent, TableWriter};
pub use self::graph::{
    EdgeArrays, EdgeType, Graph, GraphEdges, GraphNodes, GraphSample, GraphSampleOptions, NodeType,
    SampledEdges, SampledNodes,
};
pub use self::host::log::next_log_message;
pub use self::host::parallel::{limit_threads, set_threads, threads};
pub use self::index::build::{BuildStage, IndexBuilder, IndexBuilderOptions};
pub use self::index::{Index, IndexInfo, SearchOptions};
pub use self::loader::{Batch, Loader, LoaderOptions, LoaderTable, LookUpBy};
pub use self::partitioned::{
    Book, ExchangeLookup, Partitioned, PartitionedOptions, PartitionedStats, PartitionedTable,
    SplitTable,
};
pub use self::sampler::{
    GroupOptions, MixtureOptions, Order, Place, SampledBatch, Sampler, SamplerOptions,
    SequenceOptions, SequenceSampler, TokenOptions, WeightedOptions,
};
pub use self::table::{
    GatherOptions, Storage, Store, StoreOptions, StoreStats, Strings, Table, Tensor, TensorBuilder,
    Tiers,
};

/// The example on the manual's Rust page is a doc test too.
#[cfg(doctest)]
#[doc = include_str!("../docs/topics/rust.md")]
struct ManualPage;
