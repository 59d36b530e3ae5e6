//! Trains and fills an index on all ranks, and goes on after being killed.
//!
//! A builder holds only what its own calls have done. A rerun makes the same calls, and each finds
//! its finished work in the folder. The file depends on the rows, the ids, the spec, the metric and
//! the seed: never on threads, ranks, devices, blocks or interruptions.

mod add;
mod base_index;
mod builder;
mod codebook_search;
mod context;
mod encode;
mod fingerprint;
mod index_writer;
mod input;
mod manifest;
mod merge;
mod model_file;
mod nprobe;
mod opq;
mod options;
mod output_path;
mod polar;
mod record;
mod sorted_run;
mod source;
mod spot_check;
mod stage;
mod state;
mod subspace_kmeans;
mod train;
mod used_ids;
mod work_folder;

pub(crate) use self::builder::{IndexBuilder, build};
pub(crate) use self::options::Options;
pub(crate) use self::source::{AddSource, BlockRequest};
pub(crate) use self::stage::BuildStage;
