//! Trains and fills an index on all ranks, and resumes after being killed.
//!
//! Each step saves its result in a work folder. A rerun makes the same calls, and each call finds
//! its finished work there. The file depends on the rows, the ids, the spec, the metric and the
//! seed. It never depends on threads, ranks, devices, blocks or interruptions.
//!
//! The calls:
//!
//! - `builder`: the calls themselves, and `options`: what the caller chooses.
//! - `state`: what the calls have done so far, and the steps of each.
//! - `context`: what those steps share, and `stage`: their names.
//! - `input`: checks and reads the caller's rows and ids, of which `fingerprint` takes a checksum.
//! - `transform`: scales and rotates rows as they are read.
//!
//! Training:
//!
//! - `train`: the centroids, their graph and the quantiser.
//! - `opq`: the rotation, with `subspace_kmeans` and `polar`.
//! - `nprobe`: chooses how many lists a search visits by default.
//!
//! Adding:
//!
//! - `add`: cuts the rows of a `source` into blocks, which ranks take in turn.
//! - `encode`: gives a block's rows their lists and, with `codebook_search`, their codes.
//! - `sorted_run`: the file in which a block is saved.
//! - `spot_check` and `used_ids`: refuse a callback that has changed, and ids that would clash.
//!
//! Writing:
//!
//! - `merge`: merges the blocks, and the `base_index` if the build extends one, list by list.
//! - `index_writer`: lays the lists out as a Faiss file, at the `output_path`.
//!
//! The work folder:
//!
//! - `work_folder`: its lock, and saving and loading its files.
//! - `record`: the frame around each file. `manifest` and `model_file` are two kinds of contents.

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
mod transform;
mod used_ids;
mod work_folder;

pub use self::builder::IndexBuilder;
pub(crate) use self::builder::{add_to_index, build};
pub use self::options::IndexBuilderOptions;
pub(crate) use self::source::BlockRequest;
pub use self::stage::BuildStage;
