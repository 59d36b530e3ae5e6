//! The existing index file that a build extends.
//!
//! A build may replace that very file. It first leaves a *receipt* in the work folder, which names
//! the new file's fingerprint and counts the adds in it, so that a rerun makes none of them twice.

use std::path::Path;

use super::fingerprint::Fingerprint;
use super::record::RecordKey;
use super::work_folder::WorkFolder;
use crate::error::Result;
use crate::host::mapped_file::{FileIdentity, MappedFile};
use crate::index::faiss::{self, InvertedList, InvertedLists};
use crate::index::model::Model;

/// Its rows stay in the file, which stays mapped even if the new index takes its name.
pub(super) struct BaseIndex {
    file: MappedFile,
    pub(super) lists: InvertedLists,
    /// How many of the build's own adds it holds.
    pub(super) adds: usize,
}

impl BaseIndex {
    pub(super) fn open(path: &Path) -> Result<(Model, Self)> {
        let (file, model, lists) = faiss::open(path)?;
        Ok((model, Self { file, lists, adds: 0 }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(super) fn identity(&self) -> FileIdentity {
        self.file.identity
    }

    pub(super) fn ensure_unchanged(&self) -> Result<()> {
        self.file.ensure_unchanged()
    }

    /// The ids of its id map, if it has one.
    pub(super) fn id_map(&self) -> &[u8] {
        self.lists.id_map(self.bytes())
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.file.bytes()
    }

    pub(super) fn list(&self, list: usize) -> InvertedList<'_> {
        self.lists.get(self.bytes(), list)
    }
}

pub(super) struct Receipt {
    /// Of the build's settings.
    pub(super) key: RecordKey,
    pub(super) adds: usize,
}

impl Receipt {
    fn name(file: Fingerprint) -> String {
        format!("receipt-{file:?}")
    }

    pub(super) fn save(&self, folder: &WorkFolder, file: Fingerprint) -> Result<()> {
        let adds = (self.adds as u64).to_le_bytes();
        folder.save(&Self::name(file), self.key, &|out| out.write_all(&adds))
    }

    /// The adds in that file, if the build with this `key` has written it.
    pub(super) fn load(
        folder: &WorkFolder,
        key: RecordKey,
        file: Fingerprint,
    ) -> Result<Option<usize>> {
        folder.load(&Self::name(file), key, |adds| adds.try_into().ok().map(usize::from_le_bytes))
    }
}
