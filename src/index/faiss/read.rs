//! Reads and checks an index file. The model is copied out; the rows stay where they are.

use std::path::Path;

use super::cursor::{FieldReader, copied, same};
use super::format::{
    FLAT_IP, FLAT_L2, Fourcc, HNSW_FLAT, ID_MAP, ID_MAP_2, ID_SIZE, IVF_FLAT, IVF_PQ, IVF_SQ,
    LINEAR_TRANSFORM, PRE_TRANSFORM, RANDOM_ROTATION,
};
use super::lists::{DirectMap, InvertedLists};
use crate::distance::Metric;
use crate::error::{Error, Result, ensure, error};
use crate::formats;
use crate::host::interrupt;
use crate::host::mapped_file::MappedFile;
use crate::index::hnsw::Hnsw;
use crate::index::model::{FineQuantizer, Ivf, Model, ProductQuantizer};
use crate::index::spec::{BITS, FaissIdMap, MAX_DIM, MAX_LISTS};

/// The kinds of record that a file may be.
const KINDS: [Fourcc; 8] =
    [FLAT_L2, FLAT_IP, IVF_FLAT, IVF_PQ, IVF_SQ, PRE_TRANSFORM, ID_MAP, ID_MAP_2];

/// Whether the file starts as an index of a kind that we read.
pub(crate) fn is_index(file: &[u8]) -> bool {
    file.first_chunk().is_some_and(|tag| KINDS.contains(tag))
}

pub(crate) fn open(path: &Path) -> Result<(MappedFile, Model, InvertedLists)> {
    let file = MappedFile::open(path)?;
    let (model, lists) = read(file.bytes()).map_err(|error| {
        let error = formats::git_lfs_pointer(file.bytes(), path).unwrap_or(error);
        error.about(format_args!("cannot open {} as an index", path.display()))
    })?;
    Ok((file, model, lists))
}

/// Bytes after the index are ignored, as Faiss ignores them.
pub(crate) fn read(file: &[u8]) -> Result<(Model, InvertedLists)> {
    let cursor = &mut FieldReader::new(file);
    let header = IndexHeader::read(cursor, &KINDS, "it")?;
    let (ivf, lists) = record(cursor, header, &KINDS)?;
    Ok((Model { metric: header.metric, dim: header.dim, ivf }, lists))
}

/// A record, after its header. `kinds` are those that may still come, so nesting has an end.
fn record(
    cursor: &mut FieldReader,
    header: IndexHeader,
    kinds: &[Fourcc],
) -> Result<(Option<Ivf>, InvertedLists)> {
    let without =
        |spent: &[Fourcc]| Vec::from_iter(kinds.iter().copied().filter(|tag| !spent.contains(tag)));
    match header.tag {
        FLAT_L2 | FLAT_IP => {
            let len = flat(cursor, header, "the rows")?.len();
            Ok((
                None,
                InvertedLists::flat(cursor.at - len, header.dim * size_of::<f32>(), header.rows),
            ))
        }
        ID_MAP | ID_MAP_2 => {
            let kinds = &without(&[ID_MAP, ID_MAP_2]);
            let inner = header.inner(cursor, kinds, "the index inside its IDMap")?;
            let (ivf, mut lists) = record(cursor, inner, kinds)?;
            let kind =
                if header.tag == ID_MAP { FaissIdMap::Plain } else { FaissIdMap::Reversible };
            lists.read_id_map(cursor, kind)?;
            Ok((ivf, lists))
        }
        PRE_TRANSFORM => {
            let (rotation, dim) = rotation(cursor, header)?;
            let kinds = &without(&[PRE_TRANSFORM, FLAT_L2, FLAT_IP]);
            let inner = IndexHeader { dim, ..header }.inner(
                cursor,
                kinds,
                "the index after its rotation",
            )?;
            let (ivf, lists) = record(cursor, inner, kinds)?;
            Ok((ivf.map(|ivf| Ivf { rotation: Some(rotation), ..ivf }), lists))
        }
        _ => {
            let (ivf, direct_map) = ivf(cursor, header)?;
            let lists =
                InvertedLists::read(cursor, ivf.lists(), ivf.code_size(), header.rows, direct_map)?;
            Ok((Some(ivf), lists))
        }
    }
}

#[derive(Clone, Copy)]
struct IndexHeader {
    tag: Fourcc,
    dim: usize,
    rows: usize,
    metric: Metric,
}

impl IndexHeader {
    /// The header of `record`, which must be one of `kinds`.
    fn read(cursor: &mut FieldReader, kinds: &[Fourcc], record: &str) -> Result<Self> {
        let tag = cursor.get("the tag of an index")?;
        if !kinds.contains(&tag) {
            return Err(unsupported(tag, record));
        }
        let dim = dimension(cursor)?;
        let [rows, _, _]: [usize; 3] = cursor.get("the number of rows")?;
        let trained = cursor.flag("the flag that an index is trained")?;
        ensure!(trained, BadFormat, "{record} is not trained; train it before writing it");
        let metric = match cursor.get::<i32>("the metric")? {
            0 => Metric::InnerProduct,
            1 => Metric::L2,
            other => {
                return Err(error!(
                    BadFormat,
                    "{record} has Faiss's metric {other}, but only L2 and inner product are \
                     supported"
                ));
            }
        };
        Ok(Self { tag, dim, rows, metric })
    }

    /// The header of a record inside this one, which must have its dimension and metric.
    /// Its rows may be more, since Faiss lets them be added to it directly.
    fn inner(self, cursor: &mut FieldReader, kinds: &[Fourcc], record: &str) -> Result<Self> {
        let inner = Self::read(cursor, kinds, record)?;
        same(inner.dim, self.dim, &format!("the dimension of {record}"))?;
        ensure!(
            inner.metric == self.metric,
            BadFormat,
            "{record} has another metric than the index around it, which is not supported"
        );
        Ok(inner)
    }
}

fn dimension(cursor: &mut FieldReader) -> Result<usize> {
    let dim: i32 = cursor.get("a dimension")?;
    usize::try_from(dim).ok().filter(|dim| (1..=MAX_DIM).contains(dim)).ok_or_else(|| {
        error!(BadFormat, "it has a dimension of {dim}, but that must be from 1 to {MAX_DIM}")
    })
}

fn unsupported(tag: Fourcc, record: &str) -> Error {
    let kind = match &tag {
        b"IxF2" | b"IxFI" => "IndexFlat",
        b"IxFl" => "IndexFlat with neither L2 nor inner product",
        b"IxMp" | b"IxM2" => "IndexIDMap",
        b"IxPT" => "IndexPreTransform",
        b"IxPq" | b"IxPQ" | b"IxPo" => "IndexPQ",
        b"IxSQ" => "IndexScalarQuantizer",
        b"IxHe" => "IndexLSH",
        b"IxRF" => "IndexRefine",
        b"Imiq" => "MultiIndexQuantizer",
        b"IPfs" | b"IwPf" => "fast-scan index",
        b"IwQR" => "IndexIVFPQR",
        [b'I', b'H', b'N', _] => "IndexHNSW",
        [b'I', b'N', _, _] => "IndexNSG or IndexNNDescent",
        [b'I', b'B', _, _] => "binary index",
        [b'I', b'w' | b'v', _, _] => "IVF index",
        [b'I', b'x', _, _] => "index",
        _ => {
            let tag = tag.escape_ascii();
            return error!(BadFormat, "{record} starts with \"{tag}\", so is no known Faiss index");
        }
    };
    error!(
        BadFormat,
        "{record} is a Faiss {kind} (tag {}), which is not supported there; the kinds that are: \
         Flat, and [OPQm[_d],]IVFn[_HNSWm],{{Flat|SQ8|PQm[xb]}}",
        tag.escape_ascii()
    )
}

/// The values of a flat record, after its header.
fn flat<'a>(cursor: &mut FieldReader<'a>, header: IndexHeader, what: &str) -> Result<&'a [u8]> {
    let count = header.rows.saturating_mul(header.dim);
    cursor.expect(count, &format!("the number of values in {what}"))?;
    cursor.take(count, size_of::<f32>(), what)
}

/// Trained values, which must be `count` finite numbers.
fn trained(bytes: &[u8], count: usize, what: &str) -> Result<Vec<f32>> {
    same(bytes.len() / size_of::<f32>(), count, &format!("the number of values in {what}"))?;
    let values: Vec<f32> = copied(bytes, what)?;
    for (at, value) in values.iter().enumerate() {
        interrupt::check_at(at)?;
        ensure!(value.is_finite(), BadFormat, "value {at} of {what} is {value}");
    }
    Ok(values)
}

/// The matrix of a chain of transforms, and the columns that come out.
fn rotation(cursor: &mut FieldReader, header: IndexHeader) -> Result<(Vec<f32>, usize)> {
    let transforms: i32 = cursor.get("the number of transforms")?;
    let tag: Fourcc = cursor.get("the tag of a transform")?;
    ensure!(
        transforms == 1 && matches!(tag, LINEAR_TRANSFORM | RANDOM_ROTATION),
        BadFormat,
        "it has {transforms} transforms, starting with \"{}\", but only one OPQ rotation (LTra) is \
         supported",
        tag.escape_ascii()
    );
    let biased = cursor.flag("the flag that the rotation has a bias")?;
    ensure!(!biased, BadFormat, "its transform adds a bias, but only a rotation is supported");
    let matrix = cursor.skip_vec(size_of::<f32>(), "the rotation")?;
    cursor.skip_vec(size_of::<f32>(), "the rotation's bias")?;
    same(dimension(cursor)?, header.dim, "the dimension before the rotation")?;
    let dim = dimension(cursor)?;
    let ready = cursor.flag("the flag that the rotation is trained")?;
    ensure!(ready, BadFormat, "its rotation is not trained; train it before writing it");
    Ok((trained(matrix, dim * header.dim, "the rotation")?, dim))
}

/// An IVF record, from after its header up to its lists.
fn ivf(cursor: &mut FieldReader, header: IndexHeader) -> Result<(Ivf, DirectMap)> {
    let [lists, nprobe]: [usize; 2] = cursor.get("the number of lists")?;
    ensure!(
        (1..=MAX_LISTS).contains(&lists),
        BadFormat,
        "it has {lists} lists, but must have from 1 to {MAX_LISTS}"
    );
    let dim = header.dim;
    let record = "its coarse quantizer";
    let kinds = [FLAT_L2, FLAT_IP, HNSW_FLAT];
    let mut coarse = IndexHeader::read(cursor, &kinds, record)?;
    same(coarse.dim, dim, "the dimension of its coarse quantizer")?;
    same(coarse.rows, lists, "the number of rows in its coarse quantizer")?;
    let graph = if coarse.tag == HNSW_FLAT { Some(graph(cursor, lists)?) } else { None };
    if graph.is_some() {
        coarse = coarse.inner(cursor, &kinds[..2], "the storage of its graph")?;
    }
    let centroids = trained(flat(cursor, coarse, "the centroids")?, lists * dim, "the centroids")?;
    let direct_map = skip_direct_map(cursor)?;
    let (fine_quantizer, residual) = match header.tag {
        IVF_PQ => pq(cursor, dim)?,
        IVF_SQ => sq8(cursor, dim)?,
        _ => (FineQuantizer::Flat, false),
    };
    let coarse_metric = coarse.metric;
    let ivf = Ivf {
        rotation: None,
        inner_dim: dim,
        centroids,
        coarse_metric,
        graph,
        fine_quantizer,
        residual,
        nprobe,
    };
    Ok((ivf, direct_map))
}

fn graph(cursor: &mut FieldReader, nodes: usize) -> Result<Hnsw> {
    let probabilities = cursor.vec("the graph's probabilities")?;
    let slots_below = cursor.vec("the graph's slots per level")?;
    let levels = cursor.vec("the graph's levels")?;
    same(levels.len(), nodes, "the number of nodes in the graph")?;
    let offsets = cursor.vec("the graph's offsets")?;
    let links = cursor.vec("the graph's links")?;
    let [entry, top, ef_construction, ef_search, _]: [u32; 5] = cursor.get("the graph's entry")?;
    let graph = Hnsw {
        probabilities,
        slots_below,
        levels,
        offsets,
        links,
        entry,
        ef_construction,
        ef_search,
    };
    graph.check()?;
    same(top as usize, graph.top_level(), "the graph's top level")?;
    Ok(graph)
}

/// The table from ids to places. A search has no use for it, and a build makes it anew.
fn skip_direct_map(cursor: &mut FieldReader) -> Result<DirectMap> {
    let code: u8 = cursor.get("the kind of direct map")?;
    let kinds = [DirectMap::None, DirectMap::Array, DirectMap::Hashtable];
    let &kind = kinds.get(usize::from(code)).ok_or_else(|| {
        error!(BadFormat, "the kind of its direct map is {code}, but must be 0, 1 or 2")
    })?;
    cursor.skip_vec(ID_SIZE, "the direct map")?;
    if kind == DirectMap::Hashtable {
        cursor.skip_vec(2 * ID_SIZE, "the direct map")?;
    }
    Ok(kind)
}

fn pq(cursor: &mut FieldReader, dim: usize) -> Result<(FineQuantizer, bool)> {
    let residual = cursor.flag("the flag that codes are of residuals")?;
    let code_size = cursor.get("the code size")?;
    cursor.expect(dim, "the product quantizer's dimension")?;
    let [parts, bits]: [usize; 2] = cursor.get("the product quantizer's shape")?;
    ensure!(
        dim.is_multiple_of(parts) && BITS.contains(&bits),
        BadFormat,
        "its codes have {parts} parts of {bits} bits, but the parts must divide {dim} columns, and \
         have from {} to {} bits",
        BITS.start(),
        BITS.end()
    );
    same(code_size, (parts * bits).div_ceil(8), "the code size")?;
    let codebooks = cursor.skip_vec(size_of::<f32>(), "the codebooks")?;
    let codebooks = trained(codebooks, dim << bits, "the codebooks")?;
    Ok((FineQuantizer::Pq(ProductQuantizer { parts, bits, codebooks }), residual))
}

fn sq8(cursor: &mut FieldReader, dim: usize) -> Result<(FineQuantizer, bool)> {
    // The other two say how the ranges were trained.
    let [kind, _, _]: [i32; 3] = cursor.get("the kind of scalar quantizer")?;
    ensure!(
        kind == 0,
        BadFormat,
        "its scalar quantizer is of Faiss's kind {kind}, but only SQ8 (kind 0) is supported"
    );
    cursor.expect(dim, "the scalar quantizer's dimension")?;
    cursor.expect(dim, "the scalar quantizer's code size")?;
    let ranges = cursor.skip_vec(size_of::<f32>(), "the scalar quantizer's ranges")?;
    let mut low = trained(ranges, 2 * dim, "the scalar quantizer's ranges")?;
    let span = low.split_off(dim);
    cursor.expect(dim, "the code size")?;
    Ok((FineQuantizer::Sq8 { low, span }, cursor.flag("the flag that codes are of residuals")?))
}
