//! Checks rows on the GPUs that read them.

use std::slice;

use super::layout::{self, Findings, Step};
use super::placement::{Piece, Placement};
use super::workspace::Workspace;
use crate::cluster::rows::Rows;
use crate::cuda::Context;
use crate::distance::{self, Span};
use crate::error::{Result, error};

/// The span of weight times value, or the error for the first value that is refused.
pub(in crate::cluster) fn survey(rows: &Rows) -> Result<Span> {
    let (placement, mut spaces) = (Placement::new(rows, false)?, Vec::new());
    for share in &placement.shares {
        spaces.push(Workspace::new(share, [size_of::<Findings>()], "checking rows")?);
    }
    placement.sweep(rows, super::piece_rows(rows, 1), |context, piece| {
        queue(context, piece, spaces[piece.share].1[0])
    })?;
    conclude(rows, spaces.iter().map(|(space, [findings])| (space, *findings)))
}

/// Adds what is found in the piece to the [`Findings`] at that address.
pub(super) fn queue(context: &Context, piece: &Piece, findings: u64) -> Result<()> {
    let limit = distance::value_limit(piece.rows.dim as usize).to_bits().into();
    let job = layout::Survey { rows: piece.rows, first: piece.first as u64, limit, findings };
    let blocks = layout::blocks(context, piece.rows.count as usize);
    context.launch(Step::Survey.kernel(), blocks, &job, piece.stream)
}

/// The result of [`survey`], from each GPU's findings.
pub(super) fn conclude<'a>(
    rows: &Rows,
    all: impl Iterator<Item = (&'a Workspace, u64)>,
) -> Result<Span> {
    let (mut span, mut refused) = (Span::EMPTY, 0);
    for (space, address) in all {
        let mut found = Findings::default();
        space.read(address, slice::from_mut(&mut found))?;
        let low = Span::EMPTY.low - found.depth as i32;
        span = span.join(Span { largest: found.largest as u32, low });
        refused = refused.max(found.refused);
    }
    if refused == 0 {
        return Ok(span);
    }
    let (row, mut buffer) = (!refused as usize, rows.buffer()?);
    rows.recheck(row, rows.read(row..row + 1, &mut buffer)?, false)?;
    Err(error!(InvalidArgument, "rows[{}] changed while it was being read", rows.stored(row)))
}
