//! Cache hints for moving rows. Without x86-64 they are plain copies and no-ops.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as arch;

/// Starts loading the cache line at `address`, which may be any address at all.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        arch::_mm_prefetch::<{ arch::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts loading up to `bytes` from the front of `memory`, and leaves the rest in it. A processor
/// drops the requests that it has no room for, so one call asks for only a few lines.
#[inline(always)]
pub(crate) fn prefetch_front(memory: &mut &[u8], bytes: usize) {
    const MOST: usize = 16 * CACHE_LINE;
    let (now, later) = memory.split_at(memory.len().min(bytes).min(MOST));
    now.iter().step_by(CACHE_LINE).for_each(|byte| prefetch(byte));
    *memory = later;
}

/// Fetches memory from inside a loop, a little at each step, so that memory and arithmetic overlap.
#[derive(Clone, Copy)]
pub(crate) struct PacedPrefetch {
    start: *const u8,
    bytes_per_step: usize,
}

impl PacedPrefetch {
    /// Takes what `steps` steps fetch from the front of `memory`. A step fetches at most a line.
    #[inline(always)]
    pub(crate) fn take(memory: &mut &[u8], steps: usize, bytes_per_step: usize) -> Self {
        let (now, later) = memory.split_at(memory.len().min(steps * bytes_per_step));
        *memory = later;
        if now.is_empty() { Self::none() } else { Self { start: now.as_ptr(), bytes_per_step } }
    }

    /// One that fetches nothing new.
    #[inline(always)]
    pub(crate) fn none() -> Self {
        // An address that is not mapped would cost a page walk each time.
        Self { start: &0, bytes_per_step: 0 }
    }

    #[inline(always)]
    pub(crate) fn step(self, number: usize) {
        prefetch(self.start.wrapping_add(number * self.bytes_per_step));
    }
}

/// The processor foresees the rest of a very long row.
#[inline(always)]
pub(crate) fn prefetch_row(start: *const u8, bytes: usize) {
    let bytes = bytes.min(LINES_AHEAD * CACHE_LINE);
    (0..bytes).step_by(CACHE_LINE).for_each(|offset| prefetch(start.wrapping_add(offset)));
    prefetch(start.wrapping_add(bytes - 1));
}

pub(crate) const CACHE_LINE: usize = 64;
/// Cache lines asked for ahead of a copy. Random reads wait on latency, not on bandwidth.
pub(crate) const LINES_AHEAD: usize = 64;
/// An output this large will not be in cache when its reader comes, so it may be written past it.
pub(crate) const STREAM_BYTES: usize = 8 << 20;
/// What [`stream`] moves at once, and the alignment that its target needs.
pub(crate) const STREAM_UNIT: usize = 16;

/// Copies past the cache, which saves reading the target's lines only to overwrite them. For each
/// line that it copies it prefetches one from `later`: a burst of prefetches would stall the copy.
///
/// # Safety
/// `to` must be aligned to [`STREAM_UNIT`] and as long as `from`, a multiple of it. The thread must
/// call [`finish_streaming`] before anything else touches `to`.
#[inline(always)]
pub(crate) unsafe fn stream(from: &[u8], to: &mut [u8], later: *const u8) {
    let (lines, rest) = from.as_chunks::<CACHE_LINE>();
    let (to_lines, to_rest) = to.as_chunks_mut::<CACHE_LINE>();
    for (i, (from, to)) in lines.iter().zip(to_lines).enumerate() {
        prefetch(later.wrapping_add(i * CACHE_LINE));
        // SAFETY: the caller's promise, since a line is a whole number of units.
        unsafe { stream_units(from, to) };
    }
    if !rest.is_empty() {
        prefetch(later.wrapping_add(lines.len() * CACHE_LINE));
        // SAFETY: likewise.
        unsafe { stream_units(rest, to_rest) };
    }
    // A row that starts within a line ends in one more.
    prefetch(later.wrapping_add(from.len() - 1));
}

/// [`stream`] with ordinary stores. It also asks for the lines that follow `to`, which are next to
/// be written. The rows are a whole number of units.
#[inline(always)]
pub(crate) fn copy_prefetched(from: &[u8], to: &mut [u8], later: *const u8) {
    const OUTPUT_AHEAD: usize = 32 * CACHE_LINE;
    let later_output = to.as_ptr().wrapping_add(OUTPUT_AHEAD);
    let (lines, rest) = from.as_chunks::<CACHE_LINE>();
    let (to_lines, to_rest) = to.as_chunks_mut::<CACHE_LINE>();
    for (i, (from, to)) in lines.iter().zip(to_lines).enumerate() {
        prefetch(later.wrapping_add(i * CACHE_LINE));
        prefetch(later_output.wrapping_add(i * CACHE_LINE));
        *to = *from;
    }
    if !rest.is_empty() {
        prefetch(later.wrapping_add(lines.len() * CACHE_LINE));
        prefetch(later_output.wrapping_add(lines.len() * CACHE_LINE));
        let (units, _) = rest.as_chunks::<STREAM_UNIT>();
        // At most three, and a bound that the compiler can see spares them a call to `memcpy`.
        for (from, to) in units.iter().zip(to_rest.as_chunks_mut().0).take(3) {
            *to = *from;
        }
    }
    prefetch(later.wrapping_add(from.len() - 1));
}

/// [`stream`] without the prefetches.
///
/// # Safety
/// That of [`stream`].
#[inline(always)]
pub(super) unsafe fn stream_units(from: &[u8], to: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    for (from, to) in from.chunks_exact(STREAM_UNIT).zip(to.chunks_exact_mut(STREAM_UNIT)) {
        // SAFETY: each chunk is one unit long, and the caller aligned `to`.
        unsafe {
            let unit = arch::_mm_loadu_si128(from.as_ptr().cast());
            arch::_mm_stream_si128(to.as_mut_ptr().cast(), unit);
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
}

pub(crate) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        arch::_mm_sfence();
    }
}

/// `copy_from_slice` for a target that will have left the cache before it is read.
#[cfg(feature = "grpc")]
pub(crate) fn copy_past_cache(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    let start = to.as_ptr().align_offset(CACHE_LINE).min(to.len());
    let end = to.len() - (to.len() - start) % CACHE_LINE;
    to[..start].copy_from_slice(&from[..start]);
    to[end..].copy_from_slice(&from[end..]);
    // SAFETY: these are whole, aligned lines, and the fence follows.
    unsafe { stream_units(&from[start..end], &mut to[start..end]) };
    finish_streaming();
}

#[cfg(all(test, feature = "grpc"))]
mod tests {
    use super::*;

    #[test]
    fn a_copy_past_the_cache_fills_just_its_target_at_any_alignment() {
        let from = Vec::from_iter(1..=200u8);
        for (start, len) in (0..CACHE_LINE).flat_map(|start| (0..200).map(move |len| (start, len)))
        {
            let mut to = [0; 300];
            let mut expected = [0; 300];
            copy_past_cache(&from[..len], &mut to[start..start + len]);
            expected[start..start + len].copy_from_slice(&from[..len]);
            assert_eq!(to, expected);
        }
    }
}
