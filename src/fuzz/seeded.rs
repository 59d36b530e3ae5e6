//! The quick driver: blind mutations, the same in every run.

use std::panic::{self, AssertUnwindSafe};

use rand_mt::Mt64;

const INPUTS: usize = 3000;

/// Sizes that overflow or exhaust, as little-endian integers, as varints and as text.
const EXTREMES: [&[u8]; 8] = [
    &[0; 8],
    &[0xff; 8],
    &[0xff, 0xff, 0xff, 0x7f],
    &[0, 0, 0, 0, 0, 1, 0, 0],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
    b"4294967296",
    b"18446744073709551615",
];

fn mutate(input: &mut Vec<u8>, random: &mut Mt64) {
    let mut below = |bound: usize| random.next_u64() as usize % bound.max(1);
    // Headers come first, so early bytes are chosen more often.
    let reach = if below(2) == 0 { input.len().min(256) } else { input.len() };
    let at = below(reach);
    let end = |len: usize| input.len().min(at + len);
    let extreme = EXTREMES[below(EXTREMES.len())];
    let (range, bytes) = match below(8) {
        0 => (at..input.len(), Vec::new()),
        1 => (at..end(1 + below(8)), Vec::new()),
        2 => (at..at, input[at..end(1 + below(16))].to_vec()),
        3 => (at..end(extreme.len()), extreme.to_vec()),
        4 => (at..end(1), extreme.to_vec()),
        5 => (at..end(1), vec![below(256) as u8]),
        _ => (at..end(1), Vec::from_iter(input.get(at).map(|byte| byte ^ (1 << below(8))))),
    };
    input.splice(range, bytes);
}

pub(super) fn drive(seeds: &[Vec<u8>], accepts: &mut dyn FnMut(&[u8]) -> bool) {
    let mut random = Mt64::new(1);
    let mut accepted = 0;
    for (i, seed) in seeds.iter().cycle().take(INPUTS).enumerate() {
        let mut input = seed.clone();
        (0..=i / seeds.len() % 3).for_each(|_| mutate(&mut input, &mut random));
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| accepts(&input)));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("on {}", input.escape_ascii())));
    }
    assert!((1..INPUTS).contains(&accepted), "{accepted} accepted: the parser is not reached");
}
