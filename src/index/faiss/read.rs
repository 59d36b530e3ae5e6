//! Reads and checks an index file. The model is copied out; the rows stay where they are.

use std::path::Path;

use super::field_reader::{FieldReader, copied, same};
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
        let error = formats::git_lfs_pointer(file.bytes()).unwrap_or(error);
        error.about(format_args!("cannot open {} as an index", path.display()))
    })?;
    Ok((file, model, lists))
}

/// Bytes after the index are ignored, as Faiss ignores them.
pub(crate) fn read(file: &[u8]) -> Result<(Model, InvertedLists)> {
    let fields = &mut FieldReader::new(file);
    let header = IndexHeader::read(fields, &KINDS, "it")?;
    let (ivf, lists) = record(fields, header, &KINDS)?;
    Ok((Model { metric: header.metric, dim: header.dim, ivf }, lists))
}

/// A record, after its header. `kinds` are those that may still come, so nesting has an end.
fn record(
    fields: &mut FieldReader,
    header: IndexHeader,
    kinds: &[Fourcc],
) -> Result<(Option<Ivf>, InvertedLists)> {
    let without =
        |spent: &[Fourcc]| Vec::from_iter(kinds.iter().copied().filter(|tag| !spent.contains(tag)));
    match header.tag {
        FLAT_L2 | FLAT_IP => {
            let len = flat(fields, header, "the rows")?.len();
            Ok((
                None,
                InvertedLists::flat(fields.at - len, header.dim * size_of::<f32>(), header.rows),
            ))
        }
        ID_MAP | ID_MAP_2 => {
            let kinds = &without(&[ID_MAP, ID_MAP_2]);
            let inner = header.inner(fields, kinds, "the index inside its IDMap")?;
            let (ivf, mut lists) = record(fields, inner, kinds)?;
            let kind =
                if header.tag == ID_MAP { FaissIdMap::Plain } else { FaissIdMap::Reversible };
            lists.read_id_map(fields, kind)?;
            Ok((ivf, lists))
        }
        PRE_TRANSFORM => {
            let (rotation, dim) = rotation(fields, header)?;
            let kinds = &without(&[PRE_TRANSFORM, FLAT_L2, FLAT_IP]);
            let inner = IndexHeader { dim, ..header }.inner(
                fields,
                kinds,
                "the index after its rotation",
            )?;
            let (ivf, lists) = record(fields, inner, kinds)?;
            Ok((ivf.map(|ivf| Ivf { rotation: Some(rotation), ..ivf }), lists))
        }
        _ => {
            let (ivf, direct_map) = ivf(fields, header)?;
            let lists =
                InvertedLists::read(fields, ivf.lists(), ivf.code_size(), header.rows, direct_map)?;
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
    fn read(fields: &mut FieldReader, kinds: &[Fourcc], record: &str) -> Result<Self> {
        let tag = fields.get("the tag of an index")?;
        if !kinds.contains(&tag) {
            return Err(unsupported(tag, record));
        }
        let dim = dimension(fields)?;
        let [rows, _, _]: [usize; 3] = fields.get("the number of rows")?;
        let trained = fields.flag("the flag that an index is trained")?;
        ensure!(trained, BadFormat, "{record} is not trained; train it before writing it");
        let metric = match fields.get::<i32>("the metric")? {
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
    fn inner(self, fields: &mut FieldReader, kinds: &[Fourcc], record: &str) -> Result<Self> {
        let inner = Self::read(fields, kinds, record)?;
        same(inner.dim, self.dim, &format!("the dimension of {record}"))?;
        ensure!(
            inner.metric == self.metric,
            BadFormat,
            "{record} has another metric than the index around it, which is not supported"
        );
        Ok(inner)
    }
}

fn dimension(fields: &mut FieldReader) -> Result<usize> {
    let dim: i32 = fields.get("a dimension")?;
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
fn flat<'a>(fields: &mut FieldReader<'a>, header: IndexHeader, what: &str) -> Result<&'a [u8]> {
    let count = header.rows.saturating_mul(header.dim);
    fields.expect(count, &format!("the number of values in {what}"))?;
    fields.take(count, size_of::<f32>(), what)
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
fn rotation(fields: &mut FieldReader, header: IndexHeader) -> Result<(Vec<f32>, usize)> {
    let transforms: i32 = fields.get("the number of transforms")?;
    let tag: Fourcc = fields.get("the tag of a transform")?;
    ensure!(
        transforms == 1 && matches!(tag, LINEAR_TRANSFORM | RANDOM_ROTATION),
        BadFormat,
        "it has {transforms} transforms, starting with \"{}\", but only one OPQ rotation (LTra) is \
         supported",
        tag.escape_ascii()
    );
    let biased = fields.flag("the flag that the rotation has a bias")?;
    ensure!(!biased, BadFormat, "its transform adds a bias, but only a rotation is supported");
    let matrix = fields.skip_vec(size_of::<f32>(), "the rotation")?;
    fields.skip_vec(size_of::<f32>(), "the rotation's bias")?;
    same(dimension(fields)?, header.dim, "the dimension before the rotation")?;
    let dim = dimension(fields)?;
    let ready = fields.flag("the flag that the rotation is trained")?;
    ensure!(ready, BadFormat, "its rotation is not trained; train it before writing it");
    Ok((trained(matrix, dim * header.dim, "the rotation")?, dim))
}

/// An IVF record, from after its header up to its lists.
fn ivf(fields: &mut FieldReader, header: IndexHeader) -> Result<(Ivf, DirectMap)> {
    let [lists, nprobe]: [usize; 2] = fields.get("the number of lists")?;
    ensure!(
        (1..=MAX_LISTS).contains(&lists),
        BadFormat,
        "it has {lists} lists, but must have from 1 to {MAX_LISTS}"
    );
    let dim = header.dim;
    let record = "its coarse quantizer";
    let kinds = [FLAT_L2, FLAT_IP, HNSW_FLAT];
    let mut coarse = IndexHeader::read(fields, &kinds, record)?;
    same(coarse.dim, dim, "the dimension of its coarse quantizer")?;
    same(coarse.rows, lists, "the number of rows in its coarse quantizer")?;
    let graph = if coarse.tag == HNSW_FLAT { Some(graph(fields, lists)?) } else { None };
    if graph.is_some() {
        coarse = coarse.inner(fields, &kinds[..2], "the storage of its graph")?;
    }
    let centroids = trained(flat(fields, coarse, "the centroids")?, lists * dim, "the centroids")?;
    let direct_map = skip_direct_map(fields)?;
    let (fine_quantizer, residual) = match header.tag {
        IVF_PQ => pq(fields, dim)?,
        IVF_SQ => sq8(fields, dim)?,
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

fn graph(fields: &mut FieldReader, nodes: usize) -> Result<Hnsw> {
    let probabilities = fields.vec("the graph's probabilities")?;
    let slots_below = fields.vec("the graph's slots per level")?;
    let levels = fields.vec("the graph's levels")?;
    same(levels.len(), nodes, "the number of nodes in the graph")?;
    let offsets = fields.vec("the graph's offsets")?;
    let links = fields.vec("the graph's links")?;
    let [entry, top, ef_construction, ef_search, _]: [u32; 5] = fields.get("the graph's entry")?;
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
fn skip_direct_map(fields: &mut FieldReader) -> Result<DirectMap> {
    let code: u8 = fields.get("the kind of direct map")?;
    let kinds = [DirectMap::None, DirectMap::Array, DirectMap::Hashtable];
    let &kind = kinds.get(usize::from(code)).ok_or_else(|| {
        error!(BadFormat, "the kind of its direct map is {code}, but must be 0, 1 or 2")
    })?;
    fields.skip_vec(ID_SIZE, "the direct map")?;
    if kind == DirectMap::Hashtable {
        fields.skip_vec(2 * ID_SIZE, "the direct map")?;
    }
    Ok(kind)
}

fn pq(fields: &mut FieldReader, dim: usize) -> Result<(FineQuantizer, bool)> {
    let residual = fields.flag("the flag that codes are of residuals")?;
    let code_size = fields.get("the code size")?;
    fields.expect(dim, "the product quantizer's dimension")?;
    let [parts, bits]: [usize; 2] = fields.get("the product quantizer's shape")?;
    ensure!(
        dim.is_multiple_of(parts) && BITS.contains(&bits),
        BadFormat,
        "its codes have {parts} parts of {bits} bits, but the parts must divide {dim} columns, and \
         have from {} to {} bits",
        BITS.start(),
        BITS.end()
    );
    same(code_size, (parts * bits).div_ceil(8), "the code size")?;
    let codebooks = fields.skip_vec(size_of::<f32>(), "the codebooks")?;
    let codebooks = trained(codebooks, dim << bits, "the codebooks")?;
    Ok((FineQuantizer::Pq(ProductQuantizer { parts, bits, codebooks }), residual))
}

fn sq8(fields: &mut FieldReader, dim: usize) -> Result<(FineQuantizer, bool)> {
    // The other two say how the ranges were trained.
    let [kind, _, _]: [i32; 3] = fields.get("the kind of scalar quantizer")?;
    ensure!(
        kind == 0,
        BadFormat,
        "its scalar quantizer is of Faiss's kind {kind}, but only SQ8 (kind 0) is supported"
    );
    fields.expect(dim, "the scalar quantizer's dimension")?;
    fields.expect(dim, "the scalar quantizer's code size")?;
    let ranges = fields.skip_vec(size_of::<f32>(), "the scalar quantizer's ranges")?;
    let mut low = trained(ranges, 2 * dim, "the scalar quantizer's ranges")?;
    let span = low.split_off(dim);
    fields.expect(dim, "the code size")?;
    Ok((FineQuantizer::Sq8 { low, span }, fields.flag("the flag that codes are of residuals")?))
}
