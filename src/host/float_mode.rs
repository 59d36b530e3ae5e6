//! Keeps results independent of the caller's rounding and flush-to-zero modes.
//!
//! Pool threads inherit the mode of the thread that starts them, which is always inside
//! [`with_default`].

use std::arch::asm;
use std::cell::Cell;

#[cfg(target_arch = "x86_64")]
mod register {
    use super::asm;

    pub(super) const DEFAULT: u64 = 0x1f80;

    pub(super) fn swap(mode: u64) -> u64 {
        let new = mode as u32;
        let mut old = 0u32;
        // SAFETY: both operands are live locals, and `mode` is the default or was read from here.
        unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new) };
        old.into()
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use super::asm;

    pub(super) const DEFAULT: u64 = 0;

    pub(super) fn swap(mode: u64) -> u64 {
        let old;
        // SAFETY: `mode` is the default or was read from this register.
        unsafe { asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) mode) };
        old
    }
}

thread_local! {
    /// The mode that is not in force: the caller's while we run, and ours during a callback.
    static OTHER: Cell<u64> = const { Cell::new(register::DEFAULT) };
}

/// Runs `work` in the default mode, then restores the caller's. `work` must not unwind.
pub(crate) fn with_default<T>(work: impl FnOnce() -> T) -> T {
    let outer = OTHER.replace(register::swap(register::DEFAULT));
    let result = opaque(work);
    register::swap(OTHER.replace(outer));
    result
}

/// Runs a caller's callback in the caller's mode, and keeps for them any change that it makes.
pub(crate) fn with_callers<T>(callback: impl FnOnce() -> T) -> T {
    OTHER.set(register::swap(OTHER.get()));
    let result = opaque(callback);
    OTHER.set(register::swap(OTHER.get()));
    result
}

/// Stops the compiler from moving arithmetic across a change of mode.
#[inline(never)]
fn opaque<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn the_callers_mode_is_set_aside_and_comes_back() {
        let flushes = || opaque(|| (black_box(f32::MIN_POSITIVE) / black_box(2.0)).to_bits() == 0);
        register::swap(register::DEFAULT | 0x8040);
        let inside = with_default(|| [flushes(), with_callers(flushes), flushes()]);
        let after = flushes();
        register::swap(register::DEFAULT);
        assert_eq!(inside, [false, true, false]);
        assert!(after);
    }
}
