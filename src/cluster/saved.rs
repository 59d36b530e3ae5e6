//! Saves the result of a fit, and loads it again.
//!
//! The file is a [`Frame`] around a [`ResultHeader`] in postcard's format and these arrays:
//!
//! | Array | Type | Length |
//! |---|---|---|
//! | The centroids | `f32` | `k * dim` |
//! | The labels, and then the distances | `u32`, `f32` | `labelled_rows` each, if that is set |
//! | Integer ids | `i64` | Their count |
//! | Or the offsets of string ids, and then their text | `i64`, UTF-8 | Their count + 1; the rest |
//!
//! It holds no timings, so the same fit always gives the same file.

use std::fmt::Display;
use std::path::Path;

use bytemuck::{Pod, cast_slice};
use serde::{Deserialize, Serialize};

use super::frame::{Flaw, Frame};
use super::input::{self, MAX_CENTROIDS};
use super::kmeans::KMeans;
use super::labelling::{Labelling, RowIds};
use super::lloyd::{Ending, KMeansStats};
use super::options::KMeansOptions;
use crate::array::Array;
use crate::distance::MAX_COLUMNS;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::formats;
use crate::host::atomic_file::AtomicFile;
use crate::host::mapped_file::MappedFile;
use crate::host::{interrupt, memory};
use crate::table::Strings;

const FRAME: Frame = Frame { magic: b"rowfeed clusters", version: 1 };
/// The values that are copied between looks for an interrupt.
const INTERRUPT_STEP: usize = 1 << 22;

#[derive(Serialize, Deserialize)]
struct ResultHeader {
    k: usize,
    dim: usize,
    spherical: bool,
    /// Each took 0 seconds.
    iterations: Vec<KMeansStats>,
    ending: Ending,
    labelled_rows: Option<usize>,
    ids: Option<SavedIds>,
}

/// The kind of the ids, and their count.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum SavedIds {
    Integers(usize),
    Strings(usize),
}

/// What [`KMeans::save`] writes for each of the rows that were fitted.
///
/// ```
/// use rowfeed::{KMeans, KMeansOptions, KMeansSaveOptions, Tensor};
///
/// let rows = Tensor::from_owner(vec![0.0f32, 1.0, 10.0, 11.0], &[4, 1])?;
/// let kmeans = KMeans::new(&rows, 2, &KMeansOptions::default())?;
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("clusters.kmeans");
/// kmeans.save(&path, &KMeansSaveOptions::default())?;
/// assert_eq!(KMeans::load(&path, &[])?.centroids(), kmeans.centroids());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[non_exhaustive]
pub struct KMeansSaveOptions<'a> {
    /// Integers, in place of the labels that the result holds. They need `distances`.
    pub labels: Option<Array<'a>>,
    /// One `f32` for each of `labels`.
    pub distances: Option<Array<'a>>,
    /// One integer for each label, in place of the ids that the result holds.
    pub ids: Option<Array<'a>>,
    /// The same as strings.
    pub string_ids: Option<Strings<'a>>,
    /// Whether to leave out all labels, distances and ids.
    pub omit_labels: bool,
}

impl KMeansSaveOptions<'_> {
    fn labelling(&self, k: usize) -> Result<Option<Labelling>> {
        match (&self.labels, &self.distances) {
            (Some(labels), Some(distances)) => Labelling::copy_of(labels, distances, k).map(Some),
            (None, None) => Ok(None),
            _ => Err(error!(InvalidArgument, "labels and distances are saved together; give both")),
        }
    }

    fn row_ids(&self) -> Result<Option<RowIds>> {
        match (&self.ids, self.string_ids) {
            (Some(ids), None) => RowIds::of_integers(ids).map(Some),
            (None, Some(ids)) => RowIds::of_strings(ids).map(Some),
            (None, None) => Ok(None),
            _ => Err(error!(InvalidArgument, "ids and string_ids are both set; give one of them")),
        }
    }
}

impl KMeans {
    /// Writes the result to a file, which appears whole and durable, or the old one stays.
    pub fn save(&self, path: impl AsRef<Path>, options: &KMeansSaveOptions) -> Result<()> {
        let path = path.as_ref();
        formats::ensure_no_rows_at(path, "result", |file| file.starts_with(FRAME.magic))?;
        let options = if options.omit_labels { None } else { Some(options) };
        let given_labelling = options.map_or(Ok(None), |options| options.labelling(self.k()))?;
        let given_ids = options.map_or(Ok(None), KMeansSaveOptions::row_ids)?;
        let labelling = options.and(given_labelling.as_ref().or(self.labelling.as_ref()));
        let ids = options.and(given_ids.as_ref().or(self.ids.as_ref()));
        let labelled_rows = labelling.map_or(0, |labelling| labelling.labels.len());
        if let Some(count) = ids.map(RowIds::len) {
            ensure!(
                count == labelled_rows,
                InvalidArgument,
                "there are {count} ids, but {labelled_rows} labels; give an id for each label"
            );
        }
        let header = self.header(labelling, ids)?;
        let mut parts = vec![&header[..], cast_slice(&self.centroids)];
        if let Some(Labelling { labels, distances }) = labelling {
            parts.extend([cast_slice::<_, u8>(labels), cast_slice(distances)]);
        }
        match ids {
            Some(RowIds::Integers(ids)) => parts.push(cast_slice(ids)),
            Some(RowIds::Strings { offsets, text }) => {
                parts.extend([cast_slice(offsets), &text[..]])
            }
            None => {}
        }
        let mut file = AtomicFile::create(path, FRAME.size(&parts) as u64)?;
        FRAME.write(&parts, &mut |piece| file.write(piece))?;
        file.commit()
    }

    /// The bytes that [`Self::save`] writes with `omit_labels`.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        let header = self.header(None, None)?;
        let parts = [&header[..], cast_slice(&self.centroids)];
        let mut bytes = memory::with_capacity(FRAME.size(&parts), "the centroids")?;
        FRAME.write(&parts, &mut |piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(bytes)
    }

    fn header(&self, labelling: Option<&Labelling>, ids: Option<&RowIds>) -> Result<Vec<u8>> {
        let untimed = |stats: &KMeansStats| KMeansStats { seconds: 0.0, ..*stats };
        let header = ResultHeader {
            k: self.k(),
            dim: self.dim,
            spherical: self.is_spherical(),
            iterations: self.iterations.iter().map(untimed).collect(),
            ending: self.ending,
            labelled_rows: labelling.map(|labelling| labelling.labels.len()),
            ids: ids.map(|ids| match ids {
                RowIds::Integers(_) => SavedIds::Integers(ids.len()),
                RowIds::Strings { .. } => SavedIds::Strings(ids.len()),
            }),
        };
        postcard::to_allocvec(&header)
            .map_err(|cause| error!(Internal, "cannot encode a k-means result: {cause}"))
    }

    /// Reads what [`Self::save`] wrote. The result predicts on `devices`.
    pub fn load(path: impl AsRef<Path>, devices: &[i32]) -> Result<Self> {
        let path = path.as_ref();
        let file = MappedFile::open(path)?;
        if file.bytes().starts_with(FRAME.magic) {
            file.ensure_readable(0..file.bytes().len())?;
        }
        Self::read(file.bytes(), &path.display(), devices)
    }

    /// [`Self::load`] for the bytes of such a file.
    pub fn deserialize(bytes: &[u8], devices: &[i32]) -> Result<Self> {
        Self::read(bytes, &"the buffer", devices)
    }

    fn read(file: &[u8], name: &dyn Display, devices: &[i32]) -> Result<Self> {
        let contents = FRAME.open(file)?.map_err(|flaw| refusal(name, flaw))?;
        let damaged = |how| refusal(name, Flaw::Damaged(how));
        let (header, rest) = postcard::take_from_bytes::<ResultHeader>(contents)
            .map_err(|_| damaged("its header cannot be read"))?;
        let ResultHeader { k, dim, spherical, .. } = header;
        if !(1..=MAX_CENTROIDS).contains(&k) || !(1..=MAX_COLUMNS).contains(&dim) {
            return Err(damaged("its centroids have an impossible shape"));
        }
        let mut arrays = ArrayReader { rest, name };
        let centroids = arrays.take(k * dim)?;
        if input::first_refused(&centroids, dim).is_some() {
            return Err(damaged("a centroid is too large, or no number"));
        }
        let labelling = header.labelled_rows.map(|len| arrays.labelling(len, k)).transpose()?;
        let ids = header.ids.map(|ids| arrays.ids(ids)).transpose()?;
        let ids_fit = ids.as_ref().is_none_or(|ids| ids.len() == header.labelled_rows.unwrap_or(0));
        if !ids_fit || !arrays.rest.is_empty() {
            return Err(damaged("its parts do not fit together"));
        }
        Ok(Self {
            centroids,
            dim,
            metric: KMeansOptions { spherical, ..KMeansOptions::DEFAULT }.metric(),
            devices: devices.to_vec(),
            iterations: header.iterations,
            ending: header.ending,
            labelling,
            ids,
        })
    }
}

fn refusal(name: &dyn Display, flaw: Flaw) -> Error {
    match flaw {
        Flaw::OtherKind => error!(
            BadFormat,
            "{name} is not a saved k-means result; make one with a result's save, or with rowfeed \
             kmeans --save"
        ),
        Flaw::OtherVersion(version) => error!(
            BadFormat,
            "{name} is a k-means result of version {version}, but this rowfeed reads {}; upgrade it",
            FRAME.version
        ),
        Flaw::Damaged(how) => {
            error!(
                BadFormat,
                "the k-means result in {name} is damaged: {how}; copy or save it again"
            )
        }
    }
}

/// Takes the arrays from the front of the bytes that follow the header.
struct ArrayReader<'a> {
    rest: &'a [u8],
    name: &'a dyn Display,
}

impl ArrayReader<'_> {
    fn take<T: Pod>(&mut self, len: usize) -> Result<Vec<T>> {
        let bytes = self.rest.split_off(..len.saturating_mul(size_of::<T>()));
        let bytes = bytes.ok_or_else(|| refusal(self.name, Flaw::CUT_SHORT))?;
        let mut values = memory::zeroed(len, "a k-means result")?;
        let pieces = bytemuck::cast_slice_mut(&mut values).chunks_mut(INTERRUPT_STEP);
        for (piece, bytes) in pieces.zip(bytes.chunks(INTERRUPT_STEP)) {
            interrupt::check()?;
            piece.copy_from_slice(bytes);
        }
        Ok(values)
    }

    fn labelling(&mut self, len: usize, k: usize) -> Result<Labelling> {
        let labels: Vec<u32> = self.take(len)?;
        if labels.iter().any(|&label| label as usize >= k) {
            return Err(refusal(self.name, Flaw::Damaged("a label has no centroid")));
        }
        Ok(Labelling { labels, distances: self.take(len)? })
    }

    fn ids(&mut self, saved: SavedIds) -> Result<RowIds> {
        let count = match saved {
            SavedIds::Integers(count) => return self.take(count).map(RowIds::Integers),
            SavedIds::Strings(count) => count,
        };
        let offsets: Vec<i64> = self.take(count.saturating_add(1))?;
        let text = std::mem::take(&mut self.rest);
        let strings = Strings { text, starts: &offsets[..count], ends: &offsets[1..] };
        RowIds::of_strings(strings).map_err(|error| match error.kind {
            ErrorKind::InvalidArgument => {
                refusal(self.name, Flaw::Damaged("an id is no UTF-8 text"))
            }
            _ => error,
        })
    }
}
