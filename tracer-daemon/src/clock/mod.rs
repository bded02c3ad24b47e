//! Decides when one epoch ends and the next starts, and changes clocks when one fails.

pub(crate) mod buffer;
pub(crate) mod calls;
mod detect;
pub(crate) mod log;
mod text;

use std::time::Duration;

use tracer_core::matcher::{COMMON_EPOCH_LINE, Pattern, Stream};
use tracer_core::progress::Progress;
use tracer_model::units::{duration, plural};
use tracer_model::{Clock, Notice, Pid, Step};

use buffer::Buffer;
use calls::{PythonStack, Sightings};
use detect::{Guesses, rank};
use log::LogFile;
use text::{Found, TextClock};

/// Stands in while no better clock is known.
const STAND_IN: Duration = Duration::from_secs(2);
/// After this long without an epoch the user is told what has been seen.
const PATIENCE_NS: u64 = 10_000_000_000;

/// What the client asked for.
pub(crate) enum Choice {
    Detect,
    Output(Pattern),
    Log(Pattern, LogFile),
    Call(String),
    Every(Duration),
}

/// The start of an epoch.
pub(crate) struct Mark {
    pub(crate) label: String,
    pub(crate) clock: Clock,
    pub(crate) time_ns: u64,
    /// False if the epoch that this ends had begun before it was first noticed.
    pub(crate) ends_whole_epoch: bool,
}

/// What the clock has to say.
pub(crate) enum Chime {
    Mark(Mark),
    Notice(Notice),
}

pub(crate) struct EpochClock {
    current: Clock,
    /// No clock was chosen, so the best one that shows up wins.
    guesses: Option<Guesses>,
    progress: Progress,
    /// The trace has seen the job from its first instruction.
    from_start: bool,
    started_ns: u64,
    /// The length of an interval and the end of the running one, while intervals are in use.
    interval: Option<(u64, u64)>,
    text: Option<TextClock>,
    call: Option<(String, Sightings)>,
    /// The process whose calls count; every rank of a job makes the same ones.
    caller: Option<Pid>,
    /// Marks from text or calls.
    marks: u64,
    /// Whether the first of those may have been noticed in the middle of its epoch.
    first_was_sighting: bool,
    matched_at_first: u64,
    complained: bool,
    chimes: Vec<Chime>,
}

impl EpochClock {
    pub(crate) fn new(choice: Choice, from_start: bool, now_ns: u64) -> Self {
        let mut clock = Self {
            current: Clock::Interval,
            guesses: matches!(choice, Choice::Detect).then(|| Guesses::new(now_ns)),
            progress: Progress::default(),
            from_start,
            started_ns: now_ns,
            interval: None,
            text: None,
            call: None,
            caller: None,
            marks: 0,
            first_was_sighting: false,
            matched_at_first: 0,
            complained: false,
            chimes: Vec::new(),
        };
        match choice {
            Choice::Detect => {
                clock.text =
                    Pattern::new(COMMON_EPOCH_LINE).ok().map(|pattern| TextClock::new(pattern, None));
                clock.use_intervals(STAND_IN, now_ns);
            }
            Choice::Every(interval) => clock.use_intervals(interval, now_ns),
            Choice::Output(pattern) => {
                (clock.current, clock.text) = (Clock::Output, Some(TextClock::new(pattern, None)))
            }
            Choice::Log(pattern, log) => {
                (clock.current, clock.text) = (Clock::Log, Some(TextClock::new(pattern, Some(log))))
            }
            Choice::Call(name) => {
                (clock.current, clock.call) = (Clock::Call, Some((name.clone(), Sightings::new(&name))))
            }
        }
        clock
    }

    /// Has intervals stand in until the chosen clock strikes, which on this node it may never do.
    pub(crate) fn stand_in(&mut self, now_ns: u64) {
        if self.interval.is_none() {
            self.current = Clock::Interval;
            self.use_intervals(STAND_IN, now_ns);
        }
    }

    pub(crate) fn current(&self) -> Clock {
        self.current
    }

    /// Takes what has been decided since the last call.
    pub(crate) fn chimes(&mut self) -> Vec<Chime> {
        std::mem::take(&mut self.chimes)
    }

    pub(crate) fn has_chimed(&self) -> bool {
        !self.chimes.is_empty()
    }

    pub(crate) fn dropped_lines(&self) -> u64 {
        self.text.as_ref().map_or(0, |text| text.matcher.dropped)
    }

    fn notice(&mut self, code: &str, message: String) {
        self.chimes.push(Chime::Notice(Notice::remark(code, message)));
    }

    fn mark(&mut self, label: String, clock: Clock, time_ns: u64, ends_whole_epoch: bool) {
        self.current = clock;
        self.interval =
            self.interval.filter(|_| clock == Clock::Interval).map(|(length, _)| (length, time_ns + length));
        self.chimes.push(Chime::Mark(Mark { label, clock, time_ns, ends_whole_epoch }));
    }

    fn use_intervals(&mut self, length: Duration, now_ns: u64) {
        self.interval = Some((length.as_nanos() as u64, now_ns + length.as_nanos() as u64));
    }

    /// Ends the running interval if it is over by `now_ns`.
    pub(crate) fn advance(&mut self, now_ns: u64) {
        if let Some((length, end)) = self.interval.filter(|&(_, end)| now_ns >= end) {
            // After a stall, start afresh rather than make up for it with empty epochs.
            self.mark(String::new(), Clock::Interval, if now_ns - end < length { end } else { now_ns }, true);
        }
    }

    /// `leakline mark`.
    pub(crate) fn mark_by_hand(&mut self, label: String, now_ns: u64) {
        if self.guesses.take().is_some() {
            (self.text, self.current) = (None, Clock::Manual);
        }
        self.mark(label, self.current, now_ns, true);
    }

    /// A piece of a write to stdout or stderr.
    pub(crate) fn written(&mut self, stream: Stream, thread: u64, text: &[u8], continued: bool, now_ns: u64) {
        let found =
            self.text.as_mut().and_then(|clock| clock.written(stream, thread, text, continued, now_ns));
        self.take(found, now_ns);
        let news = self.progress.feed(stream.0, text, now_ns);
        if let Some(epoch) = news.epoch.filter(|_| self.guesses.is_some() && self.marks == 0) {
            self.mark(format!("epoch {epoch}"), Clock::Output, now_ns, true);
        } else if news.restarted {
            self.guess(Clock::Restart, now_ns, |count| format!("pass {count}"));
        }
        if let Some(step) = self.step().filter(|_| !continued)
            && self.guesses.as_mut().is_some_and(|guesses| guesses.strides(step, now_ns))
        {
            self.guess(Clock::Steps, now_ns, |_| format!("step {}", step.count));
        }
    }

    /// The job's own step counter.
    pub(crate) fn step(&self) -> Option<Step> {
        self.progress.step()
    }

    /// The number up to which the job says that its epochs count.
    pub(crate) fn planned(&self) -> Option<u64> {
        self.text.as_ref()?.matcher.planned
    }

    /// Whether `clock` would be used if it struck.
    pub(crate) fn would_take(&self, clock: Clock) -> bool {
        self.guesses.is_some() && rank(clock) >= rank(self.current)
    }

    fn guess(&mut self, clock: Clock, now_ns: u64, label: impl FnOnce(u64) -> String) {
        if let Some(count) =
            self.guesses.as_mut().and_then(|guesses| guesses.strike(clock, self.current, now_ns))
        {
            self.mark(label(count), clock, now_ns, true);
        }
    }

    /// The least that the job has had live in the last tenth of a second.
    pub(crate) fn floor(&mut self, bytes: i64, now_ns: u64) {
        if self.guesses.as_mut().is_some_and(|guesses| guesses.curve_turns(bytes, now_ns)) {
            self.guess(Clock::Curve, now_ns, |count| format!("cycle {count}"));
        }
    }

    fn take(&mut self, found: Option<Found>, now_ns: u64) {
        match found {
            Some(Found::Start { label, clock }) => {
                // A bar, or a line per step, repeats its label: the first one seen began nothing.
                let matched = self.text.as_ref().map_or(0, |text| text.matcher.lines_matched);
                if self.marks == 0 {
                    self.matched_at_first = matched;
                }
                self.first_was_sighting = self.marks == 1 && matched > self.matched_at_first + 1;
                self.counted_mark(label, clock, now_ns);
            }
            // A clock that works is not given up for one large print, such as a summary.
            Some(Found::Lump) if self.marks < 2 && rank(self.current) >= rank(Clock::Output) => {
                self.use_intervals(STAND_IN, now_ns);
                self.mark(String::new(), Clock::Interval, now_ns, false);
                self.notice(
                    "buffered_output",
                    format!(
                        "The job's output is buffered: the lines of several epochs arrived in one lump. Epochs are {} \
                         intervals instead. For true epochs, start the job with `python -u` or `stdbuf -oL`.",
                        duration(STAND_IN.as_secs_f64())
                    ),
                );
            }
            _ => {}
        }
    }

    fn counted_mark(&mut self, label: String, clock: Clock, now_ns: u64) {
        self.marks += 1;
        let joined_late = self.marks == 2 && self.first_was_sighting && !self.from_start;
        self.mark(label, clock, now_ns, !joined_late);
    }

    /// The native function that starts an epoch was called.
    pub(crate) fn called(&mut self, pid: Pid, now_ns: u64) {
        if let Some((name, _)) = self.call.as_ref().filter(|_| *self.caller.get_or_insert(pid) == pid) {
            self.counted_mark(format!("{name} #{}", self.marks + 1), Clock::Call, now_ns);
        }
    }

    pub(crate) fn watches_python(&self) -> bool {
        self.call.is_some() || self.would_take(Clock::Loader)
    }

    /// A thread was seen with these Python frames.
    pub(crate) fn sighted(&mut self, pid: Pid, thread: u64, stack: PythonStack<'_>, now_ns: u64) {
        if self.call.as_mut().is_some_and(|(_, sightings)| sightings.is_new_call(thread, stack)) {
            self.first_was_sighting = true;
            self.called(pid, now_ns);
        }
        if self.guesses.as_mut().is_some_and(|guesses| guesses.loader_restarts(pid, thread, stack)) {
            self.guess(Clock::Loader, now_ns, |count| format!("pass {count}"));
        }
    }

    /// The process whose calls start epochs, if calls do.
    pub(crate) fn caller(&self, root: Pid) -> Option<Pid> {
        self.call.as_ref().map(|_| self.caller.unwrap_or(root))
    }

    /// Like [`Self::sighted`], for frames that changed as they were read. They prove no absence.
    pub(crate) fn glimpsed(&mut self, pid: Pid, thread: u64, stack: PythonStack<'_>, now_ns: u64) {
        if self.call.as_ref().is_some_and(|(_, sightings)| sightings.is_entered_in(stack)) {
            self.sighted(pid, thread, stack, now_ns);
        }
    }

    /// Whether it is worth looking for the processes' output buffers.
    pub(crate) fn wants_buffers(&self) -> bool {
        self.marks == 0 && self.text.as_ref().is_some_and(TextClock::wants_buffers)
    }

    pub(crate) fn suspect(&mut self, pid: Pid, buffer: Buffer) {
        if let Some(text) = &mut self.text {
            text.suspect(pid, buffer);
        }
    }

    /// A process has ended or replaced its program.
    pub(crate) fn forget(&mut self, pid: Pid) {
        if let (Some(_), Some((name, sightings))) =
            (self.caller.take_if(|caller| *caller == pid), &mut self.call)
        {
            *sightings = Sightings::new(name);
        }
        if let Some(text) = &mut self.text {
            text.forget(pid);
        }
    }

    /// Looks at whatever does not announce itself.
    pub(crate) fn poll(&mut self, now_ns: u64) {
        if let Some(text) = &mut self.text {
            let before = text.clock();
            let found = text.poll(now_ns, self.marks == 0);
            if before != Clock::Buffer && text.clock() == Clock::Buffer {
                let message = "The job's output is buffered, so its lines are written late, in lumps. Epochs are read from the \
                     buffer in its memory instead, to within 10 ms. `python -u` or `stdbuf -oL` turns the buffering off.";
                self.notice("buffered_output", message.to_owned());
            }
            self.take(found, now_ns);
        }
        let expired =
            self.guesses.as_mut().and_then(|guesses| guesses.expires_ns.take_if(|end| now_ns >= *end));
        if expired.is_some() && self.would_take(Clock::Restart) {
            self.use_intervals(STAND_IN, now_ns);
            self.mark(String::new(), Clock::Interval, now_ns, false);
        }
        self.advance(now_ns);
        if now_ns >= self.started_ns + PATIENCE_NS {
            self.complain(now_ns);
        }
    }

    /// Says why no epoch has started, once.
    pub(crate) fn complain(&mut self, now_ns: u64) {
        let working = self.guesses.is_some()
            || matches!(self.current, Clock::Interval | Clock::Manual)
            || self.marks > u64::from(self.first_was_sighting);
        if working || std::mem::replace(&mut self.complained, true) {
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
        self.notice(
            "no_epochs",
            format!("{cause} Memory is recorded all the same; --epoch-every needs no marks."),
        );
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
        let mut clock = EpochClock::new(Choice::Call("train".into()), true, 0);
        for pid in [7, 8] {
            clock.sighted(pid, pid.into(), &[(&function, 2)], u64::from(pid) << 30);
            assert_eq!(clock.caller(1), Some(pid));
            clock.forget(pid);
        }
    }
}
