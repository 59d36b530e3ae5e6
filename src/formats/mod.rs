//! Table files: from files to shards, and from rows to files.
//!
//! A format's parser only says where the rows lie, as an extent. The file is then mapped, not
//! loaded. The one exception is a compressed array, which has to be inflated into memory.
//!
//! | Files | What they do |
//! |---|---|
//! | `open` | Opens a file or a folder as a tensor or a store |
//! | `raw` | Opens rows at offsets that the caller gives |
//! | `pattern`, `folder`, `names` | Which files are shards, and in what order |
//! | `detect`, `extension` | Which format a file has |
//! | `npy`, `npz`, `safetensors`, `vectors` | One parser for each format |
//! | `contents`, `directory` | What the parsers share |
//! | `inflate` | Copies compressed arrays into memory |
//! | `foreign` | Says what a file is that the library does not read |
//! | `header`, `save`, `writer` | Write a table, all at once or as its rows come |
//! | `overwrite` | Keeps other kinds of file from replacing a table |

mod contents;
mod detect;
mod directory;
mod extension;
mod folder;
mod foreign;
mod header;
mod inflate;
mod names;
mod npy;
mod npz;
mod open;
mod overwrite;
mod pattern;
mod raw;
mod safetensors;
mod save;
mod vectors;
mod writer;

pub(crate) use self::foreign::git_lfs_pointer;
pub(crate) use self::names::shard_order;
pub(crate) use self::open::{join_shards, tensor_names};
pub(crate) use self::overwrite::ensure_no_rows_at;
pub(crate) use self::pattern::list_shards;
pub use self::raw::RawExtent;
pub(crate) use self::save::save;
pub use self::writer::TableWriter;

#[cfg(test)]
mod tests;
