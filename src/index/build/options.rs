//! What the caller chooses for a build, and the checks of it. Each call makes its [`BuildContext`]
//! from these options.

use std::sync::Arc;

use super::context::BuildContext;
use super::stage::BuildProgress;
use super::work_folder::WorkFolder;
use crate::cluster;
use crate::comm::{Alone, Comm, Communicator};
use crate::distance::Metric;
use crate::error::{Result, ensure};
use crate::simd::InstructionSet;

const MAX_BLOCK_ROWS: usize = 1 << 24;

/// The options of an index build.
///
/// ```
/// use rowfeed::{Index, IndexBuilderOptions, Metric, Tensor};
///
/// let mut options = IndexBuilderOptions::default();
/// options.metric = Metric::Cosine;
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("rows.index");
/// let rows = Tensor::from_owner(vec![1.0f32; 8], &[4, 2])?;
/// Index::build(&rows, None, "SQfp16", &path, None, &options)?;
/// assert_eq!(Index::open(&path)?.info().metric, Metric::Cosine);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub struct IndexBuilderOptions {
    /// How the index compares a query with a row. The default is the Euclidean distance.
    pub metric: Metric,
    /// Decides every random choice. The default is 1234.
    pub seed: u64,
    /// The rows that are encoded between two checkpoints. 0, the default, chooses by their size.
    pub block_rows: i64,
    /// GPU ordinals, or -1 for the CPU. By default the work is done where the rows are.
    pub devices: Vec<i32>,
    pub(crate) comm: Arc<dyn Communicator>,
    /// Hears of a stage, how much of it is done, and of how much. It returns whether to go on.
    pub progress: Box<BuildProgress>,
}

impl Default for IndexBuilderOptions {
    fn default() -> Self {
        Self {
            metric: Metric::L2,
            seed: cluster::KMeansOptions::DEFAULT.seed,
            block_rows: 0,
            devices: Vec::new(),
            comm: Arc::new(Alone),
            progress: Box::new(|_, _, _| true),
        }
    }
}

impl IndexBuilderOptions {
    /// Shares the build between the ranks of `comm`, each of which passes all the rows.
    pub fn with_comm(self, comm: &Comm) -> Self {
        Self { comm: comm.communicator(), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let rows = self.block_rows;
        ensure!(
            (0..=MAX_BLOCK_ROWS as i64).contains(&rows),
            InvalidArgument,
            "block_rows is {rows}, but must be from 1 to {MAX_BLOCK_ROWS}, or 0 for the default"
        );
        cluster::named_gpus(&self.devices).map(drop)
    }

    /// Collective.
    pub(super) fn context(&self, folder: WorkFolder) -> Result<BuildContext<'_>> {
        let comm = &*self.comm;
        let progress = &*self.progress;
        let set = comm.agree(InstructionSet::chosen())?;
        Ok(BuildContext { comm, set, devices: &self.devices, progress, folder })
    }
}
