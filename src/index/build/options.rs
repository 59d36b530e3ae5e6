//! What the caller chooses for a build, and the checks of it. Each call makes its [`BuildContext`]
//! from these options.

use std::sync::Arc;

use super::context::BuildContext;
use super::stage::BuildProgress;
use super::work_folder::WorkFolder;
use crate::cluster;
use crate::comm::Communicator;
use crate::error::{Result, ensure};
use crate::index::cosine::IndexMetric;
use crate::simd::InstructionSet;

const MAX_BLOCK_ROWS: usize = 1 << 24;

pub(crate) struct BuildOptions {
    pub(crate) metric: IndexMetric,
    pub(crate) seed: u64,
    /// 0 for the default.
    pub(crate) block_rows: i64,
    /// GPU ordinals, or -1 for the CPU, or none for where the rows are.
    pub(crate) devices: Vec<i32>,
    pub(crate) comm: Arc<dyn Communicator>,
    pub(crate) progress: Box<BuildProgress>,
}

impl BuildOptions {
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
