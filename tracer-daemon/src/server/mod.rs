//! Serves the gRPC API and the metrics until the daemon is told to stop.

mod access;
mod api;
mod connection;
mod doctor;
mod metric_samples;
mod metrics;
mod quotas;
mod registry;
mod storage;
mod supervisor;
mod tls;
mod trace;
mod workers;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt};
use leakline_proto::address::{self, Address};
use leakline_proto::v1::tracer_server::TracerServer;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::server::TlsStream;
use tonic::service::Routes;
use tonic::transport::Server;

use access::Access;
use api::Api;
use connection::{Connection, Listener};
use quotas::Quotas;
use registry::Registry;
use storage::Storage;
use supervisor::TraceOptions;

const MAX_REQUEST_BYTES: usize = 256 << 10;
const MAX_CALLS_PER_CLIENT: u32 = 64;
/// A TCP client is pinged this often, and is disconnected if it takes as long again to answer.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// How long watchers have at shutdown to read the last updates of their traces.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to serve: unix:PATH, or HOST:PORT over TLS. May be repeated
    #[arg(long, value_name = "ADDRESS", default_value = address::SYSTEM)]
    listen: Vec<Address>,
    /// The folder that `leakline certs` made for the daemon. Needed to serve on TCP
    #[arg(long, value_name = "DIR", default_value = "/etc/leakline/daemon")]
    credentials: PathBuf,
    /// Serve Prometheus metrics here: in plain HTTP on a loopback address, and elsewhere with gRPC's TLS and users
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "private")]
    metrics: Option<String>,
    /// Refuse connections beyond this many
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..))]
    max_clients: u16,
    #[command(flatten)]
    quotas: Quotas,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    traces: TraceOptions,
    /// Serve only the user who started the daemon, and end when standard input closes
    #[arg(long)]
    pub(crate) private: bool,
}

pub(crate) fn serve(options: Options) -> Result<()> {
    if options.private {
        // A scheduler's signals for the job, and a terminal's for the client, can reach this daemon too. It ends when
        // its client does, or at SIGTERM.
        let mut signals = SigSet::all();
        signals.remove(Signal::SIGTERM);
        signals.thread_block()?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut bound = Vec::new();
    let served = runtime.block_on(run(options, &mut bound));
    runtime.shutdown_background();
    for address in bound {
        if let Address::Path(path) = address {
            let _ = std::fs::remove_file(path);
        }
    }
    served
}

/// The API, with health and reflection. Those two reveal nothing about any job, so they need no credentials.
async fn routes(api: Api) -> Result<Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<TracerServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(leakline_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(TracerServer::new(api).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(health.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST_BYTES)))
}

async fn run(mut options: Options, bound: &mut Vec<Address>) -> Result<()> {
    let own = rustix::process::getuid();
    let invoker = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok()).filter(|_| own.is_root());
    let owner = options.private.then_some(invoker.unwrap_or(own.as_raw()));
    let access = Arc::new(Access::new(owner, options.credentials.clone(), options.max_clients.into()));
    let mut servers = Vec::new();
    for address in &options.listen {
        let open = async {
            let mut server = Server::builder().max_concurrent_streams(MAX_CALLS_PER_CLIENT);
            if address.is_tcp() {
                server = server.http2_keepalive_interval(Some(KEEPALIVE));
                server = server.http2_keepalive_timeout(Some(KEEPALIVE));
                access.check_credentials()?;
            }
            anyhow::Ok((server, Listener::bind(address).await?))
        };
        let (server, (listener, address)) =
            open.await.with_context(|| format!("cannot listen on {address}"))?;
        servers.push((server, listener));
        bound.push(address);
    }
    let is_system = options.listen.iter().any(|address| address.to_string() == address::SYSTEM);
    options.storage.prepare(is_system)?;
    let registry = Arc::new(Registry::new(options.storage, options.quotas, options.traces));
    tokio::spawn(registry.clone().keep_enforcing_quotas());
    if let Some(address) = &options.metrics {
        let listener = tokio::net::TcpListener::bind(address).await.with_context(|| {
            format!("cannot serve metrics on {address}. Give --metrics a free port, such as 127.0.0.1:9457")
        })?;
        let bound = listener.local_addr()?;
        let access = (!bound.ip().to_canonical().is_loopback()).then(|| access.clone());
        let checked = access.as_deref().map_or(Ok(()), Access::check_credentials);
        checked
            .with_context(|| format!("cannot serve metrics on {address}, which is no loopback address"))?;
        tracing::info!("metrics are at http{}://{bound}/metrics", if access.is_some() { "s" } else { "" });
        tokio::spawn(metrics::serve(listener, registry.clone(), access));
    }
    let routes =
        routes(Api { registry: registry.clone(), access: access.clone(), user_locks: Default::default() })
            .await?;
    let (stop, mut serving) = (watch::Sender::new(()), JoinSet::new());
    for (mut server, listener) in servers {
        let is_tcp = matches!(listener, Listener::Tcp(_));
        let (incoming, mut stopped) = (listener.incoming(options.max_clients.into()), stop.subscribe());
        let stopped = async move { _ = stopped.changed().await };
        let router = server.add_routes(routes.clone());
        match is_tcp {
            true => serving
                .spawn(router.serve_with_incoming_shutdown(with_tls(incoming, access.clone()), stopped)),
            false => serving.spawn(router.serve_with_incoming_shutdown(incoming, stopped)),
        };
    }
    tracing::info!("listening on {}", bound.iter().map(Address::to_string).collect::<Vec<_>>().join(" and "));

    await_shutdown(options.private).await?;
    registry.stop_all().await;
    drop(stop);
    let _ = tokio::time::timeout(SHUTDOWN_GRACE, serving.join_all()).await;
    Ok(())
}

/// Runs the handshakes side by side. The listener has already bounded their number.
fn with_tls(
    incoming: impl Stream<Item = io::Result<Connection>>,
    access: Arc<Access>,
) -> impl Stream<Item = io::Result<TlsStream<Connection>>> {
    let handshakes = incoming.map(move |connection| {
        let tls = access.tls();
        async move { tls?.accept(connection.ok()?, "h2").await.map(Ok) }
    });
    handshakes.buffer_unordered(usize::MAX).filter_map(std::future::ready)
}

async fn await_shutdown(private: bool) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let _ignored = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let orphaned = async {
        tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink())).await
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = orphaned, if private => {}
    }
    Ok(())
}
