//! `leakline snapshot`.

use anyhow::{Result, ensure};
use leakline_proto::v1;

use crate::args::{DaemonArgs, ListFormat};
use crate::daemon::{Daemon, Sudo, refused};
use crate::terminal::Results;
use crate::views;

pub(crate) async fn snapshot(args: &DaemonArgs, pid: u32, format: ListFormat) -> Result<u8> {
    ensure!(args.connect.len() <= 1, "a snapshot is of one machine. Give one daemon");
    super::attach::expect_here(args, pid)?;
    let mut daemon = Daemon::get(args, Sudo::Asking).await?;
    let reply = daemon.client.take_snapshot(v1::TakeSnapshotRequest { pid }).await;
    daemon.close().await;
    Results::Stdout.emit(&views::snapshot::render(&reply.map_err(refused)?.into_inner().into(), format))?;
    Ok(0)
}
