//! Compiles proto/rows.proto to Rust, in the build folder.

fn main() {
    println!("cargo::rerun-if-changed=../../proto/rows.proto");
    let files = protox::compile(["rows.proto"], ["../../proto"]).expect("rows.proto is valid");
    let generator = tonic_prost_build::configure().build_transport(false).bytes(".");
    generator.compile_fds(files).expect("the build folder is writable");
}
