//! Link settings of the shared library.

fn main() {
    // `rustc-link-arg-cdylib` would pass these on to the libraries of crates that depend on us.
    println!("cargo::rustc-link-arg=-Wl,-soname,librowfeed.so.1");
    // Pool threads and fork handlers run our code after a `dlclose`, so it must stay mapped.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
