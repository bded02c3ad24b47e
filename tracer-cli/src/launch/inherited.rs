//! Passes on to the job what leakline has inherited, and what Rust's runtime changes before `main`: it ignores
//! SIGPIPE, and opens any standard descriptor that is closed.

#![allow(unsafe_code, reason = "no library reads or sets these for every signal, or before `main`")]

use std::fmt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

/// The kernel's signals are numbered from 1 to this.
pub(super) const LAST_SIGNAL: i32 = 64;

/// Each field has a bit for each signal or descriptor.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Inherited {
    ignored: u64,
    closed: u64,
}

static AT_START: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    let ignored = (1..=LAST_SIGNAL).filter(|&signal| disposition(signal, None) == libc::SIG_IGN);
    // SAFETY: the call only reads a descriptor's flags.
    let closed = (0..3).filter(|&descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0);
    let (ignored, closed) = (ignored.map(|signal| 1 << (signal - 1)).sum(), closed.map(|it| 1 << it).sum());
    let _ = AT_START.set(Inherited { ignored, closed });
    // While this is ignored, the kernel discards the status of a child.
    disposition(libc::SIGCHLD, Some(libc::SIG_DFL));
}

/// Returns a signal's handler, and replaces it with `SIG_DFL` or `SIG_IGN` if one is given. glibc's own function
/// refuses the two signals that it reserves, although its `posix_spawn` leaves them ignored.
fn disposition(signal: i32, new: Option<libc::sighandler_t>) -> libc::sighandler_t {
    // The kernel's `struct sigaction` has four words, of which the handler is the first.
    let (new, mut old) = (new.map(|handler| [handler, 0, 0, 0]), [libc::SIG_DFL; 4]);
    let new = new.as_ref().map_or(std::ptr::null(), |action| action.as_ptr());
    // SAFETY: both arrays have that size, and neither disposition runs any code.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, old.as_mut_ptr(), 8) };
    old[0]
}

impl Inherited {
    pub(crate) fn at_start() -> Self {
        AT_START.get().copied().unwrap_or_default()
    }

    /// Makes `command` start in this state.
    pub(crate) fn restore_in(self, command: &mut Command) -> &mut Command {
        let restore = move || {
            for signal in 1..=LAST_SIGNAL {
                let is_ignored = self.ignored >> (signal - 1) & 1 != 0;
                disposition(signal, Some(if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }));
            }
            for descriptor in (0..3).filter(|descriptor| self.closed >> descriptor & 1 != 0) {
                // SAFETY: the call only sets a descriptor's flags.
                unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls.
        unsafe { command.pre_exec(restore) }
    }
}

impl fmt::Display for Inherited {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{},{}", self.ignored, self.closed)
    }
}

impl std::str::FromStr for Inherited {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (ignored, closed) = text.split_once(',').unwrap_or_default();
        Ok(Self { ignored: ignored.parse()?, closed: closed.parse()? })
    }
}

/// Returns any signal by its number, a real-time one too.
pub(super) fn signal(number: i32) -> rustix::process::Signal {
    assert!(number != 0 && !(32..libc::SIGRTMIN()).contains(&number));
    // SAFETY: the number is neither zero nor reserved by libc.
    unsafe { rustix::process::Signal::from_raw_unchecked(number) }
}

/// Ends this process with SIGINT. It returns only in the first process of a container, which the kernel protects.
pub(crate) fn die_of_interrupt() {
    disposition(libc::SIGINT, Some(libc::SIG_DFL));
    let _ = signal_hook::low_level::raise(libc::SIGINT);
}
