//! Decides when one epoch ends and the next starts, and switches to another clock when one fails.

use std::time::Duration;

use tracer_collect::epochs::matcher::StreamId;
use tracer_collect::epochs::steps::StepReader;
use tracer_common::event::Call;
use tracer_model::epoch_pattern::{COMMON_EPOCH_LINE, EpochPattern};
use tracer_model::units::{duration, plural};
use tracer_model::{Clock, Notice, NoticeCode, Pid, Step};

use super::auto_clock::{AutoClock, rank};
use super::buffer::StdoutBuffer;
use super::calls::{CallTracker, PythonStack};
use super::log::LogFile;
use super::text::{TextClock, TextMatch};
use super::variable::EpochVariable;

/// The length of an epoch while no better clock is known.
const FALLBACK: Duration = Duration::from_secs(2);
/// After this long without a mark, a notice tells the user the likely cause.
const WARN_AFTER_NS: u64 = 10_000_000_000;

/// At most this many processes are watched for a variable that counts epochs.
const MAX_VARIABLES: usize = 4;

/// The clock that the client asked for.
pub(crate) enum ClockChoice {
    Detect,
    Output(EpochPattern),
    Log(EpochPattern, LogFile),
    Call(String),
    Every(Duration),
}

/// The start of an epoch.
pub(crate) struct Mark {
    pub(crate) label: String,
    pub(crate) clock: Clock,
    pub(crate) time_ns: u64,
    /// False if the epoch that this mark ends was already under way when it was first noticed.
    pub(crate) ends_whole_epoch: bool,
}

pub(crate) enum EpochEvent {
    Mark(Mark),
    Notice(Notice),
}

#[derive(Default)]
pub(crate) struct EpochClock {
    current: Clock,
    /// Present if the user chose no clock, so that the best one that gives marks is used.
    auto: Option<AutoClock>,
    progress: StepReader,
    /// Whether the trace has seen the job from its first instruction.
    from_start: bool,
    started_ns: u64,
    /// The length of an interval and the end of the current one, in nanoseconds, while intervals are in use.
    interval: Option<(u64, u64)>,
    text: Option<TextClock>,
    call: Option<(String, CallTracker)>,
    /// The variables that may count epochs, by process. Once one has, the others are dropped.
    variables: Vec<(Pid, EpochVariable)>,
    /// The one process whose calls start epochs, since every rank of a job makes the same calls.
    caller: Option<Pid>,
    /// The number of marks that came from text or from calls.
    marks: u64,
    /// Whether the first of those marks may have been noticed in the middle of its epoch.
    first_was_partial: bool,
    matched_at_first: u64,
    has_warned: bool,
    events: Vec<EpochEvent>,
}

impl EpochClock {
    pub(crate) fn new(choice: ClockChoice, from_start: bool, now_ns: u64) -> Self {
        let mut clock = Self { from_start, started_ns: now_ns, ..Self::default() };
        match choice {
            ClockChoice::Detect => {
                let pattern = EpochPattern::new(COMMON_EPOCH_LINE).ok();
                clock.text = pattern.map(|pattern| TextClock::new(pattern, None));
                clock.auto = Some(AutoClock::new(now_ns));
                clock.use_intervals(FALLBACK, now_ns);
            }
            ClockChoice::Every(interval) => clock.use_intervals(interval, now_ns),
            ClockChoice::Output(pattern) => {
                (clock.current, clock.text) = (Clock::Output, Some(TextClock::new(pattern, None)))
            }
            ClockChoice::Log(pattern, log) => {
                (clock.current, clock.text) = (Clock::Log, Some(TextClock::new(pattern, Some(log))))
            }
            ClockChoice::Call(name) => {
                (clock.current, clock.call) = (Clock::Call, Some((name.clone(), CallTracker::new(&name))))
            }
        }
        clock
    }

    /// Uses intervals until the chosen clock gives a mark, which on this node may never happen.
    pub(crate) fn use_fallback(&mut self, now_ns: u64) {
        if self.interval.is_none() {
            self.current = Clock::Interval;
            self.use_intervals(FALLBACK, now_ns);
        }
    }

    pub(crate) fn current(&self) -> Clock {
        self.current
    }

    pub(crate) fn take_events(&mut self) -> Vec<EpochEvent> {
        std::mem::take(&mut self.events)
    }

    pub(crate) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub(crate) fn dropped_lines(&self) -> u64 {
        self.text.as_ref().map_or(0, |text| text.matcher.dropped)
    }

    fn notice(&mut self, code: NoticeCode, message: String) {
        self.events.push(EpochEvent::Notice(code.with(message)));
    }

    fn mark(&mut self, label: String, clock: Clock, time_ns: u64, ends_whole_epoch: bool) {
        self.current = clock;
        self.interval =
            self.interval.filter(|_| clock == Clock::Interval).map(|(length, _)| (length, time_ns + length));
        self.events.push(EpochEvent::Mark(Mark { label, clock, time_ns, ends_whole_epoch }));
    }

    fn use_intervals(&mut self, length: Duration, now_ns: u64) {
        self.interval = Some((length.as_nanos() as u64, now_ns + length.as_nanos() as u64));
    }

    /// Ends the current interval if it is over by `now_ns`.
    pub(crate) fn advance(&mut self, now_ns: u64) {
        if let Some((length, end)) = self.interval.filter(|&(_, end)| now_ns >= end) {
            // After a stall, start afresh rather than catch up with a run of empty epochs.
            self.mark(String::new(), Clock::Interval, if now_ns - end < length { end } else { now_ns }, true);
        }
    }

    /// Handles `leakline mark`. The first such mark turns off the automatic choice of a clock.
    pub(crate) fn mark_manually(&mut self, label: String, now_ns: u64) {
        if self.auto.take().is_some() {
            (self.text, self.current) = (None, Clock::Manual);
        }
        self.mark(label, self.current, now_ns, true);
    }

    /// Reads a piece of a write to stdout or stderr. `continued` means that more of that write follows.
    pub(crate) fn on_write(&mut self, stream: StreamId, tid: u64, text: &[u8], continued: bool, now_ns: u64) {
        let found = self.text.as_mut().and_then(|clock| clock.on_write(stream, tid, text, continued, now_ns));
        self.on_match(found, now_ns);
        let progress = self.progress.feed(stream.0, text, now_ns);
        if let Some(epoch) = progress.epoch.filter(|_| self.auto.is_some() && self.marks == 0) {
            self.mark(format!("epoch {epoch}"), Clock::Output, now_ns, true);
        } else if progress.restarted {
            self.auto_mark(Clock::Restart, now_ns, |count| format!("pass {count}"));
        }
        if let Some(step) = self.step().filter(|_| !continued)
            && self.auto.as_mut().is_some_and(|auto| auto.ends_stride(step, now_ns))
        {
            self.auto_mark(Clock::Steps, now_ns, |_| format!("step {}", step.count));
        }
    }

    pub(crate) fn step(&self) -> Option<Step> {
        self.progress.step()
    }

    /// The number of the last epoch, if the job prints it, as in `Epoch 3/10`.
    pub(crate) fn planned(&self) -> Option<u64> {
        self.text.as_ref()?.matcher.planned
    }

    /// Whether a mark from `clock` would be used, because the current clock is no better.
    pub(crate) fn would_use(&self, clock: Clock) -> bool {
        self.auto.is_some() && rank(clock) >= rank(self.current)
    }

    fn auto_mark(&mut self, clock: Clock, now_ns: u64, label: impl FnOnce(u64) -> String) {
        if let Some(count) = self.auto.as_mut().and_then(|auto| auto.try_mark(clock, self.current, now_ns)) {
            self.mark(label(count), clock, now_ns, true);
        }
    }

    /// Takes the lowest count of live bytes in the last tenth of a second, to find cycles in memory use.
    pub(crate) fn on_floor(&mut self, bytes: i64, now_ns: u64) {
        if self.auto.as_mut().is_some_and(|auto| auto.curve.feed(bytes, now_ns)) {
            self.auto_mark(Clock::Curve, now_ns, |count| format!("cycle {count}"));
        }
    }

    fn on_match(&mut self, found: Option<TextMatch>, now_ns: u64) {
        match found {
            Some(TextMatch::Start { label, clock }) => {
                // A progress bar repeats its label, so the first one seen may be from mid-epoch.
                let matched = self.text.as_ref().map_or(0, |text| text.matcher.lines_matched);
                if self.marks == 0 {
                    self.matched_at_first = matched;
                }
                self.first_was_partial = self.marks == 1 && matched > self.matched_at_first + 1;
                self.counted_mark(label, clock, now_ns);
            }
            // A clock that already works is not given up because of one large write, such as a summary.
            Some(TextMatch::Batch) if self.marks < 2 && rank(self.current) >= rank(Clock::Output) => {
                self.use_intervals(FALLBACK, now_ns);
                self.mark(String::new(), Clock::Interval, now_ns, false);
                let message = format!(
                    "The job's output is buffered: the lines of several epochs arrived in one lump. Epochs are {} \
                     intervals instead. For true epochs, start the job with `python -u` or `stdbuf -oL`.",
                    duration(FALLBACK.as_secs_f64())
                );
                self.notice(NoticeCode::BufferedOutput, message);
            }
            _ => {}
        }
    }

    fn counted_mark(&mut self, label: String, clock: Clock, now_ns: u64) {
        self.marks += 1;
        let joined_late = self.marks == 2 && self.first_was_partial && !self.from_start;
        self.mark(label, clock, now_ns, !joined_late);
    }

    /// Handles a call of the function that starts an epoch.
    pub(crate) fn on_call(&mut self, pid: Pid, now_ns: u64) {
        if let Some((name, _)) = self.call.as_ref().filter(|_| *self.caller.get_or_insert(pid) == pid) {
            self.counted_mark(format!("{name} #{}", self.marks + 1), Clock::Call, now_ns);
        }
    }

    pub(crate) fn watches_python(&self) -> bool {
        self.call.is_some() || self.would_use(Clock::Loader)
    }

    /// Looks in a thread's Python stack for a new call of the epoch function, or a DataLoader's restart.
    pub(crate) fn on_stack(
        &mut self,
        pid: Pid,
        thread: u64,
        stack: PythonStack<'_>,
        call: Call,
        now_ns: u64,
    ) {
        if self.call.as_mut().is_some_and(|(_, calls)| calls.is_new_call(thread, stack)) {
            self.first_was_partial = true;
            self.on_call(pid, now_ns);
        }
        if self
            .auto
            .as_mut()
            .is_some_and(|auto| auto.loaders.is_restart(pid, thread, stack, call == Call::Seed))
        {
            self.auto_mark(Clock::Loader, now_ns, |count| format!("pass {count}"));
        }
    }

    /// The process whose calls start epochs; `None` unless the clock is a function.
    pub(crate) fn caller(&self, root: Pid) -> Option<Pid> {
        self.call.as_ref().map(|_| self.caller.unwrap_or(root))
    }

    /// Like [`Self::on_stack`], but a polled stack may be torn, so it cannot prove that a call ended.
    pub(crate) fn on_polled_stack(&mut self, pid: Pid, thread: u64, stack: PythonStack<'_>, now_ns: u64) {
        if self.call.as_ref().is_some_and(|(_, calls)| calls.is_entered_in(stack)) {
            self.on_stack(pid, thread, stack, Call::None, now_ns);
        }
    }

    pub(crate) fn wants_buffers(&self) -> bool {
        self.marks == 0 && self.text.as_ref().is_some_and(TextClock::wants_buffers)
    }

    pub(crate) fn watch_buffer(&mut self, pid: Pid, buffer: StdoutBuffer) {
        if let Some(text) = &mut self.text {
            text.watch_buffer(pid, buffer);
        }
    }

    /// Whether a process's variables could give marks that would be used.
    pub(crate) fn wants_variable(&self) -> bool {
        self.would_use(Clock::Variable)
            && self.variables.len() < MAX_VARIABLES
            && self.current != Clock::Variable
    }

    pub(crate) fn watch_variable(&mut self, pid: Pid, variable: EpochVariable) {
        self.variables.push((pid, variable));
    }

    fn poll_variables(&mut self, now_ns: u64) -> Option<()> {
        self.would_use(Clock::Variable).then_some(())?;
        let change = |(pid, variable): &mut (Pid, EpochVariable)| Some((*pid, variable.poll(now_ns)?));
        let change = self.variables.iter_mut().find_map(change);
        let inner = self.variables.extract_if(.., |(_, variable)| variable.is_inner()).count();
        if inner > 0 && self.current == Clock::Variable {
            self.auto.as_mut()?.expires_ns = Some(now_ns);
        }
        let (pid, (number, is_next)) = change?;
        self.variables.retain(|(other, _)| *other == pid);
        self.auto.as_mut()?.try_mark(Clock::Variable, self.current, now_ns)?;
        self.mark(format!("epoch {number}"), Clock::Variable, now_ns, is_next);
        Some(())
    }

    /// Drops what is known of a process that has ended or called `exec`.
    pub(crate) fn forget(&mut self, pid: Pid) {
        self.variables.retain(|(other, _)| *other != pid);
        let was_caller = self.caller.take_if(|caller| *caller == pid).is_some();
        if was_caller && let Some((name, calls)) = &mut self.call {
            *calls = CallTracker::new(name);
        }
        if let Some(text) = &mut self.text {
            text.forget(pid);
        }
    }

    /// Checks what produces no events: the log, output buffers, variables and timeouts.
    pub(crate) fn poll(&mut self, now_ns: u64) {
        if let Some(text) = &mut self.text {
            let before = text.clock();
            let found = text.poll(now_ns, self.marks == 0);
            if before != Clock::Buffer && text.clock() == Clock::Buffer {
                let message = "The job's output is buffered, so its lines are written late, in lumps. Epochs are read from the \
                     buffer in its memory instead, to within 10 ms. `python -u` or `stdbuf -oL` turns the buffering off.";
                self.notice(NoticeCode::BufferedOutput, message.to_owned());
            }
            self.on_match(found, now_ns);
        }
        self.poll_variables(now_ns);
        let expired = self.auto.as_mut().and_then(|auto| auto.expires_ns.take_if(|end| now_ns >= *end));
        if expired.is_some() && self.would_use(Clock::Restart) {
            self.use_intervals(FALLBACK, now_ns);
            self.mark(String::new(), Clock::Interval, now_ns, false);
        }
        self.advance(now_ns);
        if now_ns >= self.started_ns + WARN_AFTER_NS {
            self.warn_no_epochs(now_ns);
        }
    }

    /// Tells the user, at most once, why no epoch has started.
    pub(crate) fn warn_no_epochs(&mut self, now_ns: u64) {
        let working = self.auto.is_some()
            || matches!(self.current, Clock::Interval | Clock::Manual)
            || self.marks > u64::from(self.first_was_partial);
        if working || std::mem::replace(&mut self.has_warned, true) {
            return;
        }
        let waited = duration((now_ns - self.started_ns) as f64 / 1e9);
        let cause = match (&self.text, &self.call) {
            (Some(text), _) if text.matcher.lines_matched > 0 => return,
            (Some(TextClock { log: Some(log), .. }), _) if !log.exists() => {
                format!("The log {} did not appear in {waited}. Check the path.", log.path.display())
            }
            (Some(text), _) if text.matcher.lines_read > 0 => format!(
                "The epoch pattern matched none of the {} that the job wrote in {waited}. Check it against the job's output.",
                plural(text.matcher.lines_read, "line")
            ),
            (Some(TextClock { log: Some(log), .. }), _) => format!(
                "Nothing was added to {} in {waited}, so the epoch pattern has not matched.",
                log.path.display()
            ),
            (Some(_), _) => format!(
                "The job wrote nothing to stdout or stderr in {waited}, so the epoch pattern has not matched. \
                 If it logs to a file, use --epoch-log."
            ),
            (None, Some((name, _))) => format!(
                "No new call of {name} was seen in {waited}. Check the name: a native function needs a symbol and must not be \
                 inlined, and a Python one shows only if the job prints or allocates between calls."
            ),
            (None, None) => return,
        };
        let message = format!("{cause} Memory is recorded all the same; --epoch-every needs no marks.");
        self.notice(NoticeCode::NoEpochs, message);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::cpython::code::Function;

    #[test]
    fn once_the_process_that_calls_has_ended_another_can_start_epochs() {
        let function = Arc::new(Function {
            file: "a.py".into(),
            name: "train".into(),
            is_qualified: true,
            first_line: 1,
        });
        let mut clock = EpochClock::new(ClockChoice::Call("train".into()), true, 0);
        for pid in [7, 8] {
            clock.on_stack(pid, pid.into(), &[(&function, 2)], Call::None, u64::from(pid) << 30);
            assert_eq!(clock.caller(1), Some(pid));
            clock.forget(pid);
        }
    }
}
