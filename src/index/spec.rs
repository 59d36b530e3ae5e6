//! Parses and prints Faiss's factory strings, those of [`GRAMMAR`].
//!
//! The text is cut at its commas, and each part is read in any spelling that Faiss takes. Printing
//! gives one canonical spelling, which work folders store and compare.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use super::cosine::Normalisation;
use crate::distance::Metric;
use crate::error::{Result, ensure, error};

pub(crate) const MAX_SPEC_BYTES: usize = 256;
pub(crate) const MAX_DIM: usize = 1 << 16;
pub(crate) const MAX_LISTS: usize = 1 << 28;
/// The `m` of `HNSWm`.
pub(crate) const LINKS: RangeInclusive<usize> = 2..=1024;
/// The `b` of `PQmxb`.
pub(crate) const BITS: RangeInclusive<usize> = 1..=16;

pub(super) const GRAMMAR: &str = "a spec is Flat, SQfp16 or \
    [OPQm[_d],]IVFn[_HNSWm],{Flat|SQfp16|SQ8|PQm[xb][np]}, and may start with IDMap and L2norm";

/// What a factory string says, apart from its id map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spec {
    pub(crate) normalisation: Normalisation,
    pub(crate) kind: IndexKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IndexKind {
    /// One list of `f32` rows.
    Flat,
    /// One list of `f16` rows.
    Fp16,
    Ivf(IvfSpec),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IvfSpec {
    pub(crate) opq: Option<Opq>,
    pub(crate) lists: usize,
    /// The `m` of `_HNSWm`, if a graph finds the lists.
    pub(crate) links: Option<usize>,
    pub(crate) encoding: Encoding,
}

/// A rotation that is trained for a product quantiser of `parts` sub-vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opq {
    pub(crate) parts: usize,
    /// The columns that come out, unless they are as many as go in.
    pub(crate) dim: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Flat,
    Fp16,
    Sq8,
    /// There is no polysemous training, so `np` changes nothing and is not kept.
    Pq {
        parts: usize,
        bits: usize,
    },
}

/// A wrapper in which Faiss keeps the rows' ids. It changes how a file is laid out, and no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FaissIdMap {
    /// Whether it is `IDMap2`, with which Faiss also finds a row by its id.
    pub(crate) is_reversible: bool,
    /// Whether the transforms wrap it, as in `L2norm,IDMap,Flat`. Otherwise it wraps them.
    pub(crate) is_inside_transforms: bool,
}

impl FaissIdMap {
    /// `IDMap`, around all else.
    pub(crate) const PLAIN: Self = Self { is_reversible: false, is_inside_transforms: false };
}

impl Spec {
    /// Spaces and letter case do not matter.
    pub(crate) fn parse(text: &str) -> Result<(Self, Option<FaissIdMap>)> {
        ensure!(
            text.len() <= MAX_SPEC_BYTES,
            InvalidArgument,
            "spec is {} bytes long, but the limit is {MAX_SPEC_BYTES}",
            text.len()
        );
        let mut parts = SpecPart::split(text);
        let id_map = SpecPart::take_id_map(&mut parts);
        let normalisation = SpecPart::take_normalisation(&mut parts);
        let kind = match &parts[..] {
            [only] if only.plain == "FLAT" => Ok(IndexKind::Flat),
            [only] if only.plain == "SQFP16" => Ok(IndexKind::Fp16),
            [opq, rest @ ..] if opq.is_opq() => {
                opq.opq().and_then(|opq| IvfSpec::from_parts(Some(opq), rest)).map(IndexKind::Ivf)
            }
            parts => IvfSpec::from_parts(None, parts).map(IndexKind::Ivf),
        };
        let kind = kind.map_err(|error| error.about(format_args!("spec {text:?}")))?;
        Ok((Self { normalisation, kind }, id_map))
    }

    /// Checks that the spec can index rows of `dim` columns. Returns the one form of it that
    /// equals every other spelling of the same index.
    pub(crate) fn fitted(self, dim: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_DIM).contains(&dim),
            InvalidArgument,
            "the dimension is {dim}, but must be from 1 to {MAX_DIM}"
        );
        let IndexKind::Ivf(mut ivf) = self.kind else { return Ok(self) };
        let inner = ivf.inner_dim(dim);
        let divides = |name: &str, parts: usize| {
            let nearest = (1..=inner).filter(|m| inner.is_multiple_of(*m));
            let nearest = nearest.min_by_key(|m| m.abs_diff(parts)).unwrap_or(1);
            ensure!(
                inner.is_multiple_of(parts),
                InvalidArgument,
                "spec {self}: {name}{parts} cuts a row into {parts} equal parts, but {parts} does \
                 not divide its {inner} columns; {name}{nearest} would"
            );
            Ok(())
        };
        if let Some(opq) = &mut ivf.opq {
            divides("OPQ", opq.parts)?;
            opq.dim = Some(inner).filter(|&inner| inner != dim);
        }
        if let Encoding::Pq { parts, .. } = ivf.encoding {
            divides("PQ", parts)?;
        }
        Ok(Self { kind: IndexKind::Ivf(ivf), ..self })
    }

    /// With the transform that `metric` needs, unless it has that already.
    pub(crate) fn for_metric(self, metric: Metric) -> Self {
        match (metric, self.normalisation) {
            (Metric::Cosine, Normalisation::None) => {
                Self { normalisation: Normalisation::First, ..self }
            }
            _ => self,
        }
    }
}

impl IvfSpec {
    /// The columns of the centroids and of what is encoded, for rows of `dim` columns.
    pub(crate) fn inner_dim(&self, dim: usize) -> usize {
        self.opq.and_then(|opq| opq.dim).unwrap_or(dim)
    }

    fn from_parts(opq: Option<Opq>, parts: &[SpecPart]) -> Result<Self> {
        let missing = |what| error!(InvalidArgument, "it lacks {what}; {GRAMMAR}");
        let (lists, links) = parts.first().ok_or_else(|| missing("IVFn"))?.ivf()?;
        let encoding = parts.get(1).ok_or_else(|| missing("an encoding after IVFn"))?.encoding()?;
        match parts.get(2) {
            Some(extra) => Err(extra.unknown()),
            None => Ok(Self { opq, lists, links, encoding }),
        }
    }
}

/// What stands between two commas.
struct SpecPart<'a> {
    written: &'a str,
    /// In upper case, without spaces.
    plain: String,
}

impl<'a> SpecPart<'a> {
    fn new(written: &'a str) -> Self {
        let plain = written.split_whitespace().collect::<String>().to_ascii_uppercase();
        Self { written: written.trim(), plain }
    }

    /// Cuts at the commas that are not in brackets.
    fn split(text: &'a str) -> Vec<Self> {
        let mut depth = 0;
        let is_separator = |character| {
            depth += i32::from(character == '(') - i32::from(character == ')');
            character == ',' && depth == 0
        };
        text.split(is_separator).map(Self::new).collect()
    }

    /// Takes the id map out of `parts`. For Faiss, one at either end wraps all the rest.
    fn take_id_map(parts: &mut Vec<Self>) -> Option<FaissIdMap> {
        let at = parts.iter().position(|part| matches!(part.plain.as_str(), "IDMAP" | "IDMAP2"))?;
        let is_reversible = parts.remove(at).plain == "IDMAP2";
        Some(FaissIdMap { is_reversible, is_inside_transforms: (1..parts.len()).contains(&at) })
    }

    /// Takes `L2norm` out of `parts`, if it is where it may be.
    fn take_normalisation(parts: &mut Vec<Self>) -> Normalisation {
        let (at, normalisation) = match &parts[..] {
            [first, ..] if first.plain == "L2NORM" => (0, Normalisation::First),
            [first, second, ..] if first.is_opq() && second.plain == "L2NORM" => {
                (1, Normalisation::AfterRotation)
            }
            _ => return Normalisation::None,
        };
        parts.remove(at);
        normalisation
    }

    fn is_opq(&self) -> bool {
        self.plain.starts_with("OPQ")
    }

    fn unknown(&self) -> crate::error::Error {
        error!(InvalidArgument, "the part {:?} is unknown or out of place; {GRAMMAR}", self.written)
    }

    fn number(&self, digits: &str, what: &str, range: RangeInclusive<usize>) -> Result<usize> {
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(self.unknown());
        }
        digits.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = range.into_inner();
            error!(InvalidArgument, "{what} is {digits}, but must be from {least} to {most}")
        })
    }

    /// What follows `name`, before and after `separator`.
    fn fields<'t>(
        &self,
        text: &'t str,
        name: &str,
        separator: &str,
    ) -> Result<(&'t str, Option<&'t str>)> {
        let rest = text.strip_prefix(name).ok_or_else(|| self.unknown())?;
        Ok(rest.split_once(separator).map_or((rest, None), |(first, last)| (first, Some(last))))
    }

    fn opq(&self) -> Result<Opq> {
        let (parts, dim) = self.fields(&self.plain, "OPQ", "_")?;
        let parts = self.number(parts, "the number of OPQ parts", 1..=MAX_DIM)?;
        let dim = dim.map(|dim| self.number(dim, "the dimension after OPQ", 1..=MAX_DIM));
        Ok(Opq { parts, dim: dim.transpose()? })
    }

    fn ivf(&self) -> Result<(usize, Option<usize>)> {
        let (lists, links) = match self.fields(&self.plain, "IVF", "(")? {
            (_, None) => self.fields(&self.plain, "IVF", "_HNSW")?,
            (lists, Some("FLAT)")) => (lists, None),
            (lists, Some(quantizer)) => {
                let links = quantizer.strip_prefix("HNSW").and_then(|rest| {
                    [",FLAT)", "_FLAT)", ")"].iter().find_map(|end| rest.strip_suffix(end))
                });
                (lists, Some(links.ok_or_else(|| self.unknown())?))
            }
        };
        let lists = match (lists.strip_suffix('K'), lists.strip_suffix('M')) {
            (Some(digits), _) => self.number(digits, "the n of IVFnk", 1..=MAX_LISTS >> 10)? << 10,
            (_, Some(digits)) => self.number(digits, "the n of IVFnM", 1..=MAX_LISTS >> 20)? << 20,
            _ => self.number(lists, "the number of lists", 1..=MAX_LISTS)?,
        };
        // Faiss reads a bare `_HNSW` as `_HNSW32`.
        let links = links.map(|links| if links.is_empty() { "32" } else { links });
        let links = links.map(|links| self.number(links, "the number of HNSW links", LINKS));
        Ok((lists, links.transpose()?))
    }

    fn encoding(&self) -> Result<Encoding> {
        match self.plain.as_str() {
            "FLAT" => Ok(Encoding::Flat),
            "SQFP16" => Ok(Encoding::Fp16),
            "SQ8" => Ok(Encoding::Sq8),
            text => {
                let (parts, bits) =
                    self.fields(text.strip_suffix("NP").unwrap_or(text), "PQ", "X")?;
                Ok(Encoding::Pq {
                    parts: self.number(parts, "the number of PQ parts", 1..=MAX_DIM)?,
                    bits: self.number(bits.unwrap_or("8"), "the number of PQ bits", BITS)?,
                })
            }
        }
    }
}

impl Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.normalisation == Normalisation::First {
            f.write_str("L2norm,")?;
        }
        let IvfSpec { opq, lists, links, encoding } = match self.kind {
            IndexKind::Flat => return f.write_str("Flat"),
            IndexKind::Fp16 => return f.write_str("SQfp16"),
            IndexKind::Ivf(ivf) => ivf,
        };
        match opq {
            Some(Opq { parts, dim: Some(dim) }) => write!(f, "OPQ{parts}_{dim},")?,
            Some(Opq { parts, dim: None }) => write!(f, "OPQ{parts},")?,
            None => {}
        }
        if self.normalisation == Normalisation::AfterRotation {
            f.write_str("L2norm,")?;
        }
        write!(f, "IVF{lists}")?;
        if let Some(links) = links {
            write!(f, "_HNSW{links}")?;
        }
        match encoding {
            Encoding::Flat => f.write_str(",Flat"),
            Encoding::Fp16 => f.write_str(",SQfp16"),
            Encoding::Sq8 => f.write_str(",SQ8"),
            Encoding::Pq { parts, bits: 8 } => write!(f, ",PQ{parts}"),
            Encoding::Pq { parts, bits } => write!(f, ",PQ{parts}x{bits}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(text: &str) -> Result<String> {
        Ok(Spec::parse(text)?.0.fitted(128)?.to_string())
    }

    #[test]
    fn every_spelling_has_one_canonical_form() {
        for (text, canonical) in [
            (" flat\n", "Flat"),
            ("ivf 1024 , sq8", "IVF1024,SQ8"),
            ("IVF262144_HNSW32,Flat", "IVF262144_HNSW32,Flat"),
            ("opq32_64, Ivf65536_hnsw8, pq32", "OPQ32_64,IVF65536_HNSW8,PQ32"),
            ("OPQ32_256,IVF4194304_HNSW32,PQ32", "OPQ32_256,IVF4194304_HNSW32,PQ32"),
            ("OPQ8_128,IVF4_HNSW,PQ16x8np", "OPQ8,IVF4_HNSW32,PQ16"),
            ("IVF1,PQ4X5NP", "IVF1,PQ4x5"),
            ("IDMap2,Flat", "Flat"),
            ("sqFP16", "SQfp16"),
            ("IDMap,l2Norm,IVF1k,SQfp16", "L2norm,IVF1024,SQfp16"),
            ("L2norm,IDMap2,Flat", "L2norm,Flat"),
            ("L2norm,OPQ8,IVF4,PQ8", "L2norm,OPQ8,IVF4,PQ8"),
            ("OPQ8_64,L2norm,IVF4,PQ8", "OPQ8_64,L2norm,IVF4,PQ8"),
            ("IVF2k(Flat),SQ8,IDMap", "IVF2048,SQ8"),
            ("IVF4M(HNSW8,Flat),Flat", "IVF4194304_HNSW8,Flat"),
        ] {
            assert_eq!(fitted(text).unwrap(), canonical);
            assert_eq!(fitted(canonical).unwrap(), canonical);
        }
    }

    #[test]
    fn a_spec_that_cannot_work_is_refused_with_the_reason() {
        for (text, reason) in [
            ("", "the part \"\" is unknown"),
            ("HNSW32", "the part \"HNSW32\" is unknown"),
            ("IVF16", "lacks an encoding"),
            ("OPQ4", "lacks IVFn"),
            ("L2norm", "lacks IVFn"),
            ("L2norm,L2norm,Flat", "the part \"L2norm\" is unknown or out of place"),
            ("IVF16,L2norm,Flat", "the part \"L2norm\" is unknown or out of place"),
            ("IVF16,PQ8x4fs", "the part \"PQ8x4fs\" is unknown"),
            ("IVF16,PQ8,RFlat", "the part \"RFlat\" is unknown"),
            ("IVF+16,Flat", "the part \"IVF+16\" is unknown"),
            ("IDMap,IDMap,Flat", "the part \"IDMap\" is unknown"),
            ("IVF16(PQ4),Flat", "the part \"IVF16(PQ4)\" is unknown"),
            ("IVF257M,Flat", "is 257, but must be from 1 to 256"),
            ("IVF0,Flat", "the number of lists is 0"),
            ("IVF99999999999999999999,Flat", "must be from 1 to 268435456"),
            ("IVF16_HNSW1,Flat", "HNSW links is 1"),
            ("IVF16,PQ8x17", "PQ bits is 17"),
            ("IVF16,PQ30", "30 does not divide its 128 columns; PQ32 would"),
            ("OPQ8_60,IVF16,PQ4", "8 does not divide its 60 columns"),
            ("OPQ4_60,IVF16,PQ8", "8 does not divide its 60 columns"),
            (&" ".repeat(300), "the limit is 256"),
        ] {
            let message = fitted(text).unwrap_err().message;
            assert!(message.contains(reason), "{text}: {message}");
        }
    }
}
