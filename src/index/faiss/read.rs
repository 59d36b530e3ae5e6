//! Reads and checks an index file. The model is copied out; the rows stay where they are.

use std::path::Path;

use half::f16;

use super::field_reader::{FieldReader, same, trained};
use super::format::{
    FLAT_IP, FLAT_L2, FLAT_SQ, Fourcc, HNSW_FLAT, ID_MAP, ID_MAP_2, ID_SIZE, IVF_FLAT, IVF_PQ,
    IVF_SQ, PRE_TRANSFORM, SQ_8_BIT, SQ_FP16,
};
use super::lists::{DirectMap, InvertedLists};
use super::transforms::Transforms;
use crate::distance::CostMetric;
use crate::error::{Error, Result, ensure, error};
use crate::formats;
use crate::host::mapped_file::MappedFile;
use crate::index::hnsw::Hnsw;
use crate::index::model::{FineQuantizer, Ivf, Model, ProductQuantizer};
use crate::index::spec::{BITS, FaissIdMap, GRAMMAR, MAX_LISTS};

/// The kinds of record that a file may be.
const KINDS: [Fourcc; 9] =
    [FLAT_L2, FLAT_IP, FLAT_SQ, IVF_FLAT, IVF_PQ, IVF_SQ, PRE_TRANSFORM, ID_MAP, ID_MAP_2];
/// Those that have all their rows in one list.
const FLAT_KINDS: [Fourcc; 3] = [FLAT_L2, FLAT_IP, FLAT_SQ];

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
    let outermost = IndexHeader::read(fields, &KINDS, "it")?;
    let (wrappers, header) = Wrappers::read(fields, outermost)?;
    let mut model = Model {
        normalisation: wrappers.transforms.normalisation,
        is_flat_fp16: header.tag == FLAT_SQ,
        ..Model::flat(header.metric, outermost.dim)
    };
    let mut lists = if FLAT_KINDS.contains(&header.tag) {
        let codes = match header.tag {
            FLAT_SQ => flat_fp16(fields, header)?,
            _ => flat(fields, header, "the rows")?,
        };
        InvertedLists::flat(fields.at - codes.len(), model.code_size(), header.rows)
    } else {
        let (ivf, direct_map) = ivf(fields, header)?;
        let ivf = model.ivf.insert(Ivf { rotation: wrappers.transforms.rotation, ..ivf });
        InvertedLists::read(fields, ivf.lists(), ivf.code_size(), header.rows, direct_map)?
    };
    // Wherever an id map starts, its ids are the end of the file.
    if let Some(id_map) = wrappers.id_map {
        lists.read_id_map(fields, id_map)?;
    }
    Ok((model, lists))
}

/// The records around the one that has the rows.
#[derive(Default)]
struct Wrappers {
    transforms: Transforms,
    id_map: Option<FaissIdMap>,
}

impl Wrappers {
    /// Goes inwards from a header to that of the record with the rows. There may be one id map and
    /// one transform of each kind, so the nesting has an end.
    fn read(fields: &mut FieldReader, mut header: IndexHeader) -> Result<(Self, IndexHeader)> {
        let mut wrappers = Self::default();
        loop {
            let record = match header.tag {
                ID_MAP | ID_MAP_2 => {
                    wrappers.id_map = Some(FaissIdMap {
                        is_reversible: header.tag == ID_MAP_2,
                        is_inside_transforms: !wrappers.transforms.is_empty(),
                    });
                    "the index inside its IDMap"
                }
                PRE_TRANSFORM => {
                    header.dim = wrappers.transforms.read_chain(fields, header.dim)?;
                    match wrappers.transforms.rotation {
                        Some(_) => "the index after its rotation",
                        None => "the index after its L2norm",
                    }
                }
                _ => return Ok((wrappers, header)),
            };
            let kinds = Vec::from_iter(KINDS.into_iter().filter(|tag| wrappers.may_hold(tag)));
            header = header.inner(fields, &kinds, record)?;
        }
    }

    fn may_hold(&self, tag: &Fourcc) -> bool {
        match *tag {
            ID_MAP | ID_MAP_2 => self.id_map.is_none(),
            _ if FLAT_KINDS.contains(tag) => self.transforms.rotation.is_none(),
            _ => true,
        }
    }
}

#[derive(Clone, Copy)]
struct IndexHeader {
    tag: Fourcc,
    dim: usize,
    rows: usize,
    metric: CostMetric,
}

impl IndexHeader {
    /// The header of `record`, which must be one of `kinds`.
    fn read(fields: &mut FieldReader, kinds: &[Fourcc], record: &str) -> Result<Self> {
        let tag = fields.get("the tag of an index")?;
        if !kinds.contains(&tag) {
            return Err(unsupported(tag, record));
        }
        let dim = fields.dimension()?;
        let [rows, _, _]: [usize; 3] = fields.get("the number of rows")?;
        let trained = fields.flag("the flag that an index is trained")?;
        ensure!(trained, BadFormat, "{record} is not trained; train it before writing it");
        let metric = match fields.get::<i32>("the metric")? {
            0 => CostMetric::InnerProduct,
            1 => CostMetric::L2,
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
        "{record} is a Faiss {kind} (tag {}), which is not supported there; {GRAMMAR}",
        tag.escape_ascii()
    )
}

/// The values of a flat record, after its header.
fn flat<'a>(fields: &mut FieldReader<'a>, header: IndexHeader, what: &str) -> Result<&'a [u8]> {
    let count = header.rows.saturating_mul(header.dim);
    fields.expect(count, &format!("the number of values in {what}"))?;
    fields.take(count, size_of::<f32>(), what)
}

/// The codes of an `IndexScalarQuantizer`, after its header.
fn flat_fp16<'a>(fields: &mut FieldReader<'a>, header: IndexHeader) -> Result<&'a [u8]> {
    ensure!(
        scalar_quantizer(fields, header.dim)? == FineQuantizer::Fp16,
        BadFormat,
        "it is a Faiss IndexScalarQuantizer with SQ8 codes, which are supported only in lists, as \
         in IVF1,SQ8"
    );
    let size = header.rows.saturating_mul(header.dim * size_of::<f16>());
    fields.expect(size, "the number of bytes in the rows")?;
    fields.take(size, 1, "the rows")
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
        IVF_SQ => ivf_sq(fields, dim)?,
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

/// What follows the direct map of an `IndexIVFScalarQuantizer`.
fn ivf_sq(fields: &mut FieldReader, dim: usize) -> Result<(FineQuantizer, bool)> {
    let quantizer = scalar_quantizer(fields, dim)?;
    let value_size = if quantizer == FineQuantizer::Fp16 { size_of::<f16>() } else { 1 };
    fields.expect(dim * value_size, "the code size")?;
    Ok((quantizer, fields.flag("the flag that codes are of residuals")?))
}

fn scalar_quantizer(fields: &mut FieldReader, dim: usize) -> Result<FineQuantizer> {
    // The other two say how the ranges were trained.
    let [kind, _, _]: [i32; 3] = fields.get("the kind of scalar quantizer")?;
    ensure!(
        matches!(kind, SQ_8_BIT | SQ_FP16),
        BadFormat,
        "its scalar quantizer is of Faiss's kind {kind}, but only SQ8 (kind {SQ_8_BIT}) and SQfp16 \
         (kind {SQ_FP16}) are supported"
    );
    fields.expect(dim, "the scalar quantizer's dimension")?;
    if kind == SQ_FP16 {
        fields.expect(dim * size_of::<f16>(), "the scalar quantizer's code size")?;
        fields.expect(0, "the number of values in the scalar quantizer's ranges")?;
        return Ok(FineQuantizer::Fp16);
    }
    fields.expect(dim, "the scalar quantizer's code size")?;
    let ranges = fields.skip_vec(size_of::<f32>(), "the scalar quantizer's ranges")?;
    let mut low = trained(ranges, 2 * dim, "the scalar quantizer's ranges")?;
    let span = low.split_off(dim);
    Ok(FineQuantizer::Sq8 { low, span })
}
