//! Chooses an instruction set at run time, and compiles a kernel once for each.

use std::ffi::{CStr, OsStr};

use once_cell::race::OnceBox;

#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use crate::error::{Result, error};

/// Instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable,
}

/// Best first.
const NAMES: [&CStr; 3] = [c"avx512", c"avx2", c"portable"];

impl InstructionSet {
    /// The best one that `ROWFEED_SIMD` allows.
    pub(crate) fn chosen() -> Result<Self> {
        static CHOSEN: OnceBox<InstructionSet> = OnceBox::new();
        let choose = || Self::up_to(&std::env::var_os("ROWFEED_SIMD").unwrap_or_default());
        CHOSEN.get_or_try_init(|| choose().map(Box::new)).copied()
    }

    fn up_to(cap: &OsStr) -> Result<Self> {
        let named = |name: &&CStr| cap.is_empty() || name.to_bytes() == cap.as_encoded_bytes();
        let first = NAMES.iter().position(named).ok_or_else(|| {
            error!(
                InvalidArgument,
                "ROWFEED_SIMD is {cap:?}, but must be avx512, avx2 or portable, or unset"
            )
        })?;
        // AVX-VNNI is later than AVX-512, so a cap at AVX2 rules it out too.
        let allowed =
            |set: &Self| NAMES[first..].contains(&set.name()) && (first == 0 || !set.has_vnni());
        Ok(Self::available().find(allowed).unwrap_or(Self::Portable))
    }

    /// Best first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().filter(|simd| simd.has_vnni()).map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(|simd| Self::Avx512(simd.without_vnni())),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().filter(|simd| simd.has_vnni()).map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(|simd| Self::Avx2(simd.without_vnni())),
            Some(Self::Portable),
        ];
        sets.into_iter().flatten()
    }

    /// Whether one instruction multiplies bytes and adds the products to 32-bit sums.
    pub(crate) fn has_vnni(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.has_vnni(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.has_vnni(),
            Self::Portable => false,
        }
    }

    pub(crate) fn name(self) -> &'static CStr {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => NAMES[0],
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => NAMES[1],
            Self::Portable => NAMES[2],
        }
    }
}

/// Defines a function that takes an [`InstructionSet`] first and runs its body compiled for it.
/// The body sees that argument as a `Simd`; what it calls must be `#[inline(always)]` to benefit.
/// It may have `const` parameters of type `usize`.
macro_rules! kernel {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident $(<$(const $constant:ident: usize),+>)?
        ($simd:pat $(, $argument:ident: $type:ty)* $(,)?)
        $(-> $result:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $visibility fn $name $(<$(const $constant: usize),+>)? (
            set: $crate::simd::InstructionSet $(, $argument: $type)*
        ) $(-> $result)? {
            use $crate::simd::{InstructionSet, Portable, Simd};

            #[inline(always)]
            fn body $(<$(const $constant: usize),+>)? (
                $simd: impl Simd $(, $argument: $type)*
            ) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi1,popcnt")]
            fn avx512 $(<$(const $constant: usize),+>)? (
                simd: impl Simd $(, $argument: $type)*
            ) $(-> $result)? {
                body $(::<$($constant),+>)? (simd $(, $argument)*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c,bmi1,popcnt")]
            fn avx2 $(<$(const $constant: usize),+>)? (
                simd: impl Simd $(, $argument: $type)*
            ) $(-> $result)? {
                body $(::<$($constant),+>)? (simd $(, $argument)*)
            }

            match set {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: `simd` proves that the processor has these features.
                InstructionSet::Avx512(simd) => unsafe {
                    avx512 $(::<$($constant),+>)? (simd $(, $argument)*)
                },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: likewise.
                InstructionSet::Avx2(simd) => unsafe {
                    avx2 $(::<$($constant),+>)? (simd $(, $argument)*)
                },
                InstructionSet::Portable => body $(::<$($constant),+>)? (Portable $(, $argument)*),
            }
        }
    };
}

pub(crate) use kernel;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_caps_the_choice_and_must_be_a_known_name() {
        let under = |cap: &str| InstructionSet::up_to(cap.as_ref()).map(InstructionSet::name);
        let best = InstructionSet::available().next().unwrap().name();
        assert_eq!((under("").unwrap(), under("avx512").unwrap()), (best, best));
        assert_ne!(under("avx2").unwrap(), c"avx512");
        assert!(!InstructionSet::up_to("avx2".as_ref()).unwrap().has_vnni());
        assert_eq!(under("portable").unwrap(), c"portable");
        assert!(under("sse").unwrap_err().message.contains("ROWFEED_SIMD is \"sse\""));
    }
}
