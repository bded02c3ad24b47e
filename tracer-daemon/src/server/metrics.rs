//! Serves the running traces' figures to Prometheus. The limit on traces also bounds the number of series.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use hyper::{Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tracer_analysis::report::Report;

use super::metric_samples::{Labels, MetricsCache, Sample, samples};
use super::registry::Registry;
use super::trace::Trace;
use crate::spool::TimelineReader;

/// A trace's samples are reused for this many times as long as they took to compute, to bound the CPU used.
const BACKOFF: u32 = 50;
const MAX_SCRAPES: usize = 16;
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
    let mut cache = trace.metrics.lock().unwrap_or_else(PoisonError::into_inner);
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

async fn respond(registry: Arc<Registry>, is_wanted: bool) -> Result<Response<String>, Infallible> {
    let text = tokio::task::spawn_blocking(move || is_wanted.then(|| render(&registry.running()))).await;
    let (status, kind, body) = match text {
        Ok(Some(text)) => (StatusCode::OK, CONTENT_TYPE, text),
        Ok(None) => (StatusCode::NOT_FOUND, "text/plain", "The metrics are at /metrics.\n".into()),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, "text/plain", format!("{error}\n")),
    };
    Ok(Response::builder().status(status).header(header::CONTENT_TYPE, kind).body(body).unwrap_or_default())
}

pub(super) async fn serve(listener: TcpListener, registry: Arc<Registry>) {
    let slots = Arc::new(Semaphore::new(MAX_SCRAPES));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let registry = registry.clone();
        let service = hyper::service::service_fn(move |request| {
            respond(registry.clone(), request.uri().path() == "/metrics")
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { drop((tokio::time::timeout(SCRAPE_TIMEOUT, connection).await, slot)) });
    }
}
