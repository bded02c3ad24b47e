//! Validates a request to start a trace, and turns it into the trace's configuration.

use std::time::Duration;

use leakline_proto::v1::{StartTraceRequest, start_trace_request};
use prost::Message;
use tracer_model::Pid;
use tracer_model::budget::BudgetLimit;
use tracer_model::epoch_pattern::{COMMON_EPOCH_LINE, EpochPattern};

use super::config::{TraceConfig, TraceSetup};
use crate::epochs::ClockChoice;
use crate::epochs::log::LogFile;
use crate::error::RequestError;
use crate::process::root::RootProcess;
use crate::sources::sampler::Sampler;

const MIN_SECONDS: f64 = 0.01;
const MAX_SECONDS: f64 = 1e9;

fn invalid<T>(message: impl Into<String>) -> Result<T, RequestError> {
    Err(RequestError::Invalid(message.into()))
}

pub(super) fn check(
    setup: &TraceSetup,
    root: RootProcess,
    client_pid: Option<Pid>,
) -> Result<TraceConfig, RequestError> {
    use start_trace_request::Clock;

    let request = StartTraceRequest::decode(&setup.request[..]).map_err(anyhow::Error::new)?;
    let pattern = |text: &str| EpochPattern::new(text).or_else(|error| invalid(error.to_string()));
    let limit = budget_limit(&request)?;
    let clock = match request.clock {
        None => ClockChoice::Detect,
        Some(Clock::OutputRegex(regex)) => ClockChoice::Output(pattern(&regex)?),
        Some(Clock::Log(log)) => {
            let regex = if log.regex.is_empty() { COMMON_EPOCH_LINE } else { &log.regex };
            ClockChoice::Log(pattern(regex)?, LogFile::named(log.path.into())?)
        }
        Some(Clock::Call(name)) if name.is_empty() || name.ends_with(':') || name.len() > 512 => {
            return invalid("the epoch function needs a name, such as train_one_epoch");
        }
        Some(Clock::Call(name)) => ClockChoice::Call(name),
        Some(Clock::EverySeconds(seconds)) => ClockChoice::Every(duration("the interval", seconds)?),
    };
    // The sampler may have to drop events, so an exact trace uses only the probes.
    let uses_sampler = request.sampler_ring.is_some() && (!request.exact || setup.no_probes.is_some());
    let sampler = uses_sampler.then(Sampler::open).transpose()?;
    let seconds = Some(request.duration_seconds).filter(|&seconds| seconds != 0.0);
    Ok(TraceConfig {
        sampler,
        root,
        client_pid,
        clock,
        from_start: !request.command.is_empty(),
        is_multi_node: request.one_of_several,
        epochs: (request.epochs > 0).then_some(request.epochs),
        duration: seconds.map(|seconds| duration("the duration", seconds)).transpose()?,
        allowance: limit,
        with_holders: !request.no_holder,
    })
}

/// Returns `None` for an exact trace.
pub(crate) fn budget_limit(request: &StartTraceRequest) -> Result<Option<BudgetLimit>, RequestError> {
    let (exact, burst, share) = (request.exact, request.burst_seconds, request.budget);
    let mut limit = BudgetLimit::default();
    limit.burst_seconds = burst.unwrap_or(limit.burst_seconds);
    limit.share = share.unwrap_or(limit.share);
    if exact && burst.or(share).is_some() {
        invalid("an exact trace has no budget. Leave out one or the other")
    } else if !(0.0..MAX_SECONDS).contains(&limit.burst_seconds) {
        invalid("the burst is out of range. Give one from 0 s to 30 years")
    } else if !BudgetLimit::SHARES.contains(&limit.share) {
        invalid("the budget is out of range. Give a share from 0.001 to 10")
    } else {
        Ok((!exact).then_some(limit))
    }
}

fn duration(what: &str, seconds: f64) -> Result<Duration, RequestError> {
    if (MIN_SECONDS..MAX_SECONDS).contains(&seconds) {
        Ok(Duration::from_secs_f64(seconds))
    } else {
        invalid(format!("{what} of {seconds} s is out of range. Give one from 10 ms to 30 years"))
    }
}
