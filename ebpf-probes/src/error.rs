//! Why the probes cannot be loaded or read.

use std::io;

use nix::errno::Errno;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this build has no eBPF probes; build it again with clang and libbpf's headers installed")]
    NotBuiltIn,
    #[error("the kernel refuses the eBPF probes: they need CAP_BPF and CAP_PERFMON, as root has outside a container")]
    NotPermitted,
    #[error("cannot {step}")]
    Failed { step: String, source: Cause },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn at<E: Into<Cause>>(step: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Failed { step: step.to_owned(), source: cause.into() }
    }

    /// Only `EPERM` is for lack of privilege. The verifier rejects a program with `EACCES`.
    pub(crate) fn or_not_permitted(self) -> Self {
        let is_refusal = std::iter::successors(Some::<&dyn std::error::Error>(&self), |error| error.source())
            .filter_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
            .any(|number| number == Errno::EPERM as i32);
        if is_refusal { Self::NotPermitted } else { self }
    }
}
