//! Saves a fit's state, and gives it back only to the same fit. Rank 0 alone touches the file.
//!
//! A file is a [`Frame`] around a [`CheckpointHeader`] in postcard's format and the arrays of `f32`.

use std::fmt::Debug;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::frame::{Flaw, Frame};
use super::input;
use super::rows::RankRows;
use crate::comm::Communicator;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::host::atomic_file::AtomicFile;
use crate::host::mapped_file::MappedFile;
use crate::host::{memory, parallel};
use crate::random::mix;

const FRAME: Frame = Frame { magic: b"rowfeed k-means\n", version: 1 };

#[derive(Serialize, Deserialize)]
struct CheckpointHeader {
    /// The name and value of everything that decides the result.
    settings: Vec<(String, String)>,
    state: Vec<u8>,
    /// The number of values in each array.
    arrays: Vec<usize>,
}

/// Every method is collective.
pub(super) struct Checkpoint<'a> {
    path: &'a Path,
    comm: &'a dyn Communicator,
    dim: usize,
    settings: Vec<(String, String)>,
}

impl<'a> Checkpoint<'a> {
    /// Reads every row once.
    pub(super) fn new(
        path: &'a Path,
        rows: &RankRows,
        options: &[(&str, &dyn Debug)],
        comm: &'a dyn Communicator,
    ) -> Result<Self> {
        let [values, weights] = comm.share(fingerprints(rows))?.into_iter().fold([0; 2], add);
        let data: [(&str, &dyn Debug); 4] = [
            ("the number of rows", &rows.total),
            ("the number of columns", &rows.dim),
            ("the fingerprint of the rows", &format_args!("{values:016x}")),
            ("the fingerprint of the weights", &format_args!("{weights:016x}")),
        ];
        let text = |(name, value): &(&str, &dyn Debug)| (name.to_string(), format!("{value:?}"));
        let settings = data.iter().chain(options).map(text).collect();
        Ok(Self { path, comm, dim: rows.dim, settings })
    }

    pub(super) fn save(&self, state: &impl Serialize, arrays: &[&[f32]]) -> Result<()> {
        self.comm.agree(if self.comm.rank() == 0 { self.write(state, arrays) } else { Ok(()) })
    }

    fn write(&self, state: &impl Serialize, arrays: &[&[f32]]) -> Result<()> {
        let failed = |cause| error!(Internal, "cannot encode a checkpoint: {cause}");
        let header = postcard::to_allocvec(&CheckpointHeader {
            settings: self.settings.clone(),
            state: postcard::to_allocvec(state).map_err(failed)?,
            arrays: arrays.iter().map(|array| array.len()).collect(),
        });
        let header = header.map_err(failed)?;
        let mut parts = vec![&header[..]];
        parts.extend(arrays.iter().map(|array| bytemuck::cast_slice::<f32, u8>(array)));
        // Centroids can be rows, and we do not know who is to read the result.
        let mut file = AtomicFile::create_private(self.path, FRAME.size(&parts) as u64)?;
        FRAME.write(&parts, &mut |piece| file.write(piece))?;
        file.commit()
    }

    /// What was saved, if anything. `restore` moves the arrays into the state, or finds that they
    /// do not fit it.
    pub(super) fn load<T: DeserializeOwned>(
        &self,
        restore: impl FnOnce(&mut T, &mut SavedArrays) -> Option<()>,
    ) -> Result<Option<T>> {
        let comm = self.comm;
        let mut arrays = Vec::new();
        let header = if comm.rank() == 0 { self.read(&mut arrays) } else { Ok(None) };
        let Some(header) = comm.share(header)?.swap_remove(0) else { return Ok(None) };
        let zeros = header.arrays[arrays.len()..].iter();
        let zeros = zeros.map(|&len| memory::zeroed(len, "the centroids"));
        arrays.extend(comm.agree(zeros.collect::<Result<Vec<_>>>())?);
        for array in &mut arrays {
            comm.merge(array)?;
        }
        let sound = arrays.iter().all(|array| input::first_refused(array, self.dim).is_none());
        let mut arrays = SavedArrays(arrays.into_iter());
        let state = postcard::from_bytes(&header.state).ok().filter(|_| sound);
        let state = state.and_then(|mut state| restore(&mut state, &mut arrays).map(|()| state));
        state.map(Some).ok_or_else(|| self.damaged("its parts do not fit together"))
    }

    fn read(&self, arrays: &mut Vec<Vec<f32>>) -> Result<Option<CheckpointHeader>> {
        let file = match MappedFile::open(self.path) {
            // A place that cannot be written should not cost an iteration to find out.
            Err(Error { kind: ErrorKind::NotFound, .. }) => {
                return AtomicFile::create_private(self.path, 0).map(|_| None);
            }
            file => file?,
        };
        let body = FRAME.open(file.bytes())?.map_err(|flaw| self.refusal(flaw))?;
        let (header, mut rest) = postcard::take_from_bytes::<CheckpointHeader>(body)
            .map_err(|_| self.damaged("its header cannot be read"))?;
        self.compare(&header.settings)?;
        for &len in &header.arrays {
            let bytes = rest.split_off(..len.saturating_mul(size_of::<f32>()));
            let bytes = bytes.ok_or_else(|| self.refusal(Flaw::CUT_SHORT))?;
            let values = bytes.as_chunks().0.iter().map(|value| f32::from_le_bytes(*value));
            arrays.push(memory::collect(values, "the centroids")?);
        }
        Ok(Some(header))
    }

    fn compare(&self, saved: &[(String, String)]) -> Result<()> {
        let differs = |(name, now): &(String, String)| {
            let then = saved.iter().find(|setting| setting.0 == *name).map_or("none", |s| &s.1);
            (then != now).then(|| format!("{name} was {then} and is now {now}"))
        };
        let differences: Vec<_> = self.settings.iter().filter_map(differs).collect();
        ensure!(
            differences.is_empty(),
            InvalidArgument,
            "the checkpoint {} is of another fit: {}; delete it, or choose another path",
            self.path.display(),
            differences.join(", ")
        );
        Ok(())
    }

    fn damaged(&self, how: &'static str) -> Error {
        self.refusal(Flaw::Damaged(how))
    }

    fn refusal(&self, flaw: Flaw) -> Error {
        let path = self.path.display();
        match flaw {
            Flaw::OtherKind => error!(
                BadFormat,
                "{path} is not a k-means checkpoint; delete it, or choose another path"
            ),
            Flaw::OtherVersion(version) => error!(
                BadFormat,
                "the checkpoint {path} has version {version}, but this rowfeed reads {}; upgrade it",
                FRAME.version
            ),
            Flaw::Damaged(how) => error!(
                BadFormat,
                "the checkpoint {path} is damaged: {how}; delete it to start afresh"
            ),
        }
    }
}

/// The arrays of a checkpoint, in the order in which they were saved.
pub(super) struct SavedArrays(std::vec::IntoIter<Vec<f32>>);

impl SavedArrays {
    /// The next, if it has `len` values.
    pub(super) fn take(&mut self, len: usize) -> Option<Vec<f32>> {
        self.0.next().filter(|array| array.len() == len)
    }
}

fn add(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0].wrapping_add(b[0]), a[1].wrapping_add(b[1])]
}

/// Of this rank's values and of its weights. Each row's part depends on its global number, and
/// parts are added, so the total depends on the order of the rows but not on who holds them.
fn fingerprints(rows: &RankRows) -> Result<[u64; 2]> {
    let start = || Ok(([0; 2], rows.buffer()?));
    let blocks = parallel::ranges(rows.len, rows.block_rows());
    let parts = parallel::fold(blocks, start, |(sums, buffer), range| {
        let values = rows.block(range.clone(), buffer)?;
        for (i, row) in range.zip(values.chunks(rows.dim)) {
            let place = mix((rows.first + i + 1) as u64);
            let weight = rows.scale.undo_within_f32(rows.weight(i).into()) as f32;
            let row = [crc32fast::hash(bytemuck::cast_slice(row)), weight.to_bits()];
            *sums = add(*sums, row.map(|word| mix(place ^ u64::from(word))));
        }
        Ok(())
    })?;
    Ok(parts.into_iter().map(|part| part.0).fold([0; 2], add))
}
