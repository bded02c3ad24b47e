//! `leakline follow` and `leakline fetch`, for a trace that has outlived its client.

use std::io::{BufWriter, Write};

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use leakline_proto::{recording, v1};

use super::lookup::{self, Found};
use crate::args::{DaemonArgs, FetchArgs, FollowArgs};
use crate::daemon::refused;
use crate::interrupts::Interrupts;
use crate::nodes::{self, Node};
use crate::recorder::Output;
use crate::session::{Audience, Session, Started};
use crate::terminal::Results;

async fn find(daemons: &DaemonArgs, wanted: &[String]) -> Result<(Vec<Node>, Vec<Found>)> {
    let found = lookup::choose_each(&lookup::traces(daemons).await?, wanted)?;
    Ok((Node::at(&found.iter().map(|(daemon, _)| daemon.address.clone()).collect::<Vec<_>>()), found))
}

pub(crate) async fn follow(daemons: &DaemonArgs, args: &FollowArgs) -> Result<u8> {
    let ((nodes, found), output) = (find(daemons, &args.traces).await?, &args.output);
    let interrupts = Interrupts::listen()?;
    let open = async |(node, (daemon, trace)): (_, Found)| {
        let recording = Output::for_recording(output.output.as_deref(), output.force, trace.pid, node)?;
        let audience = Audience { output, results: Results::Stdout, node, daemons };
        Session::open(Started { daemon, trace, request: None }, Some(recording), audience).await
    };
    let sessions = join_all(nodes.iter().zip(found).map(open)).await;
    nodes::follow(nodes.iter().zip(sessions).collect(), None, output.format, interrupts).await
}

pub(crate) async fn fetch(daemons: &DaemonArgs, args: &FetchArgs) -> Result<u8> {
    let (nodes, found) = find(daemons, &args.traces).await?;
    for (node, (mut daemon, v1::Trace { id, pid, .. })) in nodes.iter().zip(found) {
        let mut output = Output::for_recording(args.output.as_deref(), args.force, pid, node)?;
        let request = v1::WatchTraceRequest { id, until_now: true, ..Default::default() };
        let mut updates = daemon.client.watch_trace(request).await.map_err(refused)?.into_inner();
        let shown = output.path.display().to_string();
        let unwritable = |error| anyhow!("cannot write {shown}: {error}. Free some space, or use -o");
        let mut file = BufWriter::new(output.begin().map_err(unwritable)?);
        file.write_all(&recording::header()).map_err(unwritable)?;
        while let Some(update) = updates.message().await.map_err(refused)? {
            file.write_all(&recording::record(&update)).map_err(unwritable)?;
        }
        file.flush().map_err(unwritable)?;
        Results::Stdout.emit(&format!("{shown}\n"))?;
    }
    Ok(0)
}
