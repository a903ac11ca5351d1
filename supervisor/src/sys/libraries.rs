//! Settings of the C libraries, for the whole process.

use std::io;

use super::process::require_one_thread;

/// libgit2 refuses another user's repository for fear of what git would run from it. We only ever read one.
pub fn let_git_read_any_owner() -> io::Result<()> {
    require_one_thread()?;
    // SAFETY: it sets a global, and there is no other thread to read it.
    unsafe { git2::opts::set_verify_owner_validation(false) }.map_err(io::Error::other)
}

/// A static glibc would load the modules that `nsswitch.conf` names, and with them the image's own, different libc.
pub fn look_up_names_without_modules() -> io::Result<()> {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, sources: *const libc::c_char) -> libc::c_int;
        }
        require_one_thread()?;
        for (database, sources) in
            [(c"passwd", c"files"), (c"group", c"files"), (c"initgroups", c"files"), (c"hosts", c"files dns")]
        {
            // SAFETY: both are C strings, and there is no other thread to be in a lookup.
            nix::errno::Errno::result(unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) })?;
        }
    }
    Ok(())
}
