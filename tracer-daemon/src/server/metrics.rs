//! Serves the running traces' figures to Prometheus. The limit on traces also bounds the number of series.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use hyper::{Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tonic::Status;
use tracer_analysis::report::Report;

use super::access::Access;
use super::metric_samples::{Labels, MetricsCache, Sample, samples};
use super::registry::Registry;
use super::trace::Trace;
use crate::ipc::requests::User;
use crate::spool::TimelineReader;
use crate::system::lock;

/// A trace's samples are reused for this many times as long as they took to compute, to bound the CPU used.
const BACKOFF: u32 = 50;
/// Far more connections are taken than are answered at once, so that idle ones keep no scrape out.
const MAX_CONNECTIONS: usize = 256;
static RENDERING: Semaphore = Semaphore::const_new(4);
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(30);
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Each metric's name, without the prefix `leakline_`, and its help text.
const METRICS: [(&str, &str); 8] = [
    ("traces_running", "Traces under way"),
    ("verdict", "1 for the trace's verdict so far"),
    ("memory_bytes", "The job's RAM at the end of its last epoch"),
    ("growth_bytes_per_second", "The growth of the trace's harmful findings"),
    ("site_growth_bytes_per_second", "The growth of each of the five largest harmful findings"),
    ("time_to_oom_seconds", "The time until the job meets its nearest limit; absent unless it grows"),
    ("lost_events", "Events that the kernel could not deliver"),
    ("overhead_seconds", "The time that tracing has added to the job"),
];

fn trace_samples(trace: &Trace) -> Option<Vec<Sample>> {
    let mut cache = lock(&trace.metrics);
    let began = Instant::now();
    if cache.is_none() {
        let reader = TimelineReader::new(trace.spool.follow().ok()?);
        *cache = Some(MetricsCache { reader, samples: Vec::new(), fresh_until: began });
    }
    let cache = cache.as_mut()?;
    if began >= cache.fresh_until {
        cache.reader.catch_up();
        cache.reader.timeline.has_started().then_some(())?;
        let analysis_began = Instant::now();
        cache.samples = samples(&Report::of(&cache.reader.timeline));
        cache.fresh_until = analysis_began + analysis_began.elapsed() * BACKOFF;
    }
    Some(cache.samples.clone())
}

fn render(traces: &[Arc<Trace>]) -> String {
    let mut registry = prometheus_client::registry::Registry::with_prefix("leakline");
    let register = |(name, help)| {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        registry.register(name, help, family.clone());
        (name, family)
    };
    let families = BTreeMap::from(METRICS.map(register));
    families["traces_running"].get_or_create(&Vec::new()).set(traces.len() as f64);
    for trace in traces {
        let own =
            [("trace", trace.id.clone()), ("pid", trace.pid.to_string()), ("uid", trace.owner.to_string())];
        for (name, labels, value) in trace_samples(trace).unwrap_or_default() {
            families[name].get_or_create(&own.iter().cloned().chain(labels).collect()).inc_by(value);
        }
    }
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

/// Shows the traces of `user`, or all traces if the port has no users.
fn respond(registry: &Registry, user: Result<Option<User>, Status>, is_wanted: bool) -> (StatusCode, String) {
    match user {
        Err(status) => (StatusCode::UNAUTHORIZED, format!("{}\n", status.message())),
        Ok(_) if !is_wanted => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
        Ok(user) => {
            let mut traces = registry.running();
            traces.retain(|trace| user.as_ref().is_none_or(|user| trace.is_visible_to(user)));
            (StatusCode::OK, render(&traces))
        }
    }
}

/// Answers one request. `identify` is given its `authorization` header.
async fn scrape(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    registry: Arc<Registry>,
    identify: impl Fn(Option<&[u8]>) -> Result<Option<User>, Status>,
) {
    let service = hyper::service::service_fn(|request| {
        let user = identify(request.headers().get(header::AUTHORIZATION).map(|value| value.as_bytes()));
        let (registry, is_wanted) = (registry.clone(), request.uri().path() == "/metrics");
        async move {
            let turn = RENDERING.acquire().await;
            let answer =
                tokio::task::spawn_blocking(move || (respond(&registry, user, is_wanted), turn).0).await;
            let (status, body) =
                answer.unwrap_or_else(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")));
            let kind = if status == StatusCode::OK { CONTENT_TYPE } else { "text/plain" };
            Response::builder().status(status).header(header::CONTENT_TYPE, kind).body(body)
        }
    });
    let _ = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// With `access`, the port has the same TLS and the same users as gRPC.
pub(super) async fn serve(listener: TcpListener, registry: Arc<Registry>, access: Option<Arc<Access>>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (registry, access) = (registry.clone(), access.clone());
        let connection = async move {
            let Some(access) = access else { return scrape(stream, registry, |_| Ok(None)).await };
            let Some(tls) = access.tls() else { return };
            let Some(stream) = tls.accept(stream, "http/1.1").await else { return };
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
            scrape(stream, registry, |header| access.authenticate(header, &chain).map(Some)).await
        };
        tokio::spawn(async move { drop((tokio::time::timeout(SCRAPE_TIMEOUT, connection).await, slot)) });
    }
}
