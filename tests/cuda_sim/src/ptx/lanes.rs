//! Turns a function of one lane into one of a warp, so that dispatch is paid once in 32 threads.

use super::Register;

/// One register of a warp.
pub type Lanes = [u64; 32];
/// Takes the registers, the operands (result first) and the mask of lanes that take part.
pub type Function = Box<dyn Fn(&mut [Lanes], &[Register; 5], u32) + Send + Sync>;

/// The lanes of a mask, in rising order.
pub fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub fn lift(f: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Function {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn wide(f: &impl Fn([u64; 4]) -> u64, file: &mut [Lanes], at: &[Register; 5], mask: u32) {
            apply(f, file, at, mask);
        }
        // SAFETY: the processor has both features.
        return Box::new(move |file, at, mask| unsafe { wide(&f, file, at, mask) });
    }
    Box::new(move |file, at, mask| apply(&f, file, at, mask))
}

#[inline(always)]
fn apply(f: &impl Fn([u64; 4]) -> u64, file: &mut [Lanes], at: &[Register; 5], mask: u32) {
    let a = &file[at[1]];
    let b = &file[at[2]];
    let c = &file[at[3]];
    let d = &file[at[4]];
    let mut result = file[at[0]];
    if mask == u32::MAX {
        for lane in 0..32 {
            result[lane] = f([a[lane], b[lane], c[lane], d[lane]]);
        }
    } else {
        for lane in each(mask) {
            result[lane] = f([a[lane], b[lane], c[lane], d[lane]]);
        }
    }
    file[at[0]] = result;
}
