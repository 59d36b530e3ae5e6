//! Opens one of NVIDIA's libraries at run time and finds its functions.
//!
//! The types come from `cudarc`, but its own functions are never called. They panic if a library or
//! a symbol is missing, look for the library under other names, and return results as Rust enums,
//! which is undefined behaviour for a code that a newer release adds. So [`entry_points!`] declares
//! each function again with an integer result, and has the compiler compare the two declarations.

use std::error::Error as _;
use std::ffi::c_int;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// A `CUresult` or an `ncclResult_t`, of any value.
pub(crate) type Status = u32;

/// A library that stays open until the process ends, since it may have started threads.
pub(crate) struct SharedLibrary(std::mem::ManuallyDrop<Library>);

impl SharedLibrary {
    /// Opens `name` with `dlopen` and these further `flags`. The error is the dynamic linker's
    /// text.
    pub(crate) fn open(name: &str, flags: c_int) -> Result<Self, String> {
        // SAFETY: NVIDIA's libraries are made to be loaded like this, and none is ever unloaded.
        match unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) } {
            Ok(library) => Ok(Self(std::mem::ManuallyDrop::new(library))),
            // With `RTLD_NOLOAD`, there is no text for a library that is only not loaded.
            Err(error) => Err(error.source().map_or(name.into(), ToString::to_string)),
        }
    }

    /// The function of that name. The error is the name.
    ///
    /// # Safety
    /// `F` is a function pointer with the function's signature.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<F, &'static str> {
        // SAFETY: the caller's promise. The pointer stays valid, since the library stays open.
        unsafe { self.0.get::<F>(name) }.map(|function| *function).map_err(|_| name)
    }
}

/// Declares a struct of function pointers, and its `find`, which gives the name of a missing one.
///
/// Each signature must be that of the function in the `cudarc` module `$sys`, with [`Status`] in
/// place of the enum `$result`. Anything else does not compile.
macro_rules! entry_points {
    (
        struct $functions:ident, as in $sys:path, with Status for $result:ident;
        $($name:ident($($argument:ty),*) -> $output:ty;)+
    ) => {
        #[allow(non_snake_case)]
        pub(super) struct $functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> $output,)+
        }

        impl $functions {
            fn find(
                library: &$crate::cuda::entry_points::SharedLibrary,
            ) -> std::result::Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the signature is the header's, as checked below.
                    $($name: unsafe { library.function(stringify!($name)) }?,)+
                })
            }
        }

        const _: () = {
            use $sys as sys;
            type Status = sys::$result;
            $(let _: unsafe fn($($argument),*) -> $output = sys::$name;)+
        };
    };
}

pub(crate) use entry_points;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_gives_the_dynamic_linkers_reason() {
        let reason = SharedLibrary::open("librowfeed-absent.so.1", 0).err().unwrap();
        assert!(reason.starts_with("librowfeed-absent.so.1: cannot open"), "{reason}");
    }

    #[test]
    fn a_function_is_found_or_named() {
        let library = SharedLibrary::open("libc.so.6", libc::RTLD_NOLOAD).unwrap();
        // SAFETY: this is the signature of `abs`, and the other name is not there.
        let find = |name| unsafe { library.function::<extern "C" fn(c_int) -> c_int>(name) };
        assert_eq!(find("abs").unwrap()(-3), 3);
        assert_eq!(find("cuAbsent").unwrap_err(), "cuAbsent");
    }
}
