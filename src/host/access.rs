//! Who may read a file or a folder, so that what replaces it shows its contents to nobody new.
//!
//! [`FilePermissions::of`] reads the owner, the mode and the access lists, and [`FilePermissions::give_to`] sets them
//! on the replacement. Where one cannot be kept, the replacement gets less access, never more.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};
use rustix::io::Errno;

/// The attributes that hold a file's access list, and the list that a folder gives to new files.
const ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
/// The most bytes that Linux keeps in one attribute.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// The owner, group, mode and access lists of a file or a folder.
pub(crate) struct FilePermissions {
    owner: u32,
    group: u32,
    mode: u32,
    is_folder: bool,
    acl: Option<Vec<u8>>,
    default_acl: Option<Vec<u8>>,
}

impl FilePermissions {
    /// That of what `path` leads to, or `None` if nothing is there.
    pub(crate) fn of(path: &Path) -> io::Result<Option<Self>> {
        let metadata = match fs::metadata(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        Ok(Some(Self {
            owner: metadata.uid(),
            group: metadata.gid(),
            mode: metadata.mode() & 0o7777,
            is_folder: metadata.is_dir(),
            acl: attribute(path, ACL)?,
            default_acl: attribute(path, DEFAULT_ACL)?,
        }))
    }

    /// Gives this access to an open file or folder of ours, or less where we may not give it all.
    /// A file's access suits the folder of its work files too.
    ///
    /// Make the target private from the start: whoever opens it earlier can go on reading it.
    pub(crate) fn give_to(&self, target: &File) -> io::Result<()> {
        // Only root may give a file away, and others may choose only among their own groups.
        let _ = fchown(target, None, Some(self.group));
        let metadata = target.metadata()?;
        let same_group = metadata.gid() == self.group;
        let same_kind = metadata.is_dir() == self.is_folder;

        let acl = self.acl.as_deref().filter(|_| same_group && same_kind);
        let mut mode = self.mode;
        if acl.is_none() && self.acl.is_some() {
            // The list may shut out people whom the mode alone lets in.
            mode &= 0o700;
        } else if !same_group {
            // People move between "group" and "other", so each gets what both had.
            let both = mode & (mode >> 3) & 0o7;
            mode = (mode & 0o700) | (both << 3) | both;
        }
        if !same_kind && metadata.is_dir() {
            let readers = mode & 0o044;
            mode = 0o700 | (mode & 0o066) | (readers >> 2);
        }

        set_attribute(target, ACL, acl)?;
        if same_kind && self.is_folder {
            set_attribute(target, DEFAULT_ACL, self.default_acl.as_deref())?;
        }
        if target.metadata()?.mode() & 0o7777 != mode {
            target.set_permissions(Permissions::from_mode(mode))?;
        }
        let _ = fchown(target, Some(self.owner), None);
        Ok(())
    }
}

fn attribute(path: &Path, name: &str) -> io::Result<Option<Vec<u8>>> {
    let mut value = vec![0; MAX_ATTRIBUTE];
    match getxattr(path, name, &mut value[..]) {
        Ok(len) => Ok(Some(value[..len].to_vec())),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(cause) => Err(cause.into()),
    }
}

/// `None` removes the list that a new file has inherited from its folder.
fn set_attribute(file: &File, name: &str, value: Option<&[u8]>) -> io::Result<()> {
    match value {
        Some(value) => Ok(fsetxattr(file, name, value, XattrFlags::empty())?),
        None => match fremovexattr(file, name) {
            Ok(()) | Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
            Err(cause) => Err(cause.into()),
        },
    }
}
