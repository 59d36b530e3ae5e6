//! A model as an index file without rows, which is how the work folder holds one.

use super::context::BuildContext;
use super::record::{self, RecordKey, WriteContents};
use crate::error::{Error, ErrorKind, Result};
use crate::host::memory;
use crate::index::faiss;
use crate::index::model::{Ivf, Model};

fn as_file<T>(model: &Model, with: impl FnOnce(WriteContents) -> Result<T>) -> Result<T> {
    let lengths = memory::zeroed(model.ivf.as_ref().map_or(1, Ivf::lists), "the lists' lengths")?;
    with(&|out| faiss::write_head(out, model, &lengths, None))
}

/// The model, with a key that stands for it.
pub(super) fn keyed(model: Model) -> Result<(Model, RecordKey)> {
    let key = RecordKey::default().with(as_file(&model, record::checksum)?);
    Ok((model, key))
}

/// Collective.
pub(super) fn save(
    context: &BuildContext,
    name: &str,
    key: RecordKey,
    model: &Model,
) -> Result<()> {
    context.comm.agree(as_file(model, |contents| context.folder.save(name, key, contents)))
}

/// Collective. The saved model, if every rank finds it.
pub(super) fn load(context: &BuildContext, name: &str, key: RecordKey) -> Result<Option<Model>> {
    let read = |bytes: &[u8]| match faiss::read(bytes) {
        Err(Error { kind: ErrorKind::BadFormat, .. }) => None,
        other => Some(other.map(|(model, _)| model)),
    };
    let loaded = context.folder.load(name, key, read).and_then(Option::transpose);
    let model = context.comm.agree(loaded)?;
    let everywhere = !context.comm.share(Ok(model.is_some()))?.contains(&false);
    Ok(model.filter(|_| everywhere))
}
