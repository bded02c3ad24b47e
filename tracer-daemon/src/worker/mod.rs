//! Runs in a worker: a process without privileges, which does all the reading of one job's files and memory.

mod confine;
pub(crate) mod messages;

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use leakline_proto::v1;
use prost::Message;
use tracer_model::Pid;

use crate::error::RequestError;
use crate::holder::inventory;
use crate::ipc::channel::Channel;
use crate::ipc::client;
use crate::job::scan::ProcessScan;
use crate::process::root::RootProcess;
use crate::sources::kernel::Ring;
use crate::trace::{self, Command, TraceSetup};
use messages::{Order, Start, Task};

/// Takes its task from the daemon, whose channel is the standard input, and returns once that is done.
pub(crate) fn run() -> Result<()> {
    let daemon = Channel::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (start, descriptors) = daemon.receive::<Start>().context("only leaklined can start a worker")?;
    let mut descriptors = descriptors.into_iter();
    let (broker, handle) = descriptors.next().zip(descriptors.next()).context("descriptors are missing")?;
    let ring = descriptors.next().map(Ring::map).transpose().context("cannot map the kernel's ring")?;
    confine::enter(&start.user, start.max_memory)?;
    client::connect(broker.into());

    let root = RootProcess { pid: start.pid, command: start.command, handle: Arc::new(handle.into()) };
    match (root.check_program(), start.task) {
        (Err(error), _) => daemon.send(&Err::<(), _>(error), &[])?,
        (Ok(()), Task::Snapshot) => {
            let inventory = inventory::take(root, start.client_pid);
            daemon.send(&inventory.map(|it| v1::Inventory::from(it).encode_to_vec()), &[])?
        }
        (Ok(()), Task::Diagnose) => {
            daemon.send(&Ok::<_, RequestError>(ProcessScan::of(root.pid, start.client_pid).unseen()), &[])?
        }
        (Ok(()), Task::Trace(setup)) => run_trace(daemon, root, start.client_pid, setup, ring)?,
    }
    Ok(())
}

fn run_trace(
    daemon: Channel,
    root: RootProcess,
    client_pid: Option<Pid>,
    setup: TraceSetup,
    ring: Option<Ring>,
) -> Result<()> {
    let _span = tracing::info_span!("trace", id = setup.id, pid = root.pid).entered();
    let event_loop = match trace::EventLoop::start(root, client_pid, &setup) {
        Ok(event_loop) => event_loop,
        Err(error) => return Ok(daemon.send(&Err::<(), _>(error), &[])?),
    };
    daemon.send(&Ok::<_, RequestError>(()), &[])?;
    let (commands, inbox) = mpsc::channel();
    let relay = move || {
        while let Ok((order, _)) = daemon.receive() {
            let (done, marked) = mpsc::channel();
            let _ = commands.send(match order {
                Order::Mark(label) => Command::Mark(label, done),
                Order::Stop => (Command::Stop, drop(done)).0,
            });
            let _ = daemon.send(&marked.recv().is_ok(), &[]);
        }
        // The daemon has ended, and the probes with it.
        std::process::exit(1)
    };
    std::thread::Builder::new().name("orders".into()).spawn(relay).context("cannot start a thread")?;
    event_loop.run(ring, inbox);
    Ok(())
}
