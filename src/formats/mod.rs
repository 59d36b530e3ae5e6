//! Table files: from files to shards, and from rows to files.
//!
//! A format's parser only says where the rows lie, as an extent. The file is then mapped, not
//! loaded. The one exception is a compressed array, which has to be inflated into memory.
//!
//! | Files | What they do |
//! |---|---|
//! | `open` | Opens a file or a folder as a tensor or a store |
//! | `folder`, `names` | Which files of a folder are shards, and in what order |
//! | `detect`, `extension` | Which format a file has |
//! | `npy`, `npz`, `safetensors`, `vectors` | One parser for each format |
//! | `contents`, `directory` | What the parsers share |
//! | `inflate` | Copies compressed arrays into memory |
//! | `foreign` | Says how to convert a file that is no table |
//! | `save` | Writes a table |

mod contents;
mod detect;
mod directory;
mod extension;
mod folder;
mod foreign;
mod inflate;
mod names;
mod npy;
mod npz;
mod open;
mod safetensors;
mod save;
mod vectors;

pub(crate) use self::detect::detect;
pub(crate) use self::foreign::git_lfs_pointer;
pub(crate) use self::names::shard_order;
pub(crate) use self::save::save;

#[cfg(test)]
mod tests;
